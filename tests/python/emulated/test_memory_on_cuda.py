"""Results and buffers come from torch's allocator, and a full GPU is an error from which a job goes on."""

import contextlib
import ctypes
import sys
import time

import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import assert_runtime_works

MIB = 1 << 20
# Of float32. Every number of ranks in the tests divides it.
COUNT = 3 * MIB // 2

WITH_RESULTS = {
    "allgather": hvd.allgather,
    "alltoall": hvd.alltoall,
    "reducescatter": hvd.reducescatter,
    "gather": lambda tensor: hvd.gather(tensor, 1),
    "scatter": lambda tensor: hvd.scatter(tensor, 1),
    "allreduce": hvd.allreduce,
    "grouped_allreduce": lambda tensor: hvd.grouped_allreduce([tensor, tensor])[1],
    "broadcast": lambda tensor: hvd.broadcast(tensor, 0),
}


def allocated_by(call):
    """What the call returns, and how many bytes it has asked of torch's allocator."""
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    return call(), torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before


@contextlib.contextmanager
def room_for(size, applies=True):
    """Let torch have no more of the GPU than `size` bytes beyond the tensors that there are."""
    torch.cuda.empty_cache()
    fillers = []
    if applies:
        total, reserved = torch.cuda.mem_get_info()[1], torch.cuda.memory_reserved()
        torch.cuda.set_per_process_memory_fraction((reserved + 4096) / total)
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            while True:  # The rest of the segments that tensors live in.
                fillers.append(torch.empty(MIB + 512, dtype=torch.uint8))
        torch.cuda.set_per_process_memory_fraction((reserved + 4096 + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@on_ranks
def test_a_result_is_one_block_of_torchs_and_is_not_copied():
    for dtype in (torch.float32, torch.bool, torch.float8_e4m3fn):
        tensor = torch.ones(6, 100).to(dtype)
        result, size = allocated_by(lambda: hvd.allgather(tensor))  # noqa: B023
        assert size == result.nbytes == result.untyped_storage().nbytes() == hvd.size() * tensor.nbytes
        assert result.dtype == dtype
        assert result.float().eq(1).all()
        assert result.untyped_storage().resizable()
        before = torch.cuda.memory_allocated()
        result = None
        assert torch.cuda.memory_allocated() < before
    assert hvd.allgather(torch.ones(0, 3)).shape == (0, 3)


@on_ranks
def test_buffers_come_from_torch_and_go_back_to_it():
    tensors = [torch.ones(100), torch.ones(200)[::2]]
    before = torch.cuda.memory_allocated()
    _, size = allocated_by(lambda: hvd.grouped_allreduce_(tensors, op=hvd.Sum))
    assert size >= 3 * tensors[0].nbytes
    assert torch.cuda.memory_allocated() == before
    assert all(tensor.eq(hvd.size()).all() for tensor in tensors)


@on_ranks
def test_the_background_thread_allocates_without_the_gil():
    tensor = torch.ones(5)
    assert_runtime_works()
    sleep_holding_the_gil = ctypes.PyDLL(None).usleep
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        handle = hvd.allgather_async(tensor)
        deadline = time.monotonic() + 60
        while not hvd.poll(handle):
            assert time.monotonic() < deadline
            sleep_holding_the_gil(1000)
    finally:
        sys.setswitchinterval(interval)
    assert hvd.synchronize(handle).tolist() == [1] * 5 * hvd.size()


@on_ranks
def test_a_result_that_another_stream_has_waited_for_is_not_reused_under_it():
    tensor = torch.ones(COUNT)
    handle = hvd.allgather_async(tensor)
    with torch.cuda.stream(torch.cuda.Stream()):
        result = hvd.synchronize(handle)
    torch.cuda.synchronize()
    active = torch.cuda.memory_stats()["active.all.current"]
    del result
    # torch keeps a block active until it has seen the end of the work on the streams recorded for it.
    assert torch.cuda.memory_stats()["active.all.current"] == active


@on_ranks
def test_results_and_buffers_fit_where_only_torchs_idle_cache_is_left():
    spread = torch.ones(2 * COUNT)[::2]
    with room_for(64 * MIB):
        torch.empty(64 * MIB, dtype=torch.uint8)
        reserved = torch.cuda.memory_reserved()
        result = hvd.allgather(spread.contiguous())
        assert torch.cuda.memory_reserved() == reserved
        # The result keeps the segment from being freed, so what is idle in it is for this stream alone.
        _, size = allocated_by(lambda: hvd.allreduce_(spread, op=hvd.Sum))
        assert size >= spread.nbytes
    assert result.eq(1).all()
    assert spread.eq(hvd.size()).all()


@pytest.mark.parametrize("is_everywhere", [False, True])
@on_ranks
def test_no_room_for_a_result_is_torchs_error_on_all_ranks_and_the_job_goes_on(is_everywhere):
    tensor = torch.ones(COUNT)
    where = "ranks 0" if is_everywhere else r"rank 1\."
    with room_for(0, applies=is_everywhere or hvd.rank() == 1):
        for call in WITH_RESULTS.values():
            with pytest.raises(torch.cuda.OutOfMemoryError, match=f"CUDA out of memory. .* on {where}"):
                call(tensor)
    assert tensor.eq(1).all()
    assert_runtime_works()
    assert hvd.allgather(tensor).eq(1).all()


@on_ranks
def test_gradients_are_reduced_on_a_gpu_that_has_no_room_for_their_buffer():
    weight = torch.zeros(COUNT, requires_grad=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), compression=hvd.Compression.fp16)
    weight.grad = torch.full([COUNT], 2.0 * hvd.rank())
    with room_for(0, applies=hvd.rank() == 1):
        optimizer.synchronize()
    assert weight.grad.eq(hvd.size() - 1).all()
