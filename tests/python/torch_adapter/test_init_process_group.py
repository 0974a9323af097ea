"""torch.distributed on a running job, and in Gloo's place."""

import contextlib
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import hvdcpp.torch as hvd
from hvdcpp.torch._distributed.serve_gloo import serve_gloo
from hvdcpp.torch._distributed.start import current_world
from support.job import on_ranks


@contextlib.contextmanager
def process_group(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        hvd.init_process_group(*arguments, **options)
    try:
        yield
    finally:
        dist.destroy_process_group()


def gathered_ranks(group=None):
    ranks = [None] * dist.get_world_size(group)
    dist.all_gather_object(ranks, hvd.rank(), group)
    return ranks


@pytest.mark.every_backend
@on_ranks
def test_torch_sees_the_jobs_ranks():
    everyone = list(range(hvd.size()))
    for _ in range(2):
        with process_group(timeout=timedelta(seconds=20)):
            world = dist.group.WORLD
            hvd.init_process_group()
            assert dist.group.WORLD is world
            assert dist.get_backend() == "hvdcpp"
            assert gathered_ranks() == hvd.allgather_object(dist.get_rank()) == everyone
            assert list(DistributedSampler(everyone, shuffle=False)) == [hvd.rank()]


@on_ranks
def test_the_store_serves_other_backends():
    total = torch.ones(1)  # The oldest Gloo can deadlock in destroying a group that has a tensor to free.
    with process_group("gloo"):
        assert current_world() is None
        dist.all_reduce(total)
    assert total == hvd.size()


@on_ranks
def test_the_group_outlives_shutdown():
    with process_group():
        hvd.shutdown()
        total = torch.ones(1)
        dist.all_reduce(total)
        hvd.init_process_group()
        assert total == hvd.size()


@on_ranks
def test_bad_arguments_start_nothing():
    with pytest.raises(TypeError, match="the job decides rank and world_size"):
        hvd.init_process_group(rank=0, world_size=1)
    with pytest.raises(TypeError, match=r"timeout is 30. Pass a datetime.timedelta"):
        hvd.init_process_group(timeout=30)
    assert not dist.is_initialized()


@contextlib.contextmanager
def gloo_served():
    """The job's later tests need the real Gloo back."""
    helper = distributed_c10d._new_process_group_helper
    with (
        mock.patch.object(distributed_c10d, "_new_process_group_helper", helper),
        mock.patch.dict(dist.Backend._plugins),
        mock.patch.dict(dist.Backend.backend_type_map),
        mock.patch.object(dist.ProcessGroupGloo, "__init__", side_effect=AssertionError("real Gloo")),
    ):
        serve_gloo.__wrapped__()
        yield


@pytest.mark.parametrize("backend", ["gloo", "GLOO", "cpu:gloo", None])
@on_ranks
def test_gloo_is_served_under_its_own_name(backend):
    with gloo_served(), process_group(backend):
        assert dist.get_backend() in ([backend.lower()] if backend else ["undefined", "gloo"])
        assert gathered_ranks() == list(range(hvd.size()))
        dist.monitored_barrier(dist.new_group(backend="gloo"))
        model = DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([2.0 * hvd.rank()])).backward()
        assert model.module.weight.grad.item() == pytest.approx(hvd.size() - 1)
        last = dist.new_group([hvd.size() - 1])
        if hvd.rank() == hvd.size() - 1:
            assert "hvdcpp" not in dist.get_backend_config(last)
            assert gathered_ranks(last) == [hvd.rank()]
