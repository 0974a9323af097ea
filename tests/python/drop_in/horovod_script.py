"""A script in the style of Horovod's manual, which knows nothing of hvdcpp. It ends with a check."""

import horovod.torch as hvd
import torch
from horovod.torch.mpi_ops import Sum

PASSES = 2

hvd.init()
torch.manual_seed(0)
inputs, targets = torch.randn(48, 5).double(), torch.randn(48, 1).double()


def make(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).double()
    return layers, torch.optim.SGD(layers.parameters(), lr=0.1, momentum=0.9)


model, optimizer = make(seed=hvd.rank())
optimizer = hvd.DistributedOptimizer(
    optimizer,
    named_parameters=model.named_parameters(),
    compression=hvd.Compression.none,
    backward_passes_per_step=PASSES,
    op=hvd.Average,
    gradient_predivide_factor=2.0,
)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)
steps = hvd.broadcast(torch.tensor(5 if hvd.rank() == 0 else 0), root_rank=0, name="steps").item()

for _ in range(steps):
    optimizer.zero_grad()
    for rows in torch.arange(hvd.rank(), len(inputs), hvd.size()).chunk(PASSES):
        (torch.nn.functional.mse_loss(model(inputs[rows]), targets[rows]) / PASSES).backward()
    optimizer.synchronize()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with optimizer.skip_synchronize():
        optimizer.step()

alone, plain_optimizer = make(seed=0)
for _ in range(steps):
    plain_optimizer.zero_grad()
    torch.nn.functional.mse_loss(alone(inputs), targets).backward()
    torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
    plain_optimizer.step()
torch.testing.assert_close(model.state_dict(), alone.state_dict())
print("equal on", hvd.allreduce(torch.tensor(1), name="ranks", op=Sum).item(), "ranks")
