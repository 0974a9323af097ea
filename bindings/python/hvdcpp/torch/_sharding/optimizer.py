"""`DistributedOptimizer(shard=True)`: each rank keeps and updates a share of the optimizer."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from hvdcpp.torch._optimizer.wrapped import WrappedOptimizer, innermost_step_hooks
from hvdcpp.torch._sharding.global_norm_check import watching_for_global_norm
from hvdcpp.torch._sharding.shards import Shards


def _refusal(optimizer: Optimizer, reason: str) -> ValueError:
    return ValueError(f"{type(optimizer).__name__} cannot be sharded: {reason}. Leave out shard=True.")


def check_shardable(optimizer: Optimizer) -> None:
    if isinstance(optimizer, LBFGS):
        raise _refusal(optimizer, "LBFGS treats all parameters as one vector")
    for name, value in vars(optimizer).items():
        if isinstance(value, Optimizer):
            raise _refusal(optimizer, f"it drives another optimizer, its attribute {name!r}")


class ShardedOptimizer(WrappedOptimizer):
    """While the plain step updates, and only then, the groups hold just this rank's parameters."""

    _shards: Shards
    # Undoes what `_begin_update` has done, such as narrowing the groups.
    _cleanup: contextlib.ExitStack
    # While an update is under way, the parameters that it moves on any rank.
    _moving: list[Tensor] | None = None
    _was_watched = False

    def _on_wrap(self) -> None:
        self._cleanup = contextlib.ExitStack()
        self._shards = Shards(self, self.process_set)

    def _on_unwrap(self) -> None:
        self.state = self._shards.whole_state("wrapping it again", on_devices=True)

    def _follow(self) -> None:
        super()._follow()
        self._shards.follow()

    def _update(self, plain_step: Callable[[], Any], has_closure: bool) -> Any:
        if self._registration.is_alone:
            return plain_step()
        if not has_closure:
            self._registration.prepare_step()
        # A closure must see the groups as they are, so the update begins when it returns.
        before = (lambda: None) if has_closure else self._begin_update
        with self._cleanup, innermost_step_hooks(self, before, self._end_update):
            return plain_step()

    def _reducing(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        reducing_closure = super()._reducing(closure)
        if self._registration.is_alone:
            return reducing_closure

        def closure_before_update(*args: Any, **kwargs: Any) -> Any:
            loss = reducing_closure(*args, **kwargs)
            self._begin_update()
            return loss

        return closure_before_update

    def _begin_update(self) -> None:
        """The gradients are final, and the plain step is about to go through the groups."""
        if self._moving is not None:
            raise _refusal(self, "it evaluates the closure more than once in a step")
        is_torchs_own = self._plain_class.__module__.split(".")[:2] == ["torch", "optim"]
        with_gradients = self._shards.begin_update()
        # An optimizer from elsewhere may move a parameter that has no gradient, or look across parameters.
        self._moving = with_gradients if is_torchs_own else self._shards.owned()
        self._cleanup.callback(setattr, self, "_moving", None)
        self._hold_own_share()
        if with_gradients and not is_torchs_own and not self._was_watched:
            self._watch_update()

    def _hold_own_share(self) -> None:
        for group in self.param_groups:
            are_mine = list(map(self._shards.is_mine, group["params"]))
            for key in filter(group.__contains__, ("params", "param_names")):
                self._cleanup.callback(group.__setitem__, key, group[key])
                group[key] = list(itertools.compress(group[key], are_mine))

    def _watch_update(self) -> None:
        self._was_watched = True
        share = [parameter for group in self.param_groups for parameter in group["params"]]
        self._cleanup.enter_context(watching_for_global_norm(share, self._warn_of_global_norm))

    def _warn_of_global_norm(self) -> None:
        warnings.warn(
            f"{type(self).__name__}.step() computes one number from several parameters, such as a global "
            "gradient norm. With shard=True it sees only this rank's share, so the result is not that of "
            "unsharded training. Do that before step(), or leave out shard=True.",
            RuntimeWarning,
            stacklevel=1,
        )

    def _end_update(self) -> None:
        moved = self._moving or []
        self._cleanup.close()
        self._shards.gather_weights(moved)

    def consolidate_state_dict(self) -> None:
        """Every member calls this. Until the next step, `state_dict()` is then an ordinary one on each."""
        self._follow()
        self._shards.consolidate()

    @contextlib.contextmanager
    def _showing_whole_state(self, purpose: str, on_devices: bool) -> Iterator[None]:
        own, self.state = self.state, self._shards.whole_state(purpose, on_devices)
        try:
            yield
        finally:
            self.state = own

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Raises unless `consolidate_state_dict()` or a load has followed the last step."""
        with self._showing_whole_state("state_dict()", on_devices=False):
            return super().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Takes an ordinary state, from any number of ranks. Load it on every rank, or broadcast it."""
        super().load_state_dict(*args, **kwargs)
        self._shards.on_load()

    def __reduce__(self) -> tuple[Any, ...]:
        with self._showing_whole_state("a copy or a pickle", on_devices=True):
            return super().__reduce__()
