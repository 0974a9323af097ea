"""Races one training step: hvdcpp, DistributedDataParallel, and a rank that communicates nothing."""

from __future__ import annotations

import copy
import math
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import hvdcpp.torch as hvd
from hvdcpp._bench.libraries import OURS
from hvdcpp._bench.models import TASKS, Task
from hvdcpp._bench.together import take_turns

SHARDED, DDP, DDP_WITH_VIEWS, ALONE = "hvdcpp sharded", "DDP", "DDP bucket views", "no communication"
DDP_ON_OURS = "DDP on hvdcpp"
ENGINES = (OURS, SHARDED, DDP_ON_OURS, DDP, DDP_WITH_VIEWS, ALONE)

# So many steps let both libraries fix their buckets, and are too few for rounding errors to grow.
_CHECKED_STEPS = 3
_MOST_DEVIATION = 0.01


@dataclass(frozen=True)
class Row:
    model: str
    parameters: int
    tensors: int
    engine: str
    time_ms: float
    # The quicker DDP's time as a multiple of this one.
    speedup: float
    # Whether the weights were DDP's on all ranks. None where they need not be.
    same_weights: bool | None


def _stepper(
    engine: str, task: Task, model: nn.Module, batch: Tensor, group: dist.ProcessGroup | None
) -> Callable[[], None]:
    optimizer = task.optimizer(model.parameters())
    if engine in (OURS, SHARDED):
        hvd.DistributedOptimizer(optimizer, model.named_parameters(), shard=engine == SHARDED)
    elif engine != ALONE:
        views = engine != DDP
        model = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=views)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()

    return step


@torch.no_grad()
def _distance(first: nn.Module, second: nn.Module) -> float:
    return math.hypot(*map(float, map(torch.dist, first.parameters(), second.parameters())))


def _moved_alike(model: nn.Module, reference: nn.Module, start: nn.Module) -> bool:
    return all(
        hvd.allgather_object(_distance(model, reference) < _MOST_DEVIATION * _distance(start, reference))
    )


def race(
    name: str,
    options: Namespace,
    device: torch.device,
    group: dist.ProcessGroup,
    our_group: dist.ProcessGroup | None,
) -> list[Row]:
    """`group` is Gloo's or NCCL's. With `our_group`, DDP runs on that too."""
    task = TASKS[name]
    torch.manual_seed(hvd.rank())
    batch = task.batch().to(device)
    start = task.model(max(1, round(task.layers * options.scale))).to(device)
    hvd.broadcast_parameters(start.state_dict(), root_rank=0)
    models = {
        engine: copy.deepcopy(start) for engine in ENGINES if engine != DDP_ON_OURS or our_group is not None
    }
    steps = {
        engine: _stepper(engine, task, model, batch, our_group if engine == DDP_ON_OURS else group)
        for engine, model in models.items()
    }

    take_turns(steps, device, max, warm_ups=0, calls=_CHECKED_STEPS, rounds=1)
    same_weights = {
        engine: _moved_alike(models[engine], models[DDP], start)
        for engine in models
        if engine not in (DDP, ALONE)
    }
    seconds = take_turns(steps, device, max, warm_ups=0, calls=1, rounds=options.iters)

    best_ddp = min(seconds[DDP], seconds[DDP_WITH_VIEWS])
    sizes = [parameter.numel() for parameter in start.parameters()]
    return [
        Row(name, sum(sizes), len(sizes), engine, 1e3 * time, best_ddp / time, same_weights.get(engine))
        for engine, time in seconds.items()
    ]
