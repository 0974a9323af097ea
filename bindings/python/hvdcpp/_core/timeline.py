"""Starts and stops the trace of the job's collectives."""

from __future__ import annotations

import os

from hvdcpp._core.session import rank, session


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Trace all ranks into one file that Perfetto opens, ending an earlier trace.

    Rank 0's call starts the trace, and rank 0 writes it. `mark_cycles` marks each round of negotiation.
    """
    rank()
    session().start_timeline(os.fsencode(file_path), bool(mark_cycles))


def stop_timeline() -> None:
    """End the trace. On rank 0 it returns once the file holds all that the ranks have finished."""
    rank()
    session().stop_timeline()
