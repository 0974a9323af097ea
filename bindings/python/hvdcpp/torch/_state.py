"""Copies a model's and an optimizer's state from one rank to the others."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hvdcpp._core import global_process_set
from hvdcpp._core.session import session
from hvdcpp.torch._collectives import broadcast_large_object, broadcast_object
from hvdcpp.torch._parameters import broadcast_parameters
from hvdcpp.torch._sharding.optimizer import ShardedOptimizer

__all__ = ["broadcast_optimizer_state", "broadcast_parameters"]


def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int = 0, model: nn.Module | None = None
) -> None:
    """Give every rank the optimizer state and the hyperparameters of `root_rank`, as after a checkpoint.

    It works on wrapped and plain optimizers, and on a state that is empty or covers only some parameters. It
    takes no step. A sharded state is gathered first. `model` is unused, and accepted because Horovod has it.
    """
    name = "broadcast_optimizer_state"
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    session().agree(name, [("the sizes of the parameter groups", str(sizes))], 0)
    shards = optimizer._shards if isinstance(optimizer, ShardedOptimizer) else None
    if shards is not None and not broadcast_object(shards.is_whole, root_rank, f"{name}.is_whole"):
        shards.consolidate()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state_dict = broadcast_large_object(optimizer.state_dict, root_rank, name, global_process_set, parameters)
    if state_dict is not None:
        optimizer.load_state_dict(state_dict)
        _undo_casts(optimizer, parameters, state_dict.get("state", {}))
    elif shards is not None:
        shards.partition(is_loaded=True)


def _undo_casts(optimizer: Optimizer, parameters: list[Tensor], received: dict[Any, Any]) -> None:
    """Loading casts state to its parameter's dtype, and the root, which did not load, would then differ."""
    for index, parameter in enumerate(parameters):
        for key, value in received.get(index, {}).items():
            loaded = optimizer.state.get(parameter, {}).get(key)
            if isinstance(value, Tensor) and isinstance(loaded, Tensor):
                optimizer.state[parameter][key] = value.to(loaded.device)
