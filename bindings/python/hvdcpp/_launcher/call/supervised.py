"""hvdrun as the child of a caller: it ends the job if the caller dies, as a notebook's kernel may."""

from __future__ import annotations

import os
import signal
import sys
import time

from hvdcpp._launcher import cli
from hvdcpp._launcher.supervision.loop import start_thread

_WATCH_SECONDS = 0.5


def main(caller_pid: str, *arguments: str) -> None:
    start_thread(_end_with, int(caller_pid))
    sys.exit(cli.main(arguments))


def _end_with(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(_WATCH_SECONDS)
    os.kill(os.getpid(), signal.SIGINT)
