"""Finding and ending everything that this process started, however deeply nested or detached."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Callable

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A process stuck in the kernel, on a dead NFS server say, dies only later. So the wait has a limit.
_KILL_PATIENCE_SECONDS = 0.3

_libc = ctypes.CDLL(None)


def _prctl(option: int, value: int) -> None:
    _libc.prctl(option, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))


def die_with_parent(number: int) -> Callable[[], None]:
    """A `preexec_fn` that makes the child get signal `number` when the thread that started it ends."""
    parent = os.getpid()

    def arrange() -> None:
        _prctl(_PR_SET_PDEATHSIG, number)
        if os.getppid() != parent:
            os._exit(1)

    return arrange


def descendants(spared: Collection[int] = ()) -> list[int]:
    """The living descendants of this process, parents first, without the trees of `spared`."""
    children: dict[int, list[int]] = {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
            state, parent, threads = fields[0], int(fields[1]), int(fields[17])
            if (state != b"Z" or threads > 1) and pid not in spared:
                children.setdefault(parent, []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"(python|pypy)[0-9.]*[dt]?", os.path.basename(program)))


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_descendants(spared: Collection[int] = ()) -> None:
    """Every descendant gets SIGKILL, however long it takes to find them. Only the wait has a limit."""
    killed: set[int] = set()
    deadline = 0.0
    while pids := descendants(spared):
        if not killed.issuperset(pids):
            send_signal(pids, signal.SIGKILL)
            killed.update(pids)
            deadline = time.monotonic() + _KILL_PATIENCE_SECONDS
        elif time.monotonic() > deadline:
            return
        time.sleep(0.005)


def reap_children() -> Iterator[tuple[int, int]]:
    """The pid and the return code of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


@contextlib.contextmanager
def leaving_nothing_behind() -> Iterator[None]:
    """Adopt orphans during the block, and kill every process that it started when it ends."""
    # Children that the shell started before its exec are spared, such as the tee of `hvdrun > >(tee log)`.
    inherited = set(descendants()) if has_children() else set()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        if has_children():
            kill_descendants(spared=inherited)
            list(reap_children())
