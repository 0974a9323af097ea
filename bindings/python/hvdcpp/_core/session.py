"""The process's one runtime: starting it, ending it, and asking where this rank is."""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing.util  # noqa: F401  Its exit handler waits for children, so `shutdown` must run before it.
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, Literal

from hvdcpp import _native
from hvdcpp._core.process_sets import ProcessSet, global_process_set, is_communicator
from hvdcpp._native import HorovodInternalError

_NOT_INITIALIZED = "Horovod has not been initialized; use hvd.init()."

_session: _native.Session | None = None
_process_sets: list[ProcessSet] = []
_parts: dict[ProcessSet, list[int]] = {}  # The ids of all the sets that a split communicator has made.
_shutdown_callbacks: list[Callable[[], None]] = []
_lifecycle = threading.RLock()


def session() -> _native.Session:
    if _session is None:
        raise HorovodInternalError(_NOT_INITIALIZED)
    return _session


def _placement() -> _native.Session:
    if _session is None:
        raise ValueError(_NOT_INITIALIZED)
    return _session


def on_shutdown(callback: Callable[[], None]) -> None:
    """Has every shutdown call `callback`, to drop what belonged to that runtime."""
    _shutdown_callbacks.append(callback)


def _ranks_or_handle(comm: Any) -> tuple[list[int], int | None]:
    if is_communicator(comm):
        mpi = sys.modules["mpi4py.MPI"]
        if comm == mpi.COMM_NULL or comm.Is_inter():
            raise ValueError("init: comm is null or an intercommunicator. Pass one that holds this rank.")
        return [], mpi._handleof(comm)
    try:
        return [] if comm is None else [operator.index(rank) for rank in comm], None
    except TypeError:
        raise ValueError(f"init: comm is {comm!r}. Pass a list of ranks or an mpi4py communicator.") from None


def init(
    comm: Iterable[int] | object | None = None,
    process_sets: Iterable[ProcessSet | Iterable[int]] | Literal["dynamic"] | None = None,
) -> None:
    """Meet the job's other ranks. With no launcher the job has one rank. A second call does nothing.

    `comm` shrinks the job to a list of ranks, or to an mpi4py communicator, that holds this rank.
    Where the job uses MPI, the other ranks must start it too: by mpi4py, or with a `comm` of their own.
    `process_sets` are added as by `add_process_set`, which works at any time, so "dynamic" changes nothing.
    """
    global _session
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise ValueError(f"init: process_sets is {process_sets!r}. Pass a list of ProcessSet, or 'dynamic'.")
    static_sets = [] if process_sets is None or isinstance(process_sets, str) else list(process_sets)
    with _lifecycle:
        if _session is not None:
            return
        _session = _native.Session(*_ranks_or_handle(comm))
        global_process_set.ranks = list(range(_session.size))
        global_process_set.mpi_comm = comm if is_communicator(comm) else None
        _register(global_process_set, 0)
        try:
            _session.agree("init()", [("the number of process sets", str(len(static_sets)))], 0)
            for process_set in static_sets:
                add_process_set(process_set)
        except BaseException:
            shutdown()
            raise
        if _session.rank == 0 and "HVDCPP_JOB_ID" not in os.environ:  # hvdrun has said it already.
            _mention_ignored_variables()


@functools.cache
def _mention_ignored_variables() -> None:
    from hvdcpp._launcher.command_line.ignored import ignored_variables, no_effect_notice

    if names := ignored_variables(os.environ):
        print(f"hvdcpp: {no_effect_notice(names)}", file=sys.stderr)


@atexit.register
def shutdown() -> None:
    """Leave the job, failing what is still pending. It runs at exit too, and `init` may follow it."""
    global _session
    with _lifecycle:
        if _session is None:
            return
        _session.shutdown()
        _session = None
        for callback in _shutdown_callbacks:
            callback()
        _parts.clear()
        while _process_sets:
            _process_sets.pop()._unregister()


def _leave_after_an_uncaught_exception() -> None:
    """Python waits for its other threads before it runs exit handlers, and the peers would wait with it."""
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    if _session is not None and hasattr(sys, "last_value") and not all(thread.daemon for thread in others):
        _session.shutdown()  # It stays in place, so that those threads are told that it has been shut down.


# There is no public way to run before that wait. It refuses once the main thread has ended.
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_leave_after_an_uncaught_exception)  # type: ignore[attr-defined]


def _reset_lock() -> None:
    global _lifecycle
    _lifecycle = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` not since."""
    return _session is not None


def rank() -> int:
    """This process's number in the job, from 0."""
    return _placement().rank


def size() -> int:
    """The number of ranks in the job."""
    return _placement().size


def local_rank() -> int:
    """This process's number on its host."""
    return _placement().local_rank


def local_size() -> int:
    """The number of ranks on this host."""
    return _placement().local_size


def cross_rank() -> int:
    """This process's number among the ranks with its local rank, one on each host."""
    return _placement().cross_rank


def cross_size() -> int:
    """The number of ranks with this local rank."""
    return _placement().cross_size


def is_homogeneous() -> bool:
    """Whether all hosts have equally many ranks."""
    return _placement().is_homogeneous


def _register(process_set: ProcessSet, number: int) -> None:
    process_set._register(number, rank())
    _process_sets.append(process_set)


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a set of ranks and return it. Every rank calls this, member or not."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is None:
        _register(process_set, _placement().add_process_set(process_set.ranks))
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
    """Unregister a set; every rank calls this. False for the global set and for an unregistered one."""
    if not process_set.process_set_id:
        return False
    for number in _parts.pop(process_set, [process_set.process_set_id]):
        _placement().remove_process_set(number)
    _process_sets[:] = [known for known in _process_sets if known is not process_set]
    process_set._unregister()
    return True


def id_of(process_set: ProcessSet) -> int:
    number = process_set.process_set_id
    if number is None:
        session()
        raise ValueError(f"{process_set} is not registered. Pass it to hvd.init() or hvd.add_process_set().")
    return number


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every member has called this. It does not wait for earlier asynchronous calls."""
    session().barrier(id_of(process_set))


def join(device: int = -1) -> int:
    """Declare that this rank has no more data, and wait until all have. Returns the last rank to join.

    Meanwhile this rank adds nothing to the others' all-reduces, and Average still divides by the full size.
    CUDA tensors are served on the GPU that this rank has used. If it has used none, that is `device`, or by
    default the GPU with its local rank.
    """
    return session().join(device)
