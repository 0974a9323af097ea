"""A tensor that gets other memory while its request is pending."""

import contextlib
import time
import warnings
from unittest import mock

import pytest
import torch

import hvdcpp.torch as hvd
from hvdcpp.torch import _compat
from support.devices import KIND
from support.job import on_ranks
from support.tensors import assert_equal, assert_runtime_works, concatenated, mine, my_rows, reduced, samples

pytestmark = pytest.mark.skipif(KIND != "cpu", reason="they concern host memory")

SMALL, LARGE = 600, 30_000

REPLACEMENTS = {
    "data": lambda tensor: setattr(tensor, "data", torch.zeros_like(tensor)),
    "set_": lambda tensor: tensor.set_(torch.zeros_like(tensor)),
}
RESIZINGS = {
    "resize_": lambda tensor: tensor.resize_(10 * len(tensor)),
    "storage": lambda tensor: tensor.untyped_storage().resize_(0),
    "out": lambda tensor: torch.zeros(10 * len(tensor), out=tensor.detach().resize_(0)),
}


@contextlib.contextmanager
def before_the_others_submit(submit, tensor):
    """The block runs on all ranks, and on rank 0 its request cannot have started yet."""
    if hvd.rank() != 0:
        hvd.barrier()
    handle = submit(tensor)
    yield handle
    # They would take the place of freed memory.
    bystanders = [torch.full([LARGE], 7.0) for _ in range(4)] + [torch.full([SMALL], 7.0) for _ in range(4)]
    if hvd.rank() == 0:
        hvd.barrier()
    # A later collective runs after this one.
    hvd.allgather(torch.ones(1))
    assert all((bystander == 7).all() for bystander in bystanders)


@on_ranks
def test_a_result_comes_from_the_values_that_were_submitted():
    for length, changes in ((SMALL, REPLACEMENTS | RESIZINGS), (LARGE, REPLACEMENTS)):
        inputs = samples([length])
        for submit, expected in [
            (lambda tensor: hvd.allreduce_async(tensor, op=hvd.Sum), reduced(inputs, hvd.Sum)),
            (lambda tensor: hvd.broadcast_async(tensor, 0), inputs[0]),
            (hvd.allgather_async, concatenated(inputs)),
            (lambda tensor: hvd.reducescatter_async(tensor, op=hvd.Sum), my_rows(reduced(inputs, hvd.Sum))),
        ]:
            for case, change in changes.items():
                tensor = mine(inputs)
                with before_the_others_submit(submit, tensor) as handle:
                    change(tensor)
                assert_equal(hvd.synchronize(handle), expected, case)


@on_ranks
def test_a_result_that_went_into_memory_that_the_tensor_has_left_is_an_error():
    for change in (*REPLACEMENTS.values(), torch.Tensor.share_memory_):
        if change is torch.Tensor.share_memory_ and not _compat.CAN_SWAP_MEMORY:
            continue
        tensor = torch.ones(SMALL)
        with before_the_others_submit(hvd.allreduce_async_, tensor) as handle:
            change(tensor)
        # An older torch exports a view, which counts as another tensor that has the result.
        expected = ValueError if _compat.CAN_SWAP_MEMORY else (ValueError, RuntimeWarning)
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            with pytest.raises(expected, match="got other memory"):
                hvd.synchronize(handle)
    assert_runtime_works()


@on_ranks
def test_an_output_is_held_like_the_tensor_of_an_in_place_call():
    for start in (lambda out: hvd.allgather_async(torch.ones(1), out=out), hvd.recv_async):
        out = torch.zeros(hvd.size())
        with before_the_others_submit(start, out) as handle:
            assert out.untyped_storage().resizable() != _compat.CAN_SWAP_MEMORY
            out.data = torch.zeros(hvd.size())
        if start is hvd.recv_async:
            hvd.send(torch.ones(hvd.size()), hvd.rank())
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            with pytest.raises((ValueError, RuntimeWarning), match="got other memory"):
                hvd.synchronize(handle)


@on_ranks
def test_it_is_only_a_warning_if_another_tensor_has_the_result():
    tensor = torch.ones(SMALL)
    alias = tensor.detach()
    with before_the_others_submit(lambda t: hvd.allreduce_async_(t, op=hvd.Sum), tensor) as handle:
        tensor.data = torch.zeros(SMALL)
    with pytest.warns(RuntimeWarning, match="got other memory"):
        hvd.synchronize(handle)
    assert alias.tolist() == [hvd.size()] * SMALL


@on_ranks
def test_memory_in_use_cannot_be_resized():
    for case, resize in RESIZINGS.items():
        inputs = samples([LARGE])
        tensor = mine(inputs)
        if _compat.CAN_SWAP_MEMORY:
            with (
                before_the_others_submit(lambda t: hvd.allreduce_async_(t, op=hvd.Sum), tensor) as handle,
                pytest.raises(RuntimeError, match="not resizable"),
            ):
                resize(tensor)
            assert_equal(hvd.synchronize(handle), reduced(inputs, hvd.Sum), case)
        else:
            # Such a torch can only report it, so the test waits until the memory is no longer used.
            handle = hvd.allreduce_async_(tensor)
            hvd.allgather(torch.ones(1))
            resize(tensor)
            with pytest.raises(ValueError, match="was resized"):
                hvd.synchronize(handle)


@on_ranks
def test_memory_is_the_users_again_once_its_last_request_has_ended():
    block = torch.ones(4)
    first, second = (hvd.allreduce_async_(half, op=hvd.Sum) for half in block.chunk(2))
    hvd.synchronize(first)
    assert block.untyped_storage().resizable() != _compat.CAN_SWAP_MEMORY
    while not hvd.poll(second):
        time.sleep(0.001)
    assert block.resize_(LARGE)[:4].tolist() == [hvd.size()] * 4
    hvd.synchronize(second)

    with pytest.raises(hvd.HorovodInternalError, match="tensor shapes"):
        hvd.synchronize(hvd.allreduce_async_(block[hvd.rank() :]))
    assert block.untyped_storage().resizable()

    hvd.allreduce_async_(block, name=f"only on rank {hvd.rank()}")
    hvd.barrier()
    hvd.shutdown()
    hvd.init()
    assert block.resize_(2 * LARGE)[:4].tolist() == [hvd.size()] * 4


@on_ranks
def test_a_resize_that_cannot_be_prevented_is_reported():
    tensor = torch.ones(LARGE)
    with mock.patch.object(_compat, "CAN_SWAP_MEMORY", False):
        handle = hvd.allreduce_async(tensor)
    hvd.allgather(torch.ones(1))  # After this, the memory is no longer used.
    tensor.resize_(10 * LARGE)
    with pytest.raises(ValueError, match="was resized"):
        hvd.synchronize(handle)
