"""Looks for Python among a rank's processes, which a shell script may have started.

It reports `python` when it has found one. It reports `unaware` when that process is through with its imports
and hvdcpp was not among them, so that it is not about to call init().
"""

from __future__ import annotations

import contextlib
import os
import re
import sched
import time
from pathlib import Path
from typing import Callable

from hvdcpp._launcher.agent.protocol import Reported
from hvdcpp._launcher.base import processes

_FIRST_LOOK_SECONDS = 0.25
_LIBRARY = re.compile(rb"/.*\.so\b")


class PythonWatch:
    def __init__(self, timers: sched.scheduler, send: Callable[[Reported], None]) -> None:
        self._timers = timers
        self._send = send
        self._patience = 0.0
        self._libraries: set[bytes] = set()
        self._loaded_at = 0.0

    def start(self, patience: float) -> None:
        """Python's imports count as done once it has loaded no library for `patience` seconds."""
        self._patience = patience
        self._look_after(_FIRST_LOOK_SECONDS)

    def stop(self) -> None:
        self._patience = 0

    def _look_after(self, seconds: float) -> None:
        self._timers.enter(seconds, 0, self._look, (seconds,))

    def _look(self, waited: float) -> None:
        if not self._patience:
            return
        libraries = _libraries_of_pythons()
        if not libraries:
            self._libraries.clear()
            self._look_after(2 * waited)
            return
        if not self._libraries:
            self._send(Reported("python", []))
        if any(b"/hvdcpp/_native." in path or b"/libhvdcpp" in path for path in libraries):
            return
        if not libraries <= self._libraries:
            self._libraries |= libraries
            self._loaded_at = time.monotonic()
        if time.monotonic() < self._loaded_at + self._patience:
            self._look_after(self._patience / 4)
        else:
            self._send(Reported("unaware", []))


def _libraries_of_pythons() -> set[bytes]:
    """The shared libraries that the rank's Python processes have loaded."""
    libraries = set()
    for pid in processes.descendants():
        with contextlib.suppress(OSError):
            if processes.is_python(os.readlink(f"/proc/{pid}/exe")):
                libraries.update(_LIBRARY.findall(Path(f"/proc/{pid}/maps").read_bytes()))
    return libraries
