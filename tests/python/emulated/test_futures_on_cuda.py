"""A future of torch.distributed leaves the computing stream free, which is what lets DDP overlap."""

import threading

import torch
import torch.distributed as dist

from support.distributed import in_world
from support.emulation import stalled_stream


@in_world
def test_no_stream_of_the_caller_waits_for_a_future_that_nobody_has_waited_for():
    tensor, is_queued = torch.ones(3), threading.Event()
    dist.all_reduce(torch.ones(1))
    with stalled_stream():
        work = dist.all_reduce(tensor, async_op=True)
        with torch.cuda.stream(torch.cuda.default_stream()):
            future = work.get_future()
            future.add_done_callback(lambda _: is_queued.set())
            assert is_queued.wait(60)
            assert torch.cuda.current_stream().query()
    assert future.wait()[0].tolist() == [dist.get_world_size()] * 3
