"""`DistributedOptimizer`, which checks its arguments and changes an optimizer's class in place."""

from __future__ import annotations

import functools
import inspect
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, cast

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from hvdcpp import _native
from hvdcpp._core import ProcessSet, global_process_set
from hvdcpp._core.ops import read_op
from hvdcpp.torch import _compat
from hvdcpp.torch._collectives import (
    Adasum,
    Average,
    Compression,
    Compressor,
    check_adasum,
    kernel_form,
)
from hvdcpp.torch._compile._compat import skip_function
from hvdcpp.torch._optimizer.adasum import AdasumOptimizer
from hvdcpp.torch._optimizer.driven import follow_driven_steps
from hvdcpp.torch._optimizer.gradients import Settings
from hvdcpp.torch._optimizer.hessians import HessianReduction
from hvdcpp.torch._optimizer.registration import Registration, class_name
from hvdcpp.torch._optimizer.subclass import is_torchs_own, subclass, warn_of_hidden_attributes
from hvdcpp.torch._optimizer.wrapped import WrappedOptimizer, check_options
from hvdcpp.torch._sharding.methods import guarded_methods
from hvdcpp.torch._sharding.optimizer import ShardedOptimizer, check_shardable
from hvdcpp.torch._unwrapped_check import note_wrapped

__all__ = ["DistributedOptimizer", "WrappedOptimizer"]


@functools.cache
def _wrapped_class(plain: type, mixin: type) -> type[WrappedOptimizer]:
    methods = guarded_methods(plain, mixin) if mixin is ShardedOptimizer else {}
    return subclass(plain, mixin, {**methods, "_plain_class": plain, "__module__": __name__})


def _unregister(registration: Registration, hooks: list[RemovableHandle]) -> None:
    registration.close()
    for hook in hooks:
        hook.remove()


def _intercept_scheduler_step(optimizer: WrappedOptimizer) -> None:
    """A scheduler has put its own `step` on the instance, which calls the plain class's directly."""
    scheduler_step = optimizer.__dict__["step"]
    self = weakref.proxy(optimizer)

    @skip_function
    @functools.wraps(scheduler_step)
    def step(*args: Any, **kwargs: Any) -> Any:
        return self._hvd_enter_step(scheduler_step, *args, **kwargs)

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


def _check_own_hooks(optimizer: Optimizer) -> None:
    """An optimizer such as LOMO hooks the parameters, and uses each gradient before it can be reduced."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    if not any(_is_bound_to(hook, optimizer) for p in parameters for hook in _compat.gradient_hooks(p)):
        return
    problem = (
        f"{type(optimizer).__name__} has put hooks on its parameters. They run during backward(), and get "
        "this rank's gradients before these are reduced. Use an optimizer that does its work in step()."
    )
    code = getattr(inspect.unwrap(type(optimizer).step), "__code__", None)
    if code is not None and code.co_names == ("NotImplementedError",):  # The hooks are all that it has.
        raise ValueError(problem)
    warnings.warn(problem, RuntimeWarning, stacklevel=3)


def _is_bound_to(hook: Callable[..., Any], optimizer: Optimizer) -> bool:
    hook = inspect.unwrap(hook)
    if not inspect.isfunction(hook):
        return getattr(hook, "__self__", None) is optimizer
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or ()))
    return "self" in cells and cells["self"].cell_contents is optimizer


def _checked_mixin(optimizer: Optimizer, op: int, shard: object, process_set: ProcessSet) -> type:
    if not isinstance(shard, bool) and shard != "force":
        raise ValueError(f"shard is {shard!r}. Pass True, False or 'force'.")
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
    shard: bool | Literal["force"] = False,
) -> WrappedOptimizer:
    """Make `optimizer` data-parallel, in place, and return it. Every member of `process_set` calls this.

    From now on, the gradients are averaged over the ranks by the time `backward()` returns. `step()` first
    reduces any gradients that are still local. It does not copy the weights, so also call
    `broadcast_parameters`. See docs/torch.md.

    - `named_parameters`, usually `model.named_parameters()`, gives the names that errors and the timeline
      use.
    - `compression` is a value of `Compression`, which makes the gradients travel in fewer bits.
    - `backward_passes_per_step` is for gradient accumulation. With N, the first N - 1 backward passes of a
      step only accumulate on this rank, as do all passes inside `no_sync()`.
    - `op` is usually `Average` or `Sum`, and may be any op but the bitwise ones. With `Adasum`, gradients and
      optimizer state stay local, and the ranks' weight updates are combined.
    - `gradient_predivide_factor` divides the gradients before they are summed, and multiplies the average
      afterwards. That keeps a sum in float16 from overflowing.
    - `groups`, and its old name `num_groups`, are checked but change nothing, since gradients always travel
      in buckets.
    - `sparse_as_dense` sends sparse gradients as dense tensors.
    - `shard=True` makes each rank keep the optimizer state of only its share of the parameters, and update
      only those, as in ZeRO stage 1. Call `consolidate_state_dict()` before `state_dict()`. An optimizer from
      outside `torch.optim` is sharded only if a trial run shows that its results stay the same;
      `shard="force"` skips the trial. See docs/sharding.md.
    """
    if not isinstance(optimizer, Optimizer):
        raise ValueError(
            f"DistributedOptimizer takes a torch.optim.Optimizer, not {type(optimizer).__name__}."
        )
    op = read_op(op)
    check_options(op, gradient_predivide_factor, backward_passes_per_step)
    devices = {p.device.type for group in optimizer.param_groups for p in group["params"]}
    _native.check_compression(kernel_form(compression), op, list(devices))
    _check_groups(num_groups, groups)
    mixin = _checked_mixin(optimizer, op, shard, process_set)
    was_wrapped = isinstance(optimizer, WrappedOptimizer)
    plain: type = optimizer._plain_class if isinstance(optimizer, WrappedOptimizer) else type(optimizer)
    if not was_wrapped:
        warn_of_hidden_attributes(optimizer, mixin)
    if op != Adasum and not is_torchs_own(plain) and len(process_set.ranks) > 1:
        _check_own_hooks(optimizer)
    wrapped_class = _wrapped_class(plain, mixin)
    settings = Settings(
        op=op,
        predivide=gradient_predivide_factor,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
        passes_per_step=backward_passes_per_step,
        class_name=class_name(optimizer),
        is_sharded=bool(shard),
    )
    registration = Registration(optimizer, settings, _checked_names(optimizer, named_parameters))
    if isinstance(optimizer, WrappedOptimizer):
        optimizer._hvd_on_unwrap()
    registration.follow()

    wrapped = cast(WrappedOptimizer, optimizer)
    if was_wrapped:
        wrapped._hvd_unregister()
    elif "step" in vars(optimizer):
        _intercept_scheduler_step(wrapped)
    # An optimizer that drives another may forward assignments to it, so its `__setattr__` is avoided.
    object.__setattr__(optimizer, "__class__", wrapped_class)
    vars(wrapped).update(
        _registration=registration,
        _hvd_hessians=None if is_torchs_own(plain) else HessianReduction(registration),
        _hvd_unregister=weakref.finalize(wrapped, _unregister, registration, follow_driven_steps(wrapped)),
    )
    note_wrapped(wrapped)
    wrapped._hvd_on_wrap(shard)
    return wrapped
