"""`DistributedOptimizer`, which checks its arguments and changes an optimizer's class in place."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer

from hvdcpp._core import ProcessSet, global_process_set
from hvdcpp.torch._collectives import (
    Adasum,
    Average,
    Compression,
    Compressor,
    check_adasum,
)
from hvdcpp.torch._optimizer.adasum import AdasumOptimizer
from hvdcpp.torch._optimizer.gradients import Settings
from hvdcpp.torch._optimizer.registration import Registration, class_name
from hvdcpp.torch._optimizer.wrapped import WrappedOptimizer, check_options
from hvdcpp.torch._sharding.optimizer import ShardedOptimizer, check_shardable

__all__ = ["DistributedOptimizer", "WrappedOptimizer"]


@functools.cache
def _wrapped_class(plain: type, mixin: type) -> type[WrappedOptimizer]:
    return type(plain.__name__, (mixin, plain), {"_plain_class": plain, "__module__": __name__})


def _intercept_scheduler_step(optimizer: WrappedOptimizer) -> None:
    """A scheduler has put its own `step` on the instance, which calls the plain class's directly."""
    scheduler_step = optimizer.__dict__["step"]
    self = weakref.proxy(optimizer)

    @functools.wraps(scheduler_step)
    def step(*args: Any, **kwargs: Any) -> Any:
        return self._step_with(scheduler_step, *args, **kwargs)

    optimizer.__dict__["step"] = step


def _checked_names(
    optimizer: Optimizer, named_parameters: Iterable[tuple[str, Tensor]] | None
) -> dict[Tensor, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters should be a sequence of tuples (name, parameter). Use model.named_parameters()."
        )
    repeated = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
    if repeated:
        raise ValueError(
            f"Parameter names in named_parameters must be unique. Found duplicates: {repeated}. "
            "Give each model a prefix: named_parameters(prefix=...)."
        )
    names = {parameter: name for name, parameter in pairs}
    unnamed = [p for group in optimizer.param_groups for p in group["params"] if p not in names]
    if unnamed:
        raise ValueError(
            f"named_parameters was specified, but {len(unnamed)} of the optimizer's parameters were not "
            f"named; the first has shape {list(unnamed[0].shape)}. Name them all, or pass no names."
        )
    return names


def _check_groups(num_groups: int, groups: int | Sequence[Sequence[Tensor]] | None) -> None:
    if num_groups != 0:
        warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=3)
        groups = num_groups if groups is None else groups
    if groups is None or (isinstance(groups, int) and groups > 0):
        return
    if not isinstance(groups, Sequence) or not all(isinstance(group, Sequence) for group in groups):
        raise ValueError("groups should be a positive integer or a list of lists of parameters.")
    members = [member for group in groups for member in group]
    if not all(isinstance(member, Tensor) for member in members):
        raise ValueError("groups must consist of torch.Tensor.")
    if len(set(members)) < len(members):
        raise ValueError("A parameter can only appear once in groups.")


def _checked_mixin(optimizer: Optimizer, op: int, shard: bool, process_set: ProcessSet) -> type:
    if not isinstance(shard, bool):
        raise ValueError(f"shard is {shard!r}. Pass True or False.")
    if shard and op == Adasum:
        raise ValueError(
            "shard=True does not go with op=Adasum, under which each rank has a state of its own."
        )
    if shard:
        check_shardable(optimizer)
        return ShardedOptimizer
    if op == Adasum:
        check_adasum(process_set, [p for group in optimizer.param_groups for p in group["params"]])
        return AdasumOptimizer
    return WrappedOptimizer


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    shard: bool = False,
) -> WrappedOptimizer:
    """Make `optimizer` data-parallel, in place, and return it. Every member of `process_set` calls this.

    From now on the gradients are averaged over the ranks when `backward()` returns: from a step's
    `backward_passes_per_step`th pass on, and never inside `no_sync()`. `step()` reduces what is still local.
    `groups` is checked but changes nothing, since gradients always travel in buckets.

    With `shard=True`, each rank keeps the state of only its share of the parameters and updates only those;
    `state_dict()` then needs `consolidate_state_dict()` first. With `op=Adasum`, gradients and state stay
    local, and the ranks' updates are combined.
    """
    if not isinstance(optimizer, Optimizer):
        raise ValueError(
            f"DistributedOptimizer takes a torch.optim.Optimizer, not {type(optimizer).__name__}."
        )
    check_options(op, gradient_predivide_factor, backward_passes_per_step)
    _check_groups(num_groups, groups)
    mixin = _checked_mixin(optimizer, op, shard, process_set)
    settings = Settings(
        op=op,
        predivide=gradient_predivide_factor,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
        passes_per_step=backward_passes_per_step,
        class_name=class_name(optimizer),
        is_sharded=shard,
    )
    registration = Registration(optimizer, settings, _checked_names(optimizer, named_parameters))
    if isinstance(optimizer, WrappedOptimizer):
        optimizer._on_unwrap()
    registration.follow()

    wrapped = cast(WrappedOptimizer, optimizer)
    if isinstance(optimizer, WrappedOptimizer):
        optimizer._unregister()
        optimizer.__class__ = _wrapped_class(cast(type, optimizer._plain_class), mixin)
    else:
        optimizer.__class__ = _wrapped_class(cast(type, type(optimizer)), mixin)
        if "step" in optimizer.__dict__:
            _intercept_scheduler_step(wrapped)
    wrapped._registration = registration
    wrapped._unregister = weakref.finalize(wrapped, registration.close)
    wrapped._on_wrap()
    return wrapped
