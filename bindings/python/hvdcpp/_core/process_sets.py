"""Subsets of a job's ranks."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable
from typing import Any


def is_communicator(candidate: object) -> bool:
    """Without importing mpi4py, which would start MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(candidate, mpi.Comm)


class ProcessSet:
    """Ranks that run collectives among themselves. Register it with `init` or `add_process_set`.

    Given an mpi4py communicator, it learns its ranks when it is registered. Each rank may then pass its own
    part of a split communicator, and every part becomes a set.
    """

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.mpi_comm: Any = ranks_or_comm if is_communicator(ranks_or_comm) else None
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm)) if self.mpi_comm is None else []
        except TypeError:
            raise ValueError(
                f"ProcessSet takes a list of ranks or an mpi4py communicator, not {ranks_or_comm!r}."
            ) from None
        if len(set(self.ranks)) < len(self.ranks):
            raise ValueError(f"ProcessSet: {self.ranks} repeats a rank. List each one once.")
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
        self.mpi_comm = None


global_process_set: ProcessSet = _GlobalProcessSet()
