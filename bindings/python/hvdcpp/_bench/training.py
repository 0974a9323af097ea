"""Races one training step: hvdcpp, DistributedDataParallel, and a rank that communicates nothing."""

from __future__ import annotations

import copy
import inspect
import math
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import hvdcpp.torch as hvd
from hvdcpp._bench.models import TASKS, Task
from hvdcpp._bench.race import ALONE, MOST_DEVIATION, Row, check_and_time
from hvdcpp._bench.sizes import scaled
from hvdcpp._bench.together import OURS, RefusalError

SHARDED, DDP, DDP_WITH_VIEWS = "hvdcpp sharded", "DDP", "DDP bucket views"
DDP_ON_OURS, DDP_BATCHED = "DDP on hvdcpp", "DDP batched copy"
INT8, DDP_WITH_FP16 = "hvdcpp int8", "DDP fp16 hook"
ENGINES = (OURS, SHARDED, INT8, DDP_ON_OURS, DDP, DDP_WITH_VIEWS, DDP_BATCHED, DDP_WITH_FP16, ALONE)
_COMPRESSING = (INT8, DDP_WITH_FP16)

# Compression changes the weights, but by less than this part of what leaving out the other ranks does.
_MOST_LOSS = 0.5


def check(options: Namespace, device: torch.device) -> None:
    if options.compile and options.compile_backend not in torch.compiler.list_backends(exclude_tags=()):
        raise RefusalError(
            f"torch.compile has no backend {options.compile_backend}. Use inductor or aot_eager."
        )
    if options.compression and device.type != "cpu":
        raise RefusalError(
            "Compression.int8 is for CPU tensors. Use --device cpu, or leave out --compression."
        )


def _engines(options: Namespace, device: torch.device) -> list[str]:
    # A newer torch can copy a bucket's gradients with one kernel, which saves launches on a GPU.
    can_batch = "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters
    is_wanted = {
        DDP_ON_OURS: options.torch_distributed,
        DDP_BATCHED: can_batch and device.type == "cuda",
        **dict.fromkeys(_COMPRESSING, options.compression),
    }
    return [engine for engine in ENGINES if is_wanted.get(engine, True)]


def _with_ddp(engine: str, model: nn.Module, group: dist.ProcessGroup | None) -> nn.Module:
    options: dict[str, Any] = {"batched_grad_copy": True} if engine == DDP_BATCHED else {}
    ddp = DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=engine != DDP, **options
    )
    if engine == DDP_WITH_FP16:
        # Imported here, because it fails in a torch that was built without torch.distributed.
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        ddp.register_comm_hook(group, fp16_compress_hook)
    return ddp


def _give_own_code(model: nn.Module) -> None:
    """Dynamo keeps graphs with the code. Shared, it would run each engine in the pieces cut for another."""
    forward = type(model).forward
    model.forward = MethodType(FunctionType(forward.__code__.replace(), forward.__globals__), model)


def _stepper(
    engine: str,
    task: Task,
    model: nn.Module,
    batch: Tensor,
    group: dist.ProcessGroup | None,
    compile_backend: str | None,
) -> Callable[[], None]:
    if compile_backend:
        _give_own_code(model)
    optimizer = task.optimizer(model.parameters())
    if engine in (OURS, SHARDED, INT8):
        compression = hvd.Compression.int8 if engine == INT8 else hvd.Compression.none
        hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression, shard=engine == SHARDED)
    elif engine != ALONE:
        model = _with_ddp(engine, model, group)
    forward = torch.compile(model, backend=compile_backend) if compile_backend else model

    def step() -> None:
        optimizer.zero_grad()
        forward(batch).backward()
        optimizer.step()

    return step


@torch.no_grad()
def _distance(first: nn.Module, second: nn.Module) -> float:
    return math.hypot(*map(float, map(torch.dist, first.parameters(), second.parameters())))


def _moved_alike(engine: str, models: Mapping[str, nn.Module], start: nn.Module) -> bool:
    allowed = MOST_DEVIATION * _distance(start, models[DDP])
    if engine in _COMPRESSING:
        allowed = max(allowed, _MOST_LOSS * _distance(models[ALONE], models[DDP]))
    return _distance(models[engine], models[DDP]) < allowed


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
    start = task.model(scaled(task.layers, options.scale)).to(device)
    hvd.broadcast_parameters(start.state_dict(), root_rank=0)
    models = {engine: copy.deepcopy(start) for engine in _engines(options, device)}
    if options.compile:
        torch.compiler.reset()  # The earlier models' graphs would count towards Dynamo's limit.
    steps = {
        engine: _stepper(
            engine, task, model, batch, our_group if engine == DDP_ON_OURS else group, options.compile_backend
        )
        for engine, model in models.items()
    }
    sizes = [parameter.numel() for parameter in start.parameters()]
    moved_alike = partial(_moved_alike, models=models, start=start)
    peers = [engine for engine in (DDP, DDP_WITH_VIEWS, DDP_BATCHED) if engine in steps]
    return check_and_time(name, sizes, steps, peers, moved_alike, options.iters, device)
