"""`DistributedOptimizer(shard=True)`: each rank keeps and updates a share of the optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from hvdcpp.torch._shards import Shards
from hvdcpp.torch._wrapped import WrappedOptimizer, innermost_step_hooks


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
    _whole_groups: list[tuple[dict[str, Any], list[Tensor]]]
    _moving: list[Tensor]

    def _on_wrap(self) -> None:
        self._shards = Shards(self, self.process_set)
        self._whole_groups, self._moving = [], []

    def _on_unwrap(self) -> None:
        self.state = self._shards.whole_state("wrapping it again", on_devices=True)

    def _follow(self) -> None:
        super()._follow()
        self._shards.follow()

    def _update(self, plain_step: Callable[[], Any], has_closure: bool) -> Any:
        if self._reduction.is_alone:
            return plain_step()
        if not has_closure:
            self._reduction.close_step()

        def gather() -> None:
            if self._widen():
                self._shards.gather_weights(self._moving)

        try:
            with innermost_step_hooks(self, (lambda: None) if has_closure else self._narrow, gather):
                return plain_step()
        finally:
            self._widen()

    def _reducing(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        reducing_closure = super()._reducing(closure)

        def narrowing_closure(*args: Any, **kwargs: Any) -> Any:
            if self._whole_groups:
                raise _refusal(self, "it evaluates the closure more than once in a step")
            loss = reducing_closure(*args, **kwargs)
            self._narrow()
            return loss

        return reducing_closure if self._reduction.is_alone else narrowing_closure

    def _narrow(self) -> None:
        self._moving = self._shards.begin_update()
        for group in self.param_groups:
            self._whole_groups.append((group, group["params"]))
            group["params"] = list(filter(self._shards.is_mine, group["params"]))

    def _widen(self) -> bool:
        """Returns whether the groups were narrow."""
        whole_groups, self._whole_groups = self._whole_groups, []
        for group, parameters in whole_groups:
            group["params"] = parameters
        return bool(whole_groups)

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
