"""torch.distributed on the ranks of a `Job`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pickle
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist

import hvdcpp.torch as hvd
from support import processes
from support.job import Job, with_parameters

_GLOO_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
# The oldest Gloo can hang if a group is freed right after a call, so groups are freed one world later.
_last_groups: list[dist.ProcessGroup] = []


@contextlib.contextmanager
def _file_for_store() -> Iterator[str]:
    """It has no folder of its own: a FileStore that ends just as its folder goes waits minutes for it."""
    path = Path("/tmp", f"hvdcpp-store-{uuid.uuid4()}")  # The test hosts share /tmp, but not $TMPDIR.
    try:
        yield str(path)
    finally:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def world(backend: str = "hvdcpp", **options: Any) -> Iterator[None]:
    """The default group, on all ranks of the running job."""
    with _file_for_store() as path, mock.patch.dict(os.environ, _GLOO_ON_LOOPBACK):
        store = dist.FileStore(hvd.broadcast_object(path), -1)
        dist.init_process_group(backend, store=store, rank=hvd.rank(), world_size=hvd.size(), **options)
        try:
            yield
            hvd.barrier()
        finally:
            _last_groups[:] = dist.distributed_c10d._world.pg_map
            dist.destroy_process_group()


def _call_in_world(call: bytes) -> None:
    with world():
        pickle.loads(call)()


def in_world(body: Callable[..., None]) -> Callable[..., None]:
    """Like `on_ranks`, with a default group of the backend "hvdcpp"."""

    @functools.wraps(body)
    def test(job: Job, environment: Mapping[str, str], **arguments: object) -> None:
        job.run(_call_in_world, {"call": processes.pack(body, **arguments)}, environment)

    return with_parameters(test, ["job", "environment", *inspect.signature(body).parameters])
