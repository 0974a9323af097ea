"""The runtime that all adapters in a process share, and the calls that concern the whole job."""

from __future__ import annotations

import os

from hvdcpp import _native
from hvdcpp._native import HorovodInternalError

# Programs written for Horovod look for the text after the colon.
_NOT_INITIALIZED = "hvdcpp is not running: Horovod has not been initialized; use hvd.init()."

_session: _native.Session | None = None


def set_session(new: _native.Session | None) -> None:
    """For `init` and `shutdown` alone."""
    global _session
    _session = new
    _native.serve_graphs(new)


def session() -> _native.Session:
    """The runtime, for a collective. Before `init` it raises the error that Horovod's collectives raise."""
    if _session is None:
        raise HorovodInternalError(_NOT_INITIALIZED)
    return _session


def session_for_query() -> _native.Session:
    """The runtime, for any other call. Before `init` it raises ValueError, as Horovod's queries do."""
    if _session is None:
        raise ValueError(_NOT_INITIALIZED)
    return _session


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` not since."""
    return _session is not None


def is_child_of_rank() -> bool:
    """Whether `init` has made this process a job of one rank, because it is a rank's child."""
    return _session is not None and _session.is_child


def rank() -> int:
    """Return this process's rank: its number in the job, from 0 to `size() - 1`."""
    return session_for_query().rank


def size() -> int:
    """Return the world size: the number of ranks in the job."""
    return session_for_query().size


def local_rank() -> int:
    """Return this process's number among the ranks of its host, from 0. It usually chooses the GPU."""
    return session_for_query().local_rank


def local_size() -> int:
    """Return the number of ranks on this host."""
    return session_for_query().local_size


def cross_rank() -> int:
    """Return this process's number among the ranks that have its local rank, one on each host.

    If all hosts have equally many ranks, that is the index of this host.
    """
    return session_for_query().cross_rank


def cross_size() -> int:
    """Return the number of ranks that have this local rank, which is usually the number of hosts."""
    return session_for_query().cross_size


def is_homogeneous() -> bool:
    """Whether all hosts have equally many ranks."""
    return session_for_query().is_homogeneous


def join(device: int = -1) -> int:
    """Declare that this rank has no more data, and wait until all ranks have done so.

    Use it when ranks have different numbers of batches. It returns the rank that joined last. While this rank
    waits, it adds nothing to the other ranks' all-reduces, and `Average` still divides by the full world
    size.

    If the others reduce CUDA tensors, this rank takes part on the GPU that it has used before. If it has used
    none, that is `device`, or by default the GPU whose index is its local rank.
    """
    return session().join(device)


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Start to record all ranks' collectives in `file_path`, a trace that Perfetto opens.

    Only rank 0's call counts, and rank 0 writes the file. An earlier trace is ended. `mark_cycles` also marks
    each round in which the ranks agree on what to run next. See docs/timeline.md.
    """
    session_for_query().start_timeline(os.fsencode(file_path), bool(mark_cycles))


def stop_timeline() -> None:
    """End the trace. On rank 0 it returns once the file holds all that the ranks have finished."""
    session_for_query().stop_timeline()
