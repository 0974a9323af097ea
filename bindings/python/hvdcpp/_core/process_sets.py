"""Subsets of a job's ranks, and their registration with the runtime."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable
from typing import Any

from hvdcpp._core.session import rank, session, session_for_query, size


def is_communicator(candidate: object) -> bool:
    """Whether it is an mpi4py communicator. This does not import mpi4py, which would start MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(candidate, mpi.Comm)


class ProcessSet:
    """A subset of the ranks that runs collectives among itself, like a process group in torch.

    `ranks_or_comm` is a list of ranks, or an mpi4py communicator. Register the set with `add_process_set` or
    `init`, and then pass it to collectives as `process_set=`. Its ranks are called its members.

    A set that is made from a communicator learns its ranks when it is registered. Each rank may pass its own
    part of a split communicator, and every part becomes a set.

    The attribute `ranks` lists the members, and `mpi_comm` is the communicator, if there is one.
    `process_set_id` is None until the set is registered.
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
        """This process's position among the members; None until the set is registered.

        It raises `ValueError` on a rank outside the set.
        """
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


# A pickle names the module of its object, so that name must be a public one, which never moves.
ProcessSet.__module__ = _GlobalProcessSet.__module__ = "hvdcpp.common.process_sets"

global_process_set: ProcessSet = _GlobalProcessSet()
"""The process set of all ranks, which collectives use by default."""

_registered: list[ProcessSet] = []
_parts: dict[ProcessSet, list[int]] = {}  # The ids of all the sets that a split communicator has made.


def register_global_set(comm: Any) -> None:
    """For `init`. `comm` is the job's mpi4py communicator, or None."""
    global_process_set.ranks = list(range(size()))
    global_process_set.mpi_comm = comm
    _register(global_process_set, 0)


def unregister_all() -> list[int]:
    """For `shutdown`. Returns the ids of the sets that had been added."""
    numbers = {known.process_set_id for known in _registered}.union(*_parts.values())
    _parts.clear()
    while _registered:
        _registered.pop()._unregister()
    return sorted(filter(None, numbers))


def _register(process_set: ProcessSet, number: int) -> None:
    process_set._register(number, rank())
    _registered.append(process_set)


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a `ProcessSet` or a list of ranks, and return the set. Every rank calls it, member or not."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is None:
        _register(process_set, session_for_query().add_process_set(process_set.ranks))
    else:
        _add_parts(process_set)
    return process_set


def _add_parts(process_set: ProcessSet) -> None:
    """Adds a set for each communicator that some rank holds. A rank with a null one is outside the first."""
    mpi, comm = sys.modules["mpi4py.MPI"], process_set.mpi_comm
    world = global_process_set.mpi_comm or mpi.COMM_WORLD
    if (world.rank, world.size) != (rank(), size()):
        raise ValueError(
            "a ProcessSet of a communicator needs a job of MPI's ranks. Start it with `hvdrun --mpi` or "
            "mpirun, and pass init() no list of ranks; or give the ProcessSet a list of ranks."
        )
    own = sorted(mpi.Group.Translate_ranks(comm.group, range(comm.size), world.group)) if comm else []
    parts = sorted({tuple(ranks) for ranks in world.allgather(own) if ranks})
    if not parts or any(mpi.UNDEFINED in part for part in parts):
        raise ValueError("a ProcessSet's communicator must hold one rank or more, and only ranks of the job.")
    numbers = {part: session().add_process_set(part) for part in parts}
    process_set.ranks = own or list(parts[0])
    _register(process_set, numbers[tuple(process_set.ranks)])
    _parts[process_set] = list(numbers.values())


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregister a process set. Every rank calls it.

    It returns False for the global set, and for a set that is not registered.
    """
    if not process_set.process_set_id:
        return False
    for number in _parts.pop(process_set, [process_set.process_set_id]):
        session_for_query().remove_process_set(number)
    _registered[:] = [known for known in _registered if known is not process_set]
    process_set._unregister()
    return True


def id_of(process_set: ProcessSet) -> int:
    """The number by which the runtime knows the set."""
    number = process_set.process_set_id
    if number is None:
        session()  # Before `init`, its error is the more helpful one.
        raise ValueError(f"{process_set} is not registered. Pass it to hvd.init() or hvd.add_process_set().")
    return number


def process_set_with_id(number: int) -> ProcessSet:
    for known in (global_process_set, *_registered):
        if known.process_set_id == number:
            return known
    raise ValueError(f"process set {number} has been removed. Pass it to hvd.add_process_set() again.")


def registered_twin(process_set: ProcessSet) -> ProcessSet:
    """The registered set with the same ranks. One that comes from a pickle has the id of an earlier job."""
    if process_set in _registered:
        return process_set
    for known in _registered:
        if known.ranks == process_set.ranks:
            return known
    raise ValueError(f"{process_set} is not registered. Pass it to hvd.init() or hvd.add_process_set().")


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank of `process_set` has called this. Earlier asynchronous calls may still run."""
    session().barrier(id_of(process_set))
