"""DistributedOptimizer."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import math
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdcpp._process_sets import ProcessSet, global_process_set
from hvdcpp.torch._allreduce import allreduce_
from hvdcpp.torch._compression import Compression, Compressor
from hvdcpp.torch._gradients import Settings
from hvdcpp.torch._reduction import Reduction
from hvdcpp.torch._requests import Average, Max, Min, Product, Sum


class WrappedOptimizer(Optimizer):
    """What `DistributedOptimizer` adds to an optimizer's class."""

    _reduction: Reduction
    _close_reduction: Callable[[], object]
    _plain_class: type[Optimizer]

    @property
    def backward_passes_per_step(self) -> int:
        return self._reduction.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self._reduction.restart(_checked_passes(passes))

    @property
    def op(self) -> int:
        return self._reduction.settings.op

    @property
    def gradient_predivide_factor(self) -> float:
        return self._reduction.settings.predivide

    @property
    def sparse_as_dense(self) -> bool:
        return self._reduction.settings.sparse_as_dense

    @property
    def process_set(self) -> ProcessSet:
        return self._reduction.settings.process_set

    @property
    def _parameter_names(self) -> dict[Tensor, str]:
        return self._reduction.names

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Reduce from a step's `passes`th backward on, counting from now."""
        self.backward_passes_per_step = passes

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside it, `backward()` only accumulates on this rank. Ranks may differ in how often they do so."""
        was_syncing = self._reduction.syncing
        self._reduction.set_syncing(False)
        try:
            yield
        finally:
            self._reduction.set_syncing(was_syncing)

    def synchronize(self) -> None:
        """Reduce the gradients that are still local. After an ordinary `backward()` there are none."""
        self._reduction.follow(self.param_groups)
        self._reduction.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Accepted for Horovod's sake: `step` never reduces a gradient twice."""
        yield

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Complete the reduction, then step. A closure's loss is reduced like the gradients."""
        return self._step_with(super().step, *args, **kwargs)

    # The plain class's step runs the user's step hooks; this keeps torch from running them here as well.
    step.hooked = True  # type: ignore[attr-defined]

    def _step_with(self, plain_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._reduction.follow(self.param_groups)
        if args and callable(args[0]):
            args = (self._reducing(args[0]), *args[1:])
        elif kwargs.get("closure") is not None:
            kwargs["closure"] = self._reducing(kwargs["closure"])
        else:
            self._reduction.close_step()
        return plain_step(*args, **kwargs)

    def _reducing(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def reducing_closure(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._reduction.close_step()
            return loss if self._reduction.is_alone else self._reduce_loss(loss)

        return reducing_closure

    def _reduce_loss(self, loss: Any) -> Any:
        """A line search must branch alike on all ranks. One whose closure gives no number adds zero."""
        is_number = isinstance(loss, (int, float)) or (isinstance(loss, Tensor) and loss.numel() == 1)
        device = self.param_groups[0]["params"][0].device
        value = torch.as_tensor(loss if is_number else 0, dtype=torch.float64, device=device).detach()
        value = allreduce_(
            value.reshape(1).clone(), name="hvdcpp.loss", op=self.op, process_set=self.process_set
        )
        if not is_number:
            return loss
        if not isinstance(loss, Tensor):
            return value.item()
        reduced = loss.clone()  # Keeps the graph, for an optimizer that calls backward itself.
        reduced.detach().copy_(value.reshape(loss.shape))
        return reduced

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._reduction.on_zero_grad()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every member calls this together, with the same parameters."""
        super().add_param_group(param_group)
        self._reduction.follow(self.param_groups)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Loads on this rank alone; `broadcast_optimizer_state` gives the state to the others."""
        super().load_state_dict(*args, **kwargs)
        self._reduction.restart(self.backward_passes_per_step)

    def consolidate_state_dict(self) -> None:
        """Every member calls this before any calls `state_dict()`. Only `shard=True` needs it."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or an unpickled optimizer, is a plain one: it has no part in the job."""
        return copyreg._reconstructor, (self._plain_class, object, None), self.__getstate__()  # type: ignore[attr-defined]


@functools.cache
def _wrapped_class(plain: type[Optimizer]) -> type[WrappedOptimizer]:
    return type(plain.__name__, (WrappedOptimizer, plain), {"_plain_class": plain, "__module__": __name__})


def _intercept_scheduler_step(optimizer: WrappedOptimizer) -> None:
    """A scheduler has put its own `step` on the instance, which calls the plain class's directly."""
    scheduler_step = optimizer.__dict__["step"]
    self = weakref.proxy(optimizer)

    @functools.wraps(scheduler_step)
    def step(*args: Any, **kwargs: Any) -> Any:
        return self._step_with(scheduler_step, *args, **kwargs)

    optimizer.__dict__["step"] = step


def _checked_passes(passes: int) -> int:
    if not isinstance(passes, int) or passes < 1:
        raise ValueError(f"backward_passes_per_step is {passes!r}. Pass a whole number, 1 or more.")
    return passes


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


def _check_op(op: int, predivide: float) -> None:
    if op not in (Average, Sum, Min, Max, Product):
        raise ValueError(f"op is {op!r}. Use Average, Sum, Min, Max or Product.")
    if predivide != 1.0 and op != Average:
        raise ValueError("gradient_predivide_factor is not supported with op != Average. Leave it at 1.")
    if not 0 < predivide < math.inf:
        raise ValueError(f"gradient_predivide_factor is {predivide!r}. Pass a number above 0.")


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
) -> WrappedOptimizer:
    """Make `optimizer` data-parallel, in place, and return it. Every member of `process_set` calls this.

    From now on the gradients are averaged over the ranks when `backward()` returns: from a step's
    `backward_passes_per_step`th pass on, and never inside `no_sync()`. `step()` reduces what is still local.
    `groups` is checked but changes nothing, since gradients always travel in buckets.
    """
    if not isinstance(optimizer, Optimizer):
        raise ValueError(
            f"DistributedOptimizer takes a torch.optim.Optimizer, not {type(optimizer).__name__}."
        )
    _check_op(op, gradient_predivide_factor)
    _check_groups(num_groups, groups)
    reduction = Reduction(
        Settings(op, gradient_predivide_factor, compression, sparse_as_dense, process_set),
        _checked_names(optimizer, named_parameters),
        _checked_passes(backward_passes_per_step),
    )
    reduction.follow(optimizer.param_groups)

    wrapped = cast(WrappedOptimizer, optimizer)
    if isinstance(optimizer, WrappedOptimizer):
        optimizer._close_reduction()
    else:
        optimizer.__class__ = _wrapped_class(cast(type, type(optimizer)))
        if "step" in optimizer.__dict__:
            _intercept_scheduler_step(wrapped)
    wrapped._reduction = reduction
    wrapped._close_reduction = weakref.finalize(wrapped, reduction.close)
    return wrapped
