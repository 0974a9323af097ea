"""Copies a model's and an optimizer's state from one rank to the others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hvdcpp._core import global_process_set
from hvdcpp._core.session import session
from hvdcpp._native import BROADCAST
from hvdcpp.torch._collectives import IN_PLACE, WAIT, broadcast_large_object, broadcast_object, submit
from hvdcpp.torch._optimizer.registration import describe
from hvdcpp.torch._sharding.optimizer import ShardedOptimizer


def _named_tensors(params: object) -> list[tuple[str, Tensor]]:
    if isinstance(params, Tensor) or not isinstance(params, Iterable):
        raise ValueError(
            f"broadcast_parameters: invalid params of type {type(params).__name__}. Pass model.state_dict() "
            "or model.named_parameters()."
        )
    items = sorted(params.items(), key=lambda item: str(item[0])) if isinstance(params, Mapping) else params
    named = []
    for position, item in enumerate(items):
        name, tensor = item if isinstance(item, tuple) and len(item) == 2 else (position, item)
        if not isinstance(tensor, Tensor):
            raise ValueError(
                f"broadcast_parameters: {name!r} is a {type(tensor).__name__}, not a tensor. Leave it out, "
                "and send it with broadcast_object()."
            )
        named.append((str(name), tensor))
    return named


def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[Tensor | tuple[str, Tensor]], root_rank: int
) -> None:
    """Overwrite each tensor with the root's. Pass `model.state_dict()`, which holds the buffers too."""
    named = _named_tensors(params)
    terms = [(f"tensor {i}", f"'{name}' {describe(tensor)}") for i, (name, tensor) in enumerate(named)]
    session().agree("broadcast_parameters", terms, 0)
    tensors = [tensor for _, tensor in named]
    submit(WAIT | IN_PLACE, BROADCAST, tensors, "broadcast_parameters", global_process_set, root=root_rank)


def broadcast_optimizer_state(optimizer: Optimizer, root_rank: int, model: nn.Module | None = None) -> None:
    """Give every rank the root's optimizer state, empty or partial as it may be, and its groups' options.

    It takes no step, and gathers a sharded state first. `model` is accepted for Horovod's sake.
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
