"""A copy of an optimizer whose parameters are cut down to a few elements, so that a step costs little."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections import OrderedDict
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hvdcpp.torch import _compat
from hvdcpp.torch._optimizer.subclass import attributes_of
from hvdcpp.torch._optimizer.wrapped import WrappedOptimizer, is_added_attribute
from hvdcpp.torch._sharding.shards import Shards


def hold_only(optimizer: Optimizer, kept: Iterable[Tensor], undo: contextlib.ExitStack) -> None:
    """Takes the other parameters out of the groups, until `undo` is closed."""
    ids = set(map(id, kept))
    for group in optimizer.param_groups:
        are_kept = list(map(ids.__contains__, map(id, group["params"])))
        for key in filter(group.__contains__, ("params", "param_names")):
            undo.callback(group.__setitem__, key, group[key])
            group[key] = list(itertools.compress(group[key], are_kept))


class Miniature:
    """`optimizer` is of the plain class, and has no hooks. `parameters` maps the real ones to its own."""

    def __init__(self, original: WrappedOptimizer, shards: Shards, longest_side: int | None) -> None:
        self.optimizer: Optimizer = object.__new__(original._plain_class)
        self.parameters: dict[Tensor, Tensor] = {}
        self._memo: dict[int, Any] = {id(original): self.optimizer}
        state = self._memo[id(original.state)] = copy.copy(original.state)
        for parameter in dict.fromkeys(p for group in original.param_groups for p in group["params"]):
            if is_lazy(parameter):
                continue
            cut = functools.partial(self._cut, shape=parameter.shape, longest_side=longest_side)
            small = nn.Parameter(cut(parameter), parameter.requires_grad)
            self.parameters[parameter] = self._memo[id(parameter)] = small
            vars(small).update(cut(vars(parameter)))
            state.pop(parameter, None)
            if shards.state_of(parameter):
                state[small] = shards.state_on_device(parameter, cut)
        for key in state.keys() - set(self.parameters.values()):
            state[key] = self.copy_of(state[key])
        attributes = attributes_of(original)
        # An optimizer may hold the model, whose other parameters can be far larger than its own.
        for model in (value for value in attributes.values() if isinstance(value, nn.Module)):
            self._memo.update((id(p), p) for p in model.parameters() if p not in self.parameters)
        for name, value in attributes.items():
            if not is_added_attribute(name) and name != "step":
                value = OrderedDict() if _compat.is_hook_table(name) else self.copy_of(value)
                object.__setattr__(self.optimizer, name, value)

    def _cut(self, value: Any, shape: torch.Size, longest_side: int | None) -> Any:
        """A copy in which tensors are shortened along each side that is as long as one of `shape`."""
        if isinstance(value, Tensor):
            if id(value) not in self._memo:
                part = value.detach()
                if longest_side is not None and max(shape, default=0) > longest_side:
                    part = part[tuple(slice(longest_side if n in shape else None) for n in value.shape)]
                self._memo[id(value)] = part.clone()
            return self._memo[id(value)]
        if type(value) is dict:
            return {key: self._cut(item, shape, longest_side) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._cut(item, shape, longest_side) for item in value)
        return self.copy_of(value)

    def copy_of(self, value: Any) -> Any:
        """A deep copy that refers to the small parameters. What cannot be copied, like a lock, is shared."""
        known = len(self._memo)
        try:
            return copy.deepcopy(value, self._memo)
        except Exception:
            while len(self._memo) > known:  # These copies may be half made.
                self._memo.popitem()
            return value

    def drop_state(self, kept: Container[Tensor]) -> None:
        for parameter, small in self.parameters.items():
            if parameter not in kept:
                self.optimizer.state.pop(small, None)
