"""The notice for Python ranks that do not use hvdcpp, and so may train alone without anyone noticing."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Sequence

from hvdcpp._launcher.base.processes import is_python

# How long a Python rank may run without loading hvdcpp before the notice comes. Imports can be slow.
PATIENCE_SECONDS = 20.0

_SEPARATE_COPIES = (
    "no rank has called hvd.init(), so the {size} ranks are separate copies of the program. If it uses "
    "torch.distributed, as DDP, Lightning, Accelerate and the Hugging Face Trainer do, add --as-torchrun"
)
_LOST_HOOK = (
    "the ranks' Python has not run the start-up hook of --as-torchrun, so it uses torch's own Gloo. Add to "
    "PYTHONPATH instead of replacing it, and leave out Python's -E, -I and -S; or else add --real-gloo"
)


class UnjoinedNotice:
    """Decides from the ranks' reports whether the notice is due. It is due once, whatever restarts follow."""

    def __init__(self, command: Sequence[str], search_path: str | None, expects_hook: bool) -> None:
        self._is_python_command = _runs_python(command, search_path)
        self._text = _LOST_HOOK if expects_hook else _SEPARATE_COPIES
        self._python_ranks: set[int] = set()
        self._unaware_ranks: set[int] = set()
        self._is_settled = False

    def patience(self) -> float | None:
        """For the agents' `PythonWatch`. None if they need not watch."""
        return None if self._is_settled else PATIENCE_SECONDS

    def note(self, rank: int, event: str) -> None:
        if event == "arrived" or (event == "hooked" and self._text == _LOST_HOOK):
            self._is_settled = True
        elif event == "python":
            self._python_ranks.add(rank)
        elif event == "unaware":
            self._unaware_ranks.add(rank)

    def while_running(self, size: int) -> str | None:
        # One rank that has loaded hvdcpp may be about to call init().
        return self._take(size) if self._unaware_ranks == self._python_ranks and self._are_several() else None

    def after_success(self, size: int) -> str | None:
        return self._take(size) if self._is_python_command or self._are_several() else None

    def _are_several(self) -> bool:
        return len(self._python_ranks) > 1

    def _take(self, size: int) -> str | None:
        if self._is_settled:
            return None
        self._is_settled = True
        return self._text.format(size=size)


def _runs_python(command: Sequence[str], search_path: str | None) -> bool:
    """Whether the program is Python or has it in its `#!` line. The agents find it behind other programs."""
    words = [command[0]]
    with contextlib.suppress(OSError), open(shutil.which(command[0], path=search_path) or "", "rb") as file:
        if file.read(2) == b"#!":
            words = os.fsdecode(file.readline(256)).split()
    return any(map(is_python, words))
