"""Copies a model's and an optimizer's state from one rank to the others."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hvdcpp._native import BROADCAST
from hvdcpp._process_sets import global_process_set
from hvdcpp._runtime import session
from hvdcpp.torch._objects import broadcast_bytes
from hvdcpp.torch._requests import IN_PLACE, WAIT, submit_overwriting


def describe(tensor: Tensor) -> str:
    """What all ranks must have alike, as an error shows it."""
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _broadcast_all(tensors: Iterable[Tensor], root_rank: int, name: str) -> None:
    submit_overwriting(WAIT | IN_PLACE, BROADCAST, tensors, name, global_process_set, root=root_rank)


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
    _broadcast_all((tensor for _, tensor in named), root_rank, "broadcast_parameters")


class _Outliner(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles everything but dense tensors, which it collects so that they can travel without a copy."""

    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_id(self, obj: object) -> object:
        if type(obj) is not Tensor or obj.layout != torch.strided:
            return None
        self._tensors.append(obj)
        strides = torch.empty_like(obj, device="meta").stride()
        return tuple(obj.shape), strides, obj.dtype, obj.device.type


class _Filler(pickle.Unpickler):
    """Unpickles an outline, with a new, empty tensor in the place of each."""

    def __init__(self, data: bytearray, tensors: list[Tensor], devices: dict[str, torch.device]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors
        self._devices = devices

    def persistent_load(self, pid: Any) -> Tensor:
        shape, strides, dtype, device_type = pid
        device = self._devices.get(device_type, device_type)
        self._tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        return self._tensors[-1]


def broadcast_optimizer_state(optimizer: Optimizer, root_rank: int, model: nn.Module | None = None) -> None:
    """Give every rank the root's optimizer state, empty or partial as it may be, and its groups' options.

    It takes no step. `model` is accepted for Horovod's sake.
    """
    name = "broadcast_optimizer_state"
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    session().agree(name, [("the sizes of the parameter groups", str(sizes))], 0)
    tensors: list[Tensor] = []

    def outline() -> bytes:
        file = io.BytesIO()
        _Outliner(file, tensors).dump(optimizer.state_dict())
        return file.getvalue()

    data = broadcast_bytes(outline, root_rank, name, global_process_set)
    if session().rank == root_rank:
        _broadcast_all(tensors, root_rank, name)
        return
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state_dict = _Filler(data, tensors, {p.device.type: p.device for p in parameters}).load()
    _broadcast_all(tensors, root_rank, name)
    optimizer.load_state_dict(state_dict)
    _undo_casts(optimizer, parameters, state_dict.get("state", {}))


def _undo_casts(optimizer: Optimizer, parameters: list[Tensor], received: dict[Any, Any]) -> None:
    """Loading casts state to its parameter's dtype, and the root, which did not load, would then differ."""
    for index, parameter in enumerate(parameters):
        for key, value in received.get(index, {}).items():
            if isinstance(value, Tensor) and key in optimizer.state.get(parameter, {}):
                optimizer.state[parameter][key] = value
