"""What the adapter does for CUDA tensors alone, on the host emulation. Nothing here runs on a GPU."""

import time
import weakref
from unittest import mock

import pytest
import torch

import hvdcpp.torch as hvd
from hvdcpp._core import handles
from support.emulation import stalled_stream
from support.job import on_ranks
from support.tensors import assert_equal, assert_runtime_works, mine, reduced, samples


@on_ranks
def test_a_collective_is_queued_behind_the_current_stream_and_returns_at_once():
    inputs = samples([5])
    tensor = torch.zeros(5)
    with stalled_stream() as stream:
        hvd.allreduce_(tensor.copy_(mine(inputs)), op=hvd.Sum)
        assert not stream.query()
    assert_equal(tensor, reduced(inputs, hvd.Sum))


@on_ranks
def test_a_tensor_is_held_while_the_gpu_may_use_it_and_no_stream_waits_for_it():
    tensor = torch.ones(5)
    memory = weakref.ref(tensor.untyped_storage())
    with stalled_stream():
        handle = hvd.allreduce_async_(tensor)
        del tensor
        while not hvd.poll(handle):
            time.sleep(0.001)
        del handles._pending[handle]
        assert memory() is not None
    assert_runtime_works()
    assert memory() is None


@pytest.mark.parametrize(("form", "rounded"), [("fp16", 1 + 2**-8), ("bf16", 1.0)])
@on_ranks
def test_built_in_compression_of_gradients_is_left_to_the_kernels(form, rounded):
    compression = getattr(hvd.Compression, form)
    weight = torch.zeros(4, requires_grad=True)
    _optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD([weight], lr=1), compression=compression, op=hvd.Max
    )
    with mock.patch.object(compression, "compress", side_effect=AssertionError):
        (weight * 1.0038).sum().backward()
    assert weight.grad.tolist() == [rounded] * 4


@on_ranks
def test_gradients_that_share_memory_are_parted():
    weights = [torch.zeros(4, requires_grad=True) for _ in range(2)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1))
    shared = torch.full([4], 2.0 * hvd.rank())
    for weight in weights:
        weight.grad = shared[:]
    optimizer.synchronize()
    assert weights[0].grad.data_ptr() != weights[1].grad.data_ptr()
    assert [weight.grad.tolist() for weight in weights] == [[hvd.size() - 1] * 4] * 2


@on_ranks
def test_join_serves_on_the_device_that_it_is_given():
    if hvd.rank() != 0:
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == hvd.size() - 1
    hvd.join(device=7)
    if hvd.rank() == 0:
        with pytest.raises(ValueError, match="this rank works with cuda:7"):
            hvd.allreduce(torch.ones(1))
