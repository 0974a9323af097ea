"""Tells the watchdog where this program's threads are."""

from __future__ import annotations

import contextlib
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from types import FrameType, ModuleType

_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_DEEPEST_STACK = 25

# The folders of hvdcpp and of the frameworks, which may be installed outside `_LIBRARIES`.
_packages = [os.path.dirname(os.path.dirname(__file__)) + os.sep]
_daemons_at_work: set[int] = set()


def skip_package(package: ModuleType) -> None:
    """Has `locate` pass over the frames of a framework when it looks for the user's line."""
    # TensorFlow has a None in its path if the Keras that it is told to use is missing.
    _packages.extend(folder + os.sep for folder in package.__path__ if folder)


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _line_of_user(frame: FrameType) -> str:
    """The innermost line outside all libraries, or else outside hvdcpp and the frameworks."""
    for skipped in ((*_packages, "<frozen", *_LIBRARIES), tuple(_packages)):
        step: FrameType | None = frame
        while step is not None:
            if not step.f_code.co_filename.startswith(skipped):
                return f"{step.f_code.co_filename}:{step.f_lineno}"
            step = step.f_back
    return ""


def line_of_caller() -> str:
    """The user's line that the calling thread is at. It is quick enough for every asynchronous call."""
    return _line_of_user(sys._getframe(1))


@contextlib.contextmanager
def at_work() -> Iterator[None]:
    """Has `locate` count the calling thread, a daemon, among those that might submit."""
    _daemons_at_work.add(threading.get_ident())
    try:
        yield
    finally:
        _daemons_at_work.discard(threading.get_ident())


def _is_idle_in_pool(frame: FrameType) -> bool:
    return (
        frame.f_code.co_name == "_worker" and frame.f_globals.get("__name__") == "concurrent.futures.thread"
    )


def locate() -> tuple[str, bool]:
    """The user's line that the calling thread is at, and whether other threads are at work."""
    frames = sys._current_frames()
    own = frames.pop(threading.get_ident())
    # A thread that Python did not start, such as a framework's for backward, works for the main thread.
    is_foreign = all(thread.ident != threading.get_ident() for thread in threading.enumerate())
    caller = frames.pop(threading.main_thread().ident or 0, own) if is_foreign else own
    # Libraries keep daemon threads for their own ends: data loaders, progress bars, notebooks.
    others = (frames.get(thread.ident or 0) for thread in threading.enumerate() if not thread.daemon)
    has_company = any(frame is not None and not _is_idle_in_pool(frame) for frame in others)
    has_company |= bool(_daemons_at_work - {threading.get_ident()})
    return _printable(_line_of_user(caller)), has_company


def stacks() -> str:
    """The stack of every thread, the main one first."""
    frames = sys._current_frames()
    text = ""
    for thread in sorted(threading.enumerate(), key=lambda t: (t is not threading.main_thread(), t.daemon)):
        if thread.ident in frames and thread.ident != threading.get_ident():
            text += f"{thread.name}:\n" + "".join(
                traceback.format_stack(frames[thread.ident], _DEEPEST_STACK)
            )
    return _printable(text)
