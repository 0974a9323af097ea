"""What `DistributedOptimizer` adds to an optimizer's class."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdcpp import _native
from hvdcpp._core import ProcessSet, rank
from hvdcpp._core.ops import Op
from hvdcpp._native import HorovodInternalError
from hvdcpp.torch import _compat
from hvdcpp.torch._collectives import Adasum, Average, Max, Min, Product, Sum, allreduce_
from hvdcpp.torch._compile._compat import set_frame_callback, skip_function, without_dynamo
from hvdcpp.torch._compile.frames import call_with
from hvdcpp.torch._optimizer import residuals
from hvdcpp.torch._optimizer.hessians import HessianReduction
from hvdcpp.torch._optimizer.registration import Registration
from hvdcpp.torch._sharding import shares

_OTHER_CAUSES = (
    "{} may be the cause, too. If its step draws random numbers, the generator needs the same state on every "
    "rank at each step, and whatever else it computes from a rank's own batch must be all-reduced."
)


def check_options(op: int, predivide: float, passes: int) -> None:
    """The types are checked here, and the values by the core."""
    if op not in (Average, Sum, Adasum, Min, Max, Product):
        raise ValueError(f"op is {op!r}. Use Average, Sum, Adasum, Min, Max or Product.")
    if isinstance(passes, Op):
        raise ValueError("backward_passes_per_step is an op. Pass that by keyword, such as op=hvd.Sum.")
    if not isinstance(passes, int):
        raise ValueError(f"backward_passes_per_step is {passes!r}. Pass a whole number, 1 or more.")
    _native.check_optimizer_options(op, predivide, passes)


class WrappedOptimizer(Optimizer):
    """The type of what `DistributedOptimizer` returns, for annotations and `isinstance`.

    A wrapped optimizer is also still an instance of its own class.
    """

    # These methods come before those of the plain class. The prefix keeps them from hiding its private ones.
    _registration: Registration
    _plain_class: type[Optimizer]
    _hvd_unregister: Callable[[], object]
    _hvd_is_stepping = False
    # Whether this step runs below a compiled function.
    _hvd_is_compiled = False
    # None for torch's own classes.
    _hvd_hessians: HessianReduction | None = None

    def __init_subclass__(cls, **_: object) -> None:
        """Keeps the plain class's from running, which may demand arguments or register the class."""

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
        """Change `backward_passes_per_step`, and start to count the passes anew."""
        self.backward_passes_per_step = passes

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Return a context in which `backward()` only accumulates gradients on this rank, as in DDP.

        Ranks may differ in how many passes they run inside it.
        """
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
        """Return a context for Horovod's scripts. It is not needed: `step` never reduces a gradient twice."""
        yield

    @skip_function
    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Reduce the gradients that are still local, then step. A closure's loss is reduced too."""
        return self._hvd_enter_step(super().step, *args, **kwargs)

    # The plain class's step runs the user's step hooks; this keeps torch from running them here as well.
    _compat.skip_step_hooks(step)

    @skip_function
    def _hvd_enter_step(self, plain_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Turns Dynamo off for all but the plain step, so that the graph breaks here alone."""
        callback = set_frame_callback(None)
        try:
            vars(self)["_hvd_is_compiled"] = callback is not None
            if callback is not None:
                plain_step = functools.partial(call_with, callback, plain_step)
            return self._hvd_step_with(plain_step, *args, **kwargs)
        finally:
            set_frame_callback(callback)

    def _hvd_step_with(self, plain_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs, has_closure = self._hvd_begin_step(args, kwargs)
        was_stepping, vars(self)["_hvd_is_stepping"] = self._hvd_is_stepping, True
        try:
            result = self._hvd_update(lambda: plain_step(*args, **kwargs), has_closure)
        finally:
            vars(self)["_hvd_is_stepping"] = was_stepping
            if self._hvd_hessians is not None:
                self._hvd_hessians.stop()
        self._registration.end_step()
        return result

    def _hvd_begin_step(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], bool]:
        """The arguments for the plain step, and whether a closure is among them."""
        self._hvd_follow(args, kwargs)
        if args and callable(args[0]):
            return (self._hvd_reducing(args[0]), *args[1:]), kwargs, True
        if kwargs.get("closure") is not None:
            return args, {**kwargs, "closure": self._hvd_reducing(kwargs["closure"])}, True
        return args, kwargs, False

    def _hvd_follow(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A step with these arguments is about to begin."""
        self._registration.follow()

    def _hvd_update(self, plain_step: Callable[[], Any], has_closure: bool) -> Any:
        if not has_closure:
            self._hvd_prepare()
        return plain_step()

    @without_dynamo
    def _hvd_prepare(self, in_closure: bool = False) -> None:
        """Returns once the gradients are final on all members."""
        try:
            self._registration.prepare_step(in_closure=in_closure)
        except HorovodInternalError as error:
            if self._hvd_hessians is None or "weights differ" not in str(error):
                raise
            raise HorovodInternalError(f"{error}\n{_OTHER_CAUSES.format(type(self).__name__)}") from None
        if self._hvd_hessians is not None and self._hvd_is_stepping and not self._registration.is_alone:
            self._hvd_hessians.start()

    def _hvd_before_driven_update(self, has_closure: bool) -> None:
        """An optimizer that this one drives is about to step, outside this one's `step()`."""
        if not has_closure:
            self._hvd_prepare()

    def _hvd_after_driven_update(self) -> None:
        """That step has ended."""

    def _hvd_on_wrap(self, shard: object) -> None:
        """The optimizer has just become one of this class."""

    def _hvd_on_unwrap(self) -> None:
        """The optimizer is about to be wrapped again."""

    def _hvd_reducing(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        # If the optimizer that drives this one is wrapped too, it reduces the loss.
        reduces_loss = not getattr(closure, "_hvd_reduces_loss", False)

        def reducing_closure(*args: Any, **kwargs: Any) -> Any:
            if self._hvd_hessians is not None:
                self._hvd_hessians.stop()
            loss = closure(*args, **kwargs)
            self._hvd_prepare(in_closure=True)
            return self._hvd_reduce_loss(loss) if reduces_loss and not self._registration.is_alone else loss

        vars(reducing_closure)["_hvd_reduces_loss"] = True
        return reducing_closure

    @without_dynamo
    def _hvd_reduce_loss(self, loss: Any) -> Any:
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

    @without_dynamo
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._registration.on_zero_grad()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters. All ranks call it together, with the same parameters."""
        super().add_param_group(param_group)
        self._registration.on_add_param_group()

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the optimizer's state. With `shard=True`, call `consolidate_state_dict` first.

        With `Compression.int8` it includes this rank's residuals, the rounding errors that later steps make
        up for. After `consolidate_state_dict` it includes those of all ranks.
        """
        state = super().state_dict(*args, **kwargs)
        if (held := self._registration.residuals) is not None:
            state.update(held.save(self._registration.in_groups(), with_others=True))
        return state

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Load a state on this rank alone. `broadcast_optimizer_state` gives it to the others."""
        state = args[0] if args else kwargs.get("state_dict")
        shares.refuse_share(state)
        held, parameters = self._registration.residuals, self._registration.in_groups()
        by_position = held.read(parameters, state) if held and isinstance(state, Mapping) else {}
        super().load_state_dict(*args, **kwargs)
        if held is not None:
            held.load(parameters, by_position)
        self._registration.restart(self.backward_passes_per_step)

    def consolidate_state_dict(self, to: int | None = None) -> None:
        """Gather a sharded optimizer's state, so that `state_dict()` can return it. All ranks call it.

        Only `shard=True` needs it. Every rank gets the whole state and keeps it until the next step. With
        `to`, only that global rank gets it. With `Compression.int8`, the whole state includes the residuals
        of all hosts.
        """
        is_rank = isinstance(to, numbers.Integral) and not isinstance(to, bool)
        if to is not None and not (is_rank and to in self.process_set.ranks):
            raise ValueError(
                f"consolidate_state_dict: to is {to!r}. Pass the global rank of a member of "
                f"{self.process_set}, or None for all of them."
            )
        self._hvd_consolidate(to)
        if (held := self._registration.residuals) is not None:
            held.consolidate(self._registration.in_groups(), None if to is None else int(to))

    def _hvd_consolidate(self, to: int | None) -> None:
        """Gathers the plain optimizer's state, if it is sharded."""

    def state_dict_share(self) -> dict[str, Any]:
        """Return this rank's share of `state_dict()`, to save in a file of its own. Nothing is sent.

        `merge_state_dict_shares` puts the shares together again. Without `shard=True`, the first member's
        share holds all of the state.
        """
        members = self.process_set.ranks if self.process_set.included() else [rank()]
        position = members.index(rank())
        content = self.state_dict() if position == 0 else {}
        return self._hvd_with_residuals(shares.make_share(content, position, len(members), stamp=0))

    def _hvd_with_residuals(self, share: dict[str, Any]) -> dict[str, Any]:
        """Each member's share has its own residuals, beside the content."""
        if (held := self._registration.residuals) is None:
            return share
        share["content"].pop(residuals.KEY, None)
        return {**share, **held.save(self._registration.in_groups(), with_others=False)}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or an unpickled optimizer, is a plain one: it has no part in the job."""
        state = self.__getstate__()
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if not is_added_attribute(name)}
        return copyreg._reconstructor, (self._plain_class, object, None), state  # type: ignore[attr-defined]


def is_added_attribute(name: object) -> bool:
    """Whether wrapping, and not the plain class, has set the instance attribute of this name."""
    return name in ("_registration", "_shards") or str(name).startswith("_hvd_")


@contextlib.contextmanager
def innermost_step_hooks(
    optimizer: WrappedOptimizer, before: Callable[[], None], after: Callable[[], None]
) -> Iterator[None]:
    """Calls the two right around the plain step's update, so that the user's own hooks see whole weights."""
    if not _compat.has_step_hooks(optimizer, optimizer._plain_class):
        before()
        yield
        after()
        return
    depth = 0  # A step that calls its base class's runs the hooks again.

    @without_dynamo
    def enter(*_: object) -> None:
        nonlocal depth
        depth += 1
        if depth == 1:
            before()

    @without_dynamo
    def leave(*_: object) -> None:
        nonlocal depth
        depth -= 1
        if depth == 0:
            after()

    with optimizer.register_step_pre_hook(enter), optimizer.register_step_post_hook(leave) as handle:
        _compat.run_post_hook_first(optimizer, handle)
        yield
