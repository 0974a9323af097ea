"""Finds or starts the runtime for the ranks of torch.distributed's world.

The ranks tell each other through torch's store what they have, and so all choose alike. They use the runtime
that is running, or else start the launcher's job, or else start a job of their own on their host.
"""

from __future__ import annotations

import json
import os
import secrets
import warnings
from collections.abc import Sequence
from datetime import timedelta
from multiprocessing import parent_process
from pathlib import Path
from typing import Any, NamedTuple

from torch.distributed import PrefixStore, Store, TCPStore

from hvdcpp import _native
from hvdcpp._core import lifecycle, sharing
from hvdcpp._core.session import is_initialized, session
from hvdcpp._native import HorovodInternalError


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

    host: str
    nonce: str
    running: Sequence[int] | None
    launched: Sequence[int] | None


_default_world: World | None = None
_served_store: TCPStore | None = None


def join_world(store: Store, rank: int, size: int, timeout: timedelta) -> World:
    """The world of the default group. Blocks until all its ranks have called this."""
    global _default_world
    if _default_world is not None:
        _default_world.close()
    if is_initialized() and not session().is_running:
        lifecycle.shutdown()  # It has failed, or belongs to the process that this one was forked from.
    _default_world = join_group(store, rank, range(size), timeout)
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


def join_group(store: Store, place: int, global_ranks: Sequence[int], timeout: timedelta) -> World:
    """A world of one group's members alone, as when the default group has another backend, such as NCCL."""
    size = len(global_ranks)
    running = session() if is_initialized() and session().is_running else sharing.shared()
    own = _Member(
        host=_host(),
        nonce=secrets.token_hex(16),
        running=None if running is None else (running.rank, running.size),
        # A worker of `multiprocessing`, such as the one that writes checkpoints, only inherits the variables.
        launched=None if running or parent_process() else _native.launched_rank_and_size(),
    )
    members = [_Member(*fields) for fields in _allgather(store, own, place, size, timeout)]
    name = members[0].nonce
    if running is not None and _are_in_one_job([member.running for member in members]):
        runtime = running
    elif _are_the_launched_job(members):
        runtime = _start_launched_job()
    elif len({member.host for member in members}) == 1:
        runtime = _native.Session.join_named_job(name, place, size)
    else:
        raise SeveralHostsError(
            f"the {size} ranks of this process group are on several hosts, which hvdcpp connects through "
            "MPI, but they are not the ranks of a job that MPI has started. torchrun cannot start MPI. Use "
            "`hvdrun --as-torchrun -np N -H host1:n,host2:n`, mpirun or srun. If you did, and the group "
            "has only some of the job's ranks, call hvd.init() on all ranks first."
        )
    sharing.shut_down_at_exit()
    # Only MPI can tell the ranks that some launchers give.
    return World(
        runtime, name, dict(zip(global_ranks, _allgather(store, runtime.rank, place, size, timeout)))
    )


def _keep_serving(store: Store) -> None:
    """Lets the store at MASTER_PORT outlive its world, as torchrun's does.

    Otherwise a rank that is quick to init again would connect to it just before rank 0 closes it.
    """
    global _served_store
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if isinstance(store, TCPStore) and str(store.port) == os.environ.get("MASTER_PORT"):
        _served_store = store


def _host() -> str:
    """The same for processes that can share memory: they have one kernel and one network namespace."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")


def _are_in_one_job(ranks_and_sizes: list[Sequence[int] | None]) -> bool:
    known = [tuple(pair) for pair in ranks_and_sizes if pair is not None]
    return len(set(known)) == len(ranks_and_sizes) and len({size for _, size in known}) == 1


def _are_the_launched_job(members: list[_Member]) -> bool:
    """Whether the members are all the ranks that the launcher has started."""
    launched = sorted(tuple(member.launched or ()) for member in members)
    size = len(members)
    # A plain PMIx launcher gives no size. Only between hosts is it worth starting MPI to find out.
    is_left_to_mpi = launched == [(0, 0)] * size and len({member.host for member in members}) > 1
    return is_left_to_mpi or launched == [(rank, size) for rank in range(size)]


def _start_launched_job() -> _native.Session:
    runtime = _native.Session([], None)
    sharing.share(runtime)
    if runtime.local_size < runtime.size:
        # Between hosts only all ranks together can start it, so it stays for a later world of fewer ranks.
        sharing.hold(runtime)
    return runtime


def _allgather(store: Store, value: object, place: int, size: int, timeout: timedelta) -> list[Any]:
    """Every rank's `value`, by way of JSON."""
    # torchrun's store outlives a world, and even a restart of the ranks, so each exchange needs fresh keys.
    prefix = f"hvdcpp/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{size}"
    exchange = (store.add(f"{prefix}/arrivals", 1) - 1) // size
    keys = [f"{prefix}/{exchange}/{rank}" for rank in range(size)]
    store.set(keys[place], json.dumps(value))
    try:
        store.wait(keys, timeout)
    except RuntimeError as error:
        missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
        # Withdraw, so that the ranks can try again.
        store.delete_key(keys[place])
        store.add(f"{prefix}/arrivals", -1)
        raise HorovodInternalError(
            f"Timed out after {timeout.total_seconds():g} s, waiting for ranks {missing} of {size} to make "
            "the process group. Check that every rank makes it, with the same backend and size."
        ) from error
    return [json.loads(text) for text in store.multi_get(keys)]
