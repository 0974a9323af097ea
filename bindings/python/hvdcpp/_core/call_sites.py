"""Tells the watchdog where this program's threads are."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
import traceback
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_DEEPEST_STACK = 25


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _line_of_user(frame: FrameType) -> str:
    """The innermost line outside all libraries, or else outside hvdcpp and torch."""
    lines = [(step.f_code.co_filename, number) for step, number in traceback.walk_stack(frame)]
    torch = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or __file__) + os.sep
    for skipped in ((_PACKAGE, torch, "<frozen", *_LIBRARIES), (_PACKAGE, torch)):
        for file, number in lines:
            if not file.startswith(skipped):
                return f"{file}:{number}"
    return ""


def _is_idle_in_pool(frame: FrameType) -> bool:
    return (
        frame.f_code.co_name == "_worker" and frame.f_globals.get("__name__") == "concurrent.futures.thread"
    )


def locate() -> tuple[str, bool]:
    """The user's line that the calling thread is at, and whether other threads are at work."""
    frames = sys._current_frames()
    own = frames.pop(threading.get_ident())
    # Backward runs on autograd's thread for a GPU, while the user's line is on the main one.
    is_foreign = all(thread.ident != threading.get_ident() for thread in threading.enumerate())
    caller = frames.pop(threading.main_thread().ident or 0, own) if is_foreign else own
    # Libraries keep daemon threads for their own ends: data loaders, progress bars, notebooks.
    others = (frames.get(thread.ident or 0) for thread in threading.enumerate() if not thread.daemon)
    has_company = any(frame is not None and not _is_idle_in_pool(frame) for frame in others)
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
