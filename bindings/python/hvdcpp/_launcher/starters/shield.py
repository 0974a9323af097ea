"""Keeps the signals that end a job away from MPI's launcher, its daemons and its ssh.

systemd and batch systems send SIGTERM to every process of a job. mpirun and its daemons would then kill the
ranks within a second, or exit, which makes Open MPI abort the ranks. They set handlers of their own, so to
ignore the signals would not last. A blocked signal stays blocked. They still exit once the agents have.
"""

from __future__ import annotations

import os
import re
import signal
import sys

from hvdcpp._helpers import helper_command
from hvdcpp._launcher.agent.main import SIGNALS_TO_OUTLIVE


def block_signals() -> None:
    """A `preexec_fn`."""
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS_TO_OUTLIVE)


def shielded(program: str, *, is_remote: bool) -> str:
    """The command that runs `program` with the signals blocked, as the value of one of Open MPI's parameters.

    Open MPI splits such a value again, and may give it to a shell. If a word would need quotes, the
    program runs unprotected.
    """
    words = helper_command("starters.shield")
    # An interpreter from an environment module needs this variable to start at all.
    if is_remote and (libraries := os.environ.get("LD_LIBRARY_PATH")):
        words = ["env", f"LD_LIBRARY_PATH={libraries}", *words]
    is_plain = all(re.fullmatch(r"[\w/.+@:=-]+", word, re.ASCII) for word in words)
    return " ".join([*words, program]) if is_plain else program


def main(*command: str) -> None:
    """Become the command, with the signals blocked."""
    block_signals()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that.
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
