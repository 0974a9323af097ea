"""Lets an element-wise optimizer update a large CPU tensor slice by slice.

On the CPU, Adam and its kin make about ten passes over each tensor, some into fresh memory. Over a slice
that fits the cache they compute the same, and spare the faults and misses.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

# These very classes, since a subclass may look at whole tensors. SGD makes too few passes to gain.
SLICEABLE = frozenset(
    getattr(optim, name)
    for name in ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adadelta", "Adagrad")
)
_OTHER_IMPLEMENTATIONS = ("foreach", "fused", "capturable", "differentiable")
_SLICE_BYTES = 1 << 20  # For each thread.

State = dict[str, Any]


@contextlib.contextmanager
def _holding(optimizer: Optimizer, contents: Sequence[list[Tensor]]) -> Iterator[None]:
    """Inside it, the optimizer's groups hold these lists of parameters."""
    originals = [(group, group["params"]) for group in optimizer.param_groups]
    for group, parameters in zip(optimizer.param_groups, contents):
        group["params"] = parameters
    try:
        yield
    finally:
        for group, parameters in originals:
            group["params"] = parameters


def is_worth_slicing(parameter: Tensor) -> bool:
    return parameter.is_cpu and parameter.numel() * parameter.itemsize > _SLICE_BYTES


@contextlib.contextmanager
def sliced(optimizer: Optimizer) -> Iterator[None]:
    """Inside it, views of a large parameter, of its gradient and of its state stand in for it."""
    slices: dict[Tensor, dict[Tensor, State]] = {}
    for group in optimizer.param_groups:
        if not any(map(group.get, _OTHER_IMPLEMENTATIONS)) and not torch.compiler.is_compiling():
            for parameter in filter(is_worth_slicing, group["params"]):
                slices[parameter] = _cut(parameter, optimizer.state.get(parameter, {}))
    contents = [
        [part for p in group["params"] for part in slices.get(p) or [p]] for group in optimizer.param_groups
    ]
    states = {part: state for parts in slices.values() for part, state in parts.items()}
    optimizer.state.update(states)
    try:
        with _holding(optimizer, contents):
            yield
    finally:
        for part in states:
            del optimizer.state[part]


def _cut(parameter: Tensor, state: Mapping[str, Any]) -> dict[Tensor, State]:
    """Each slice with its state. Empty if it must stay whole, as in the step that makes its state."""
    if parameter.grad is None or not state or not all(type(value) is Tensor for value in state.values()):
        return {}
    moments = {key: value for key, value in state.items() if value.dim() > 0}
    wholes = [parameter.detach(), parameter.grad.detach(), *moments.values()]
    if not all(
        _is_plain(whole) and (whole.shape, whole.dtype) == (parameter.shape, parameter.dtype)
        for whole in wholes
    ):
        return {}
    length = _SLICE_BYTES * torch.get_num_threads() // parameter.itemsize
    parts: dict[Tensor, State] = {}
    for weight, gradient, *own_moments in zip(*(whole.view(-1).split(length) for whole in wholes)):
        weight.grad = gradient
        # Each slice advances the counters, so only the first gets the real ones.
        counters = {
            key: value.clone() if parts else value for key, value in state.items() if key not in moments
        }
        parts[weight] = {**counters, **dict(zip(moments, own_moments))}
    return parts


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and tensor.is_contiguous()
