"""`DistributedOptimizer(shard=True)`: each rank keeps and updates a share of the optimizer."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from hvdcpp.torch import _compat
from hvdcpp.torch._collectives import Max, allreduce_
from hvdcpp.torch._compile._compat import without_dynamo
from hvdcpp.torch._optimizer.driven import driven_optimizers
from hvdcpp.torch._optimizer.subclass import is_torchs_own
from hvdcpp.torch._optimizer.wrapped import WrappedOptimizer, innermost_step_hooks
from hvdcpp.torch._sharding.exchange import WeightExchange
from hvdcpp.torch._sharding.methods import unguarded
from hvdcpp.torch._sharding.miniature import hold_only
from hvdcpp.torch._sharding.shards import Shards
from hvdcpp.torch._sharding.trial import FULL_TRIAL, SHORT_TRIAL, Arguments, Finding, try_sharding

_REPEATS_CLOSURE = "it evaluates the closure more than once in a step"
# Each follows the name of the class.
_REASONS = {
    Finding.FAILS: ".step() has raised an error in a trial on a small copy",
    Finding.COMBINES_PARAMETERS: ".step() gives other results when it sees only some of the parameters",
    Finding.KEEPS_STATE_ELSEWHERE: ".state_dict() holds more about a parameter than its entry of the state",
    Finding.MOVES_WEIGHTS_IN_EVAL: ".eval() computes the weights from the state",
    Finding.MOVES_WEIGHTS_FOR_CLOSURE: ".step() computes the weights for its closure from the state",
    Finding.TAKES_GLOBAL_NUMBER: ".step() computes one number from several parameters, such as a global norm",
    Finding.DRAWS_RANDOM_NUMBERS: ".step() draws random numbers",
    Finding.TAKES_SECOND_DERIVATIVES: ".step() is given gradients with a graph, for second derivatives",
}
# An optimizer may change its ways after a warm-up, so it is tried again after gaps that grow by this factor.
_FIRST_RETRIAL, _RETRIAL_FACTOR = 16, 4


def _refusal(optimizer: Optimizer, reason: str) -> ValueError:
    return ValueError(f"{type(optimizer).__name__} cannot be sharded: {reason}. Leave out shard=True.")


def check_shardable(optimizer: Optimizer) -> None:
    if isinstance(optimizer, LBFGS):
        raise _refusal(optimizer, "LBFGS treats all parameters as one vector")
    for name, _ in driven_optimizers(optimizer):
        raise _refusal(optimizer, f"it drives another optimizer, in its attribute {name!r}")


class ShardedOptimizer(WrappedOptimizer):
    """While the plain step updates, and only then, the groups hold just this rank's parameters.

    An optimizer that proves unfit for that goes on unsharded, with a warning.
    """

    _shards: Shards
    _hvd_is_forced: bool
    _hvd_guards_methods = True
    # Undoes what `_hvd_begin_update` has done, such as narrowing the groups.
    _hvd_cleanup: contextlib.ExitStack
    # Set while an update is under way.
    _hvd_exchange: WeightExchange | None = None
    # The arguments of this step, if a trial is due in it.
    _hvd_trial: Arguments | None = None
    _hvd_steps: int
    _hvd_next_trial: int
    _hvd_tried_parameters: int

    def _hvd_on_wrap(self, shard: object) -> None:
        self._hvd_is_forced = shard == "force"
        self._hvd_cleanup = contextlib.ExitStack()
        self._hvd_steps, self._hvd_next_trial, self._hvd_tried_parameters = 0, _FIRST_RETRIAL, 0
        self._shards = Shards(self, self.process_set)
        state = inspect.getattr_static(self._plain_class, "state", None)
        if isinstance(state, property) and state.fset is None:
            self._hvd_stop_sharding(".state is a property that cannot be set")

    def _hvd_on_unwrap(self) -> None:
        self._shards.take_in_copies("wrapping it again")

    def _hvd_step_with(self, plain_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with unguarded(self):
            return super()._hvd_step_with(plain_step, *args, **kwargs)

    def _hvd_follow(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super()._hvd_follow(args, kwargs)
        self._shards.follow()
        if self._hvd_is_forced or is_torchs_own(self._plain_class) or self._registration.is_alone:
            return
        has_grown = len(self._registration.parameters) >= 2 * self._hvd_tried_parameters
        if self._shards.is_enabled and (has_grown or self._hvd_steps >= self._hvd_next_trial):
            self._hvd_trial = Arguments(args, kwargs)

    def _hvd_update(self, plain_step: Callable[[], Any], has_closure: bool) -> Any:
        if self._registration.is_alone:
            return plain_step()
        if not has_closure:
            self._hvd_prepare()
        if self._hvd_trial is not None:
            arguments, self._hvd_trial = self._hvd_trial, None
            self._hvd_try(arguments)
        self._hvd_steps += 1
        # A closure must see the groups as they are, so the update begins when it returns.
        before = (lambda: None) if has_closure else self._hvd_begin_update
        with self._hvd_cleanup, innermost_step_hooks(self, before, self._hvd_end_update):
            return plain_step()

    def _hvd_try(self, arguments: Arguments) -> None:
        is_first = self._hvd_tried_parameters == 0
        is_routine = len(self._registration.parameters) < 2 * self._hvd_tried_parameters
        finding, error = try_sharding(
            self, self._shards, arguments, SHORT_TRIAL if is_routine else FULL_TRIAL
        )
        if finding == Finding.FAILS and not is_first:
            finding = Finding.NONE  # By now the copy lacks the other ranks' state, which may be why.
        ballot = torch.tensor([int(finding)], device="cpu")
        finding = Finding(int(allreduce_(ballot, name="hvdcpp.trial", op=Max, process_set=self.process_set)))
        if finding == Finding.REPEATS_CLOSURE:
            raise _refusal(self, _REPEATS_CLOSURE)
        self._hvd_tried_parameters = max(len(self._registration.parameters), 1)
        if self._hvd_steps >= self._hvd_next_trial:
            self._hvd_next_trial *= _RETRIAL_FACTOR
        if finding != Finding.NONE:
            self._shards.consolidate()
            reason = _REASONS[finding] + (f" ({error!r})" if error and finding == Finding.FAILS else "")
            if not is_first:
                reason += (
                    f". This shows only now, and some of the {self._hvd_steps} steps so far may be wrong"
                )
            self._hvd_stop_sharding(reason)

    def _hvd_stop_sharding(self, reason: str) -> None:
        self._shards.disable()
        name = type(self).__name__
        warnings.warn(
            f"{name} cannot be sharded: {name}{reason}. Every rank now keeps the whole state and updates all "
            "parameters, so shard=True saves nothing. Leave it out.",
            RuntimeWarning,
            stacklevel=1,
        )

    def _hvd_reducing(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        reducing_closure = super()._hvd_reducing(closure)
        if self._registration.is_alone:
            return reducing_closure

        def closure_before_update(*args: Any, **kwargs: Any) -> Any:
            loss = reducing_closure(*args, **kwargs)
            self._hvd_begin_update()
            return loss

        return closure_before_update

    @without_dynamo
    def _hvd_begin_update(self) -> None:
        """The gradients are final, and the plain step is about to go through the groups."""
        if self._hvd_exchange is not None:
            if self._shards.is_enabled:
                raise _refusal(self, _REPEATS_CLOSURE)
            return
        with_gradients = self._shards.begin_update()
        # An optimizer from elsewhere may move a parameter that has no gradient. One that is not sharded after
        # all still sends its weights, since the ranks may draw different random numbers.
        moves_others = self._shards.is_enabled and not is_torchs_own(self._plain_class)
        exchange = self._shards.plan_exchange(self._shards.owned() if moves_others else with_gradients)
        self._hvd_exchange = exchange
        self._hvd_cleanup.callback(setattr, self, "_hvd_exchange", None)
        updated = self._hvd_update_early_parts(exchange)
        mine = self._shards.mine()
        hold_only(self, set(mine) - updated if updated else mine, self._hvd_cleanup)

    def _hvd_update_early_parts(self, exchange: WeightExchange) -> set[Tensor]:
        """Updates and sends all parts but the last, which the plain step does. Returns their parameters.

        Only torch's own classes are known to give the same bits if their step is called once for each part.
        """
        updated: set[Tensor] = set()
        step = _compat.step_without_hooks(self._plain_class)
        if step is None or not is_torchs_own(self._plain_class) or self._hvd_is_compiled:
            return updated
        for parameters in exchange.early_updates():
            if parameters:
                with contextlib.ExitStack() as undo:
                    hold_only(self, parameters, undo)
                    step(self)
                updated |= parameters
            exchange.start_next()
        return updated

    def _hvd_end_update(self) -> None:
        exchange = self._hvd_exchange
        self._hvd_cleanup.close()
        if exchange is not None:
            exchange.finish()

    def _hvd_consolidate(self, to: int | None) -> None:
        self._registration.follow()
        self._shards.follow()
        with unguarded(self):
            self._shards.consolidate(to)

    @contextlib.contextmanager
    def _hvd_showing_whole_state(self, purpose: str, on_devices: bool) -> Iterator[None]:
        if not self._shards.is_enabled:
            yield
            return
        own, self.state = self.state, self._shards.whole_state(purpose, on_devices)
        try:
            yield
        finally:
            self.state = own

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Raises unless `consolidate_state_dict()` or a load has followed the last step."""
        with unguarded(self), self._hvd_showing_whole_state("state_dict()", on_devices=False):
            return super().state_dict(*args, **kwargs)

    def state_dict_share(self) -> dict[str, Any]:
        with unguarded(self):
            return self._hvd_with_residuals(self._shards.share_of(super().state_dict))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        with unguarded(self):
            super().add_param_group(param_group)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Takes an ordinary state, from any number of ranks. Load it on every rank, or broadcast it."""
        with unguarded(self):
            super().load_state_dict(*args, **kwargs)
            self._shards.on_load()

    def __reduce__(self) -> tuple[Any, ...]:
        with unguarded(self), self._hvd_showing_whole_state("a copy or a pickle", on_devices=True):
            return super().__reduce__()
