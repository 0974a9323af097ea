"""Starts torch.distributed on a running job, which takes the place of torchrun's variables."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import struct
import warnings
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from hvdcpp._core import HorovodInternalError, allgather_object, broadcast_object, init
from hvdcpp._core.session import session

_LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915
_CONNECT_SECONDS = 5


def init_process_group(backend: str = "hvdcpp", *, timeout: timedelta | None = None, **options: Any) -> None:
    """Start `torch.distributed` on this job's ranks, under any launcher or none. Every rank calls it.

    Use it for libraries that need `torch.distributed`, such as torchmetrics. It calls `init` if need be, and
    does nothing if `torch.distributed` already runs on these ranks. The arguments go to
    `torch.distributed.init_process_group`, so `backend` may be `"cpu:hvdcpp,cuda:nccl"`. See
    docs/torch-distributed.md.
    """
    if given := sorted(options.keys() & {"init_method", "rank", "store", "world_size"}):
        raise TypeError(f"init_process_group: the job decides {' and '.join(given)}. Leave that out.")
    if not isinstance(timeout, (timedelta, type(None))):
        raise TypeError(f"init_process_group: timeout is {timeout!r}. Pass a datetime.timedelta.")
    if not dist.is_available():
        raise HorovodInternalError("init_process_group: this torch was built without torch.distributed.")
    from hvdcpp.torch._distributed.start import current_world  # Such a torch could not import it.

    init()
    world = current_world()
    if dist.is_initialized() and world is not None and not world.session.is_running:
        dist.destroy_process_group()  # It is left over from a job that has failed.
    rank, size = session().rank, session().size
    if not dist.is_initialized():
        store = _make_store(timeout or dist.default_pg_timeout)
        dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size, **options)
    elif (dist.get_rank(), dist.get_world_size()) != (rank, size):
        raise HorovodInternalError(
            f"init_process_group: this process is rank {rank} of {size} in the job, but torch.distributed is "
            f"already running with it as rank {dist.get_rank()} of {dist.get_world_size()}. Call "
            "torch.distributed.destroy_process_group() first."
        )


def _make_store(timeout: timedelta) -> dist.Store:
    """A store that rank 0 serves on a free port. Only a job on several hosts opens it to the network."""
    job = session()
    if job.size == 1:
        return dist.HashStore()
    is_one_host = job.local_size == job.size
    with socket.socket() as listener:
        offer = None
        if job.rank == 0:
            listener.bind((_LOOPBACK if is_one_host else "", 0))
            listener.listen(socket.SOMAXCONN)
            offer = [_LOOPBACK] if is_one_host else _own_addresses(), listener.getsockname()[1]
        addresses, port = broadcast_object(offer, name="init_process_group.offer")
        address = _LOOPBACK if is_one_host or job.rank == 0 else _first_reachable(addresses, port)
        reached = allgather_object(address is not None, name="init_process_group.reached")
        if address is None or not all(reached):
            raise HorovodInternalError(
                f"init_process_group: ranks {[rank for rank, has in enumerate(reached) if not has]} cannot "
                f"reach torch's store on rank 0, at port {port} of {', '.join(addresses)}. Set MASTER_ADDR "
                "to an address of rank 0's host, and let the hosts connect to each other by TCP."
            )
        if job.rank != 0:
            return dist.TCPStore(address, port, timeout=timeout)
        return _serve_store(listener.detach(), port, timeout)


def _serve_store(listener: int, port: int, timeout: timedelta) -> dist.Store:
    # On the oldest torch, libuv's server cannot take over a socket. The newest has no other, and says so.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*libuv", FutureWarning)
        return dist.TCPStore(
            _LOOPBACK, port, is_master=True, timeout=timeout, master_listen_fd=listener, use_libuv=False
        )


def _own_addresses() -> list[str]:
    """Where other hosts may find this one, the likeliest first. A host's name may not resolve there."""
    addresses = [os.environ.get("MASTER_ADDR"), socket.gethostname()]
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, interface in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no IPv4 address.
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", os.fsencode(interface)))
                addresses.append(socket.inet_ntoa(reply[20:24]))
    return [address for address in dict.fromkeys(addresses) if address and not address.startswith("127.")]


def _first_reachable(addresses: list[str], port: int) -> str | None:
    for address in addresses:
        with (
            contextlib.suppress(OSError),
            socket.create_connection((address, port), _CONNECT_SECONDS) as link,
        ):
            return str(link.getpeername()[0])
    return None
