"""torch.distributed on the ranks of a `Job`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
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
def _folder_for_store() -> Iterator[str]:
    folder = tempfile.mkdtemp(dir="/tmp")  # The test hosts share /tmp, but not $TMPDIR.
    try:
        yield folder
    finally:
        # Another rank's FileStore may make the file again as it is destroyed.
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def world(backend: str = "hvdcpp", **options: Any) -> Iterator[None]:
    """The default group, on all ranks of the running job."""
    with _folder_for_store() as folder, mock.patch.dict(os.environ, _GLOO_ON_LOOPBACK):
        store = dist.FileStore(hvd.broadcast_object(f"{folder}/store"), -1)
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
