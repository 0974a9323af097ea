"""Finds or starts the runtime for the ranks of torch.distributed's world.

The ranks tell each other through torch's store what they have, and so all choose alike. They use the runtime
that is running, or else start the launcher's job, or else start a job of their own.
"""

from __future__ import annotations

import os
import secrets
import socket
import warnings
from collections.abc import Sequence
from datetime import timedelta
from multiprocessing import parent_process
from typing import NamedTuple

from torch.distributed import PrefixStore, Store, TCPStore

from hvdcpp import _native
from hvdcpp._core import lifecycle, sharing
from hvdcpp._core.session import is_initialized, session
from hvdcpp._native import HorovodInternalError
from hvdcpp.torch._distributed.store_exchange import StoreExchange


class SeveralHostsError(HorovodInternalError):
    """The ranks are on several hosts, and MPI cannot connect them. All ranks raise it alike."""


class World:
    """Ranks of torch.distributed, and the runtime that connects them."""

    def __init__(self, runtime: _native.Session, name: str, runtime_ranks: dict[int, int]) -> None:
        self.session = runtime
        self._name = name
        self._runtime_ranks = runtime_ranks
        self._is_open = True
        sharing.hold(runtime)

    def ranks_of(self, global_ranks: Sequence[int]) -> list[int]:
        """The runtime's numbers for these ranks of torch. As in torch, an empty list means all."""
        return [self._runtime_ranks[rank] for rank in global_ranks or self._runtime_ranks]

    def key(self, group_name: str) -> str:
        """The runtime's name for a group. torch repeats its own names in each new world."""
        return f"{self._name}/{group_name}"

    def close(self) -> None:
        """Ends the runtime, unless something else uses it. May be called twice."""
        global _default_world
        if _default_world is self:
            _default_world = None
        if self._is_open:
            self._is_open = False
            sharing.release(self.session)


class _Member(NamedTuple):
    """What a rank tells the others. `running` and `launched` are its rank and the size in those jobs."""

    host: int
    host_name: str
    nonce: str
    running: Sequence[int] | None
    launched: Sequence[int] | None
    has_launcher: bool
    may_start_mpi: bool


_default_world: World | None = None
_served_store: TCPStore | None = None


def join_world(store: Store, rank: int, size: int, timeout: timedelta) -> World:
    """The world of the default group. Blocks until all its ranks have called this."""
    global _default_world
    if _default_world is not None:
        _default_world.close()
    if is_initialized() and not session().is_running:
        lifecycle.shutdown()  # It has failed, or belongs to the process that this one was forked from.
    _default_world = join_group(store, rank, range(size), timeout, is_whole_world=True)
    if is_initialized() and session().size == 1 < size:
        warnings.warn(
            f"hvd.init() made a job of one rank before torch.distributed made one of {size}, so "
            "hvd's calls do not reach torch's ranks. Call hvd.init() after init_process_group().",
            stacklevel=1,
        )
    sharing.share(_default_world.session)
    if rank == 0 and size > 1:
        _keep_serving(store)
    return _default_world


def current_world() -> World | None:
    """The world of the default group, or None if there is no such group or it has another backend."""
    return _default_world


def join_group(
    store: Store, place: int, global_ranks: Sequence[int], timeout: timedelta, *, is_whole_world: bool
) -> World:
    """A world of one group's members alone, as when the default group has another backend, such as NCCL."""
    size = len(global_ranks)
    running = session() if is_initialized() and session().is_running else sharing.shared()
    own = _Member(
        host=_native.container_identity(),
        host_name=socket.gethostname(),
        nonce=secrets.token_hex(16),
        running=None if running is None else (running.rank, running.size),
        # A worker of `multiprocessing`, such as the one that writes checkpoints, only inherits the variables.
        launched=None if running or parent_process() else _native.launched_rank_and_size(),
        has_launcher=_native.has_launcher(),
        # MPI starts once in a process, so a group of only some ranks must not take it from the others.
        may_start_mpi=is_whole_world and "HVDCPP_JOB_ID" not in os.environ,
    )
    exchange = StoreExchange(store, place, size, timeout)
    members = [_Member(*fields) for fields in exchange.allgather(own)]
    name = members[0].nonce
    if running is not None and _are_in_one_job([member.running for member in members]):
        runtime = running
    elif _are_the_launched_job(members):
        runtime = _share(_native.Session([], None))
    elif _share_a_host(members):
        runtime = _native.Session.join_named_job(name, place, size)
    elif all(member.may_start_mpi for member in members):
        runtime = _share(_start_job_at_store(store, members[0], place, size))
    else:
        raise SeveralHostsError(
            f"the {size} ranks of this process group are on several hosts, which hvdcpp connects through "
            "MPI, but they are not all the ranks of a job. If the group has only some of them, call "
            "hvd.init() on all ranks first. If they are the children of hvdrun's ranks, start them with "
            "`hvdrun --as-torchrun -np N -H host1:n,host2:n` instead."
        )
    sharing.shut_down_at_exit()
    # Only MPI can tell the ranks that some launchers give.
    return World(runtime, name, dict(zip(global_ranks, exchange.allgather(runtime.rank))))


def _keep_serving(store: Store) -> None:
    """Lets the store at MASTER_PORT outlive its world, as torchrun's does.

    Otherwise a rank that is quick to init again would connect to it just before rank 0 closes it.
    """
    global _served_store
    store = _innermost(store)
    if isinstance(store, TCPStore) and str(store.port) == os.environ.get("MASTER_PORT"):
        _served_store = store


def _innermost(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def _are_in_one_job(ranks_and_sizes: list[Sequence[int] | None]) -> bool:
    known = [tuple(pair) for pair in ranks_and_sizes if pair is not None]
    return len(set(known)) == len(ranks_and_sizes) and len({size for _, size in known}) == 1


def _share_a_host(members: list[_Member]) -> bool:
    return len({member.host for member in members}) == 1


def _are_the_launched_job(members: list[_Member]) -> bool:
    """Whether the members are all the ranks that the launcher has started."""
    launched = sorted(tuple(member.launched or ()) for member in members)
    size = len(members)
    all_ranks = [(rank, size) for rank in range(size)]
    if _share_a_host(members):
        return launched == all_ranks and all(member.has_launcher for member in members)
    # A plain PMIx launcher gives no size. Between hosts it is worth starting MPI to find out.
    return launched in (all_ranks, [(0, 0)] * size)


def _start_job_at_store(store: Store, first: _Member, place: int, size: int) -> _native.Session:
    """For ranks that no variables describe, as under `mp.spawn`. Rank 0 serves a TCP store itself."""
    inner = _innermost(store)
    address = inner.host if isinstance(inner, TCPStore) else first.host_name
    port = inner.port if isinstance(inner, TCPStore) else int(first.nonce[:4], 16)
    secret = first.nonce + os.environ.get("HVDCPP_JOB_SECRET", "")
    return _native.Session.join_job_at(address, port, secret, place, size)


def _share(runtime: _native.Session) -> _native.Session:
    sharing.share(runtime)
    if runtime.local_size < runtime.size:
        # Between hosts only all ranks together can start it, so it stays for a later world of fewer ranks.
        sharing.hold(runtime)
    return runtime
