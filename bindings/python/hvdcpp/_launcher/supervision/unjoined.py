"""The notice for Python ranks that do not use hvdcpp, and so may train alone without anyone noticing."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence

from hvdcpp._launcher.base.processes import is_python

# How long a Python rank may run on after its last import before the notice comes.
PATIENCE_SECONDS = 15.0

_SCRIPT_BYTES = 1 << 16
_IMPORTS_HVDCPP = re.compile(rb"\b(import|from) +(hvdcpp|horovod)\b")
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
        program = _start_of(shutil.which(command[0], path=search_path) or command[0])
        interpreter = os.fsdecode(program[2:].partition(b"\n")[0]).split() if program[:2] == b"#!" else []
        # The agents find Python behind other programs.
        self._is_python_command = any(map(is_python, [command[0], *interpreter]))
        scripts = [word for word in command[1:] if word.endswith(".py")]
        self._lacks_script = bool(scripts) and not any(map(os.path.exists, scripts))
        texts = [program, *map(_start_of, scripts)]
        texts += map(os.fsencode, command)  # As with `python -c`.
        self._means_to_join = not expects_hook and any(map(_IMPORTS_HVDCPP.search, texts))
        self._expects_hook = expects_hook
        self._python_ranks: set[int] = set()
        self._unaware_ranks: set[int] = set()
        self._is_settled = False

    def patience(self) -> float | None:
        """For the agents' `PythonWatch`. None if they need not watch."""
        return None if self._is_settled else PATIENCE_SECONDS

    def note(self, rank: int, event: str) -> None:
        if event == "arrived" or (event == "hooked" and self._expects_hook):
            self._is_settled = True
        elif event == "python":
            self._python_ranks.add(rank)
        elif event == "unaware":
            self._unaware_ranks.add(rank)

    def while_running(self, size: int) -> str | None:
        are_all_unaware = len(self._unaware_ranks) > 1 and self._unaware_ranks == self._python_ranks
        return self._take(size) if are_all_unaware and not self._means_to_join else None

    def at_end(self, size: int, has_failed: bool) -> str | None:
        if has_failed and (self._means_to_join or self._expects_hook or self._lacks_script):
            return None  # The ranks may just not have come that far.
        return self._take(size) if self._is_python_command or len(self._python_ranks) > 1 else None

    def _take(self, size: int) -> str | None:
        if self._is_settled:
            return None
        self._is_settled = True
        return _LOST_HOOK if self._expects_hook else _SEPARATE_COPIES.format(size=size)


def _start_of(path: str) -> bytes:
    if not os.path.isfile(path):  # Reading a pipe would take the data from the ranks.
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(_SCRIPT_BYTES)
    except OSError:
        return b""
