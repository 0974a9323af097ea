"""Looks for Python among a rank's processes, which a shell script may have started.

It reports `python` when it has found one. It reports `unaware` when that process has run on without loading
hvdcpp, and so is not about to call init().
"""

from __future__ import annotations

import contextlib
import os
import sched
from collections.abc import Sequence
from pathlib import Path
from typing import Callable

from hvdcpp._launcher.agent.protocol import Reported
from hvdcpp._launcher.base import processes

_FIRST_LOOK_SECONDS = 0.25


class PythonWatch:
    def __init__(self, timers: sched.scheduler, send: Callable[[Reported], None]) -> None:
        self._timers = timers
        self._send = send
        self._patience = 0.0

    def start(self, patience: float) -> None:
        """`patience` is how many seconds Python gets to load hvdcpp."""
        self._patience = patience
        self._look_after(_FIRST_LOOK_SECONDS)

    def stop(self) -> None:
        self._patience = 0

    def _look_after(self, seconds: float) -> None:
        self._timers.enter(seconds, 0, self._look, (seconds,))

    def _look(self, waited: float) -> None:
        if not self._patience:
            return
        if found := _pythons():
            self._send(Reported("python", []))
            self._timers.enter(self._patience, 0, self._look_again, (found, waited))
        else:
            self._look_after(2 * waited)

    def _look_again(self, earlier: Sequence[int], waited: float) -> None:
        if not self._patience:
            return
        running = _pythons()
        if set(earlier).isdisjoint(running):
            self._look_after(waited)  # That was a short step of a script.
        elif not any(map(_has_loaded_hvdcpp, running)):
            self._send(Reported("unaware", []))


def _pythons() -> list[int]:
    found = []
    for pid in processes.descendants():
        with contextlib.suppress(OSError):
            if processes.is_python(os.readlink(f"/proc/{pid}/exe")):
                found.append(pid)
    return found


def _has_loaded_hvdcpp(pid: int) -> bool:
    try:
        libraries = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return False
    return b"/hvdcpp/_native." in libraries or b"/libhvdcpp.so" in libraries
