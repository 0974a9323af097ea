"""Subsets of a job's ranks."""

from __future__ import annotations

import operator
from collections.abc import Iterable


class ProcessSet:
    """Ranks that run collectives among themselves. Register it with `init` or `add_process_set`."""

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ValueError(f"ProcessSet takes a list of ranks, not {ranks_or_comm!r}.") from None
        if len(set(self.ranks)) < len(self.ranks):
            raise ValueError(f"ProcessSet: {self.ranks} repeats a rank. List each one once.")
        self.mpi_comm: object | None = None
        self.process_set_id: int | None = None
        self._own_rank = -1

    def size(self) -> int | None:
        """The number of members; None until the set is registered."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This process's position among the members; None until the set is registered."""
        if self.process_set_id is None:
            return None
        if not self.included():
            raise ValueError(f"rank {self._own_rank} is not part of {self}. Ask included() first.")
        return self.ranks.index(self._own_rank)

    def included(self) -> bool | None:
        """Whether this process is a member; None until the set is registered."""
        return None if self.process_set_id is None else self._own_rank in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def __deepcopy__(self, memo: object) -> ProcessSet:
        # A copied model must go on following the set that the runtime knows.
        return self

    def _register(self, number: int, own_rank: int) -> None:
        self.process_set_id = number
        self._own_rank = own_rank

    def _unregister(self) -> None:
        self.process_set_id = None


class _GlobalProcessSet(ProcessSet):
    def __init__(self) -> None:
        super().__init__([])
        self.process_set_id = 0

    def __reduce__(self) -> str:
        return "global_process_set"

    def _unregister(self) -> None:
        self.ranks = []


global_process_set: ProcessSet = _GlobalProcessSet()
