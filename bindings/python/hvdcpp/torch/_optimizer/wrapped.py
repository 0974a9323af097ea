"""What `DistributedOptimizer` adds to an optimizer's class."""

from __future__ import annotations

import contextlib
import copyreg
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdcpp import _native
from hvdcpp._core import ProcessSet
from hvdcpp.torch import _compat
from hvdcpp.torch._collectives import Adasum, Average, Max, Min, Product, Sum, allreduce_
from hvdcpp.torch._optimizer.registration import Registration


def check_options(op: int, predivide: float, passes: int) -> None:
    """The types are checked here, and the values by the core."""
    if op not in (Average, Sum, Adasum, Min, Max, Product):
        raise ValueError(f"op is {op!r}. Use Average, Sum, Adasum, Min, Max or Product.")
    if not isinstance(passes, int):
        raise ValueError(f"backward_passes_per_step is {passes!r}. Pass a whole number, 1 or more.")
    _native.check_optimizer_options(op, predivide, passes)


class WrappedOptimizer(Optimizer):
    """A wrapped optimizer's class derives from this one first, and then from its plain class."""

    _registration: Registration
    _unregister: Callable[[], object]
    _plain_class: type[Optimizer]

    @property
    def backward_passes_per_step(self) -> int:
        return self._registration.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        check_options(self.op, self.gradient_predivide_factor, passes)
        self._registration.restart(passes)

    @property
    def op(self) -> int:
        return self._registration.settings.op

    @property
    def gradient_predivide_factor(self) -> float:
        return self._registration.settings.predivide

    @property
    def sparse_as_dense(self) -> bool:
        return self._registration.settings.sparse_as_dense

    @property
    def process_set(self) -> ProcessSet:
        return self._registration.settings.process_set

    @property
    def _parameter_names(self) -> dict[Tensor, str]:
        return self._registration.names

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Reduce from a step's `passes`th backward on, counting from now."""
        self.backward_passes_per_step = passes

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside it, `backward()` only accumulates on this rank. Ranks may differ in how often they do so."""
        was_syncing = self._registration.syncing
        self._registration.set_syncing(False)
        try:
            yield
        finally:
            self._registration.set_syncing(was_syncing)

    def synchronize(self) -> None:
        """Reduce the gradients that are still local. After an ordinary `backward()` there are none."""
        self._registration.follow()
        self._registration.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Accepted for Horovod's sake: `step` never reduces a gradient twice."""
        yield

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Complete the reduction, then step. A closure's loss is reduced like the gradients."""
        return self._step_with(super().step, *args, **kwargs)

    # The plain class's step runs the user's step hooks; this keeps torch from running them here as well.
    _compat.skip_step_hooks(step)

    def _step_with(self, plain_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._follow()
        has_closure = True
        if args and callable(args[0]):
            args = (self._reducing(args[0]), *args[1:])
        elif kwargs.get("closure") is not None:
            kwargs["closure"] = self._reducing(kwargs["closure"])
        else:
            has_closure = False
        result = self._update(lambda: plain_step(*args, **kwargs), has_closure)
        self._registration.end_step()
        return result

    def _follow(self) -> None:
        self._registration.follow()

    def _update(self, plain_step: Callable[[], Any], has_closure: bool) -> Any:
        if not has_closure:
            self._registration.prepare_step()
        return plain_step()

    def _on_wrap(self) -> None:
        """The optimizer has just become one of this class."""

    def _on_unwrap(self) -> None:
        """The optimizer is about to be wrapped again."""

    def _reducing(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def reducing_closure(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._registration.prepare_step(in_closure=True)
            return loss if self._registration.is_alone else self._reduce_loss(loss)

        return reducing_closure

    def _reduce_loss(self, loss: Any) -> Any:
        """A line search must branch alike on all ranks. A rank whose closure gives no number adds zero."""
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
        self._registration.on_zero_grad()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every member calls this together, with the same parameters."""
        super().add_param_group(param_group)
        self._registration.on_add_param_group()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Loads on this rank alone; `broadcast_optimizer_state` gives the state to the others."""
        super().load_state_dict(*args, **kwargs)
        self._registration.restart(self.backward_passes_per_step)

    def consolidate_state_dict(self) -> None:
        """Every member calls this before any calls `state_dict()`. Only `shard=True` needs it."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or an unpickled optimizer, is a plain one: it has no part in the job."""
        return copyreg._reconstructor, (self._plain_class, object, None), self.__getstate__()  # type: ignore[attr-defined]


@contextlib.contextmanager
def innermost_step_hooks(
    optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None]
) -> Iterator[None]:
    """Calls the two right around the plain step's update, so that the user's own hooks see whole weights."""
    if not _compat.has_step_hooks(optimizer):
        before()
        yield
        after()
        return
    depth = 0  # A step that calls its base class's runs the hooks again.

    def enter(*_: object) -> None:
        nonlocal depth
        depth += 1
        if depth == 1:
            before()

    def leave(*_: object) -> None:
        nonlocal depth
        depth -= 1
        if depth == 0:
            after()

    with optimizer.register_step_pre_hook(enter), optimizer.register_step_post_hook(leave) as handle:
        _compat.run_post_hook_first(optimizer, handle)
        yield
