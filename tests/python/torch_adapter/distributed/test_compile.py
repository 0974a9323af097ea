"""torch.compile around calls that it cannot put into its graph."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from support.distributed import in_world


@in_world
def test_a_compiled_step_with_ddp_and_calls_of_its_own():
    rank, size = dist.get_rank(), dist.get_world_size()
    norm = torch.nn.BatchNorm1d(1)  # DDP broadcasts its buffers from C++.
    model = DistributedDataParallel(norm)

    @torch.compile(backend="eager")
    def step(scale):
        (model(torch.tensor([[0.0], [1.0]])).sum() * scale).backward()
        total = scale * 2
        dist.all_reduce(total, async_op=True).wait()
        dist.all_reduce(total, dist.ReduceOp.MAX, async_op=True).get_future().wait()
        dist.barrier()
        return total + 1

    for _ in range(2):
        assert step(torch.tensor(rank + 1.0)) == size * (size + 1) + 1
    torch.testing.assert_close(norm.bias.grad, torch.tensor([2.0 * (size + 1)]))
