"""A job of a fixed size, whose actors stay from `start` to `shutdown`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ray

from hvdcpp.ray._callbacks import Callback, logging_to, queue_for
from hvdcpp.ray._ranks import Failure, Ranks, kill
from hvdcpp.ray._settings import MiniSettings, Resources, Startup
from hvdcpp.ray.strategy import Strategy

# How long the other ranks may take to come out of a call that has failed on one.
_SETTLE_SECONDS = 5


class FixedJob:
    def __init__(self, settings: MiniSettings, resources: Resources, strategy: Strategy) -> None:
        self.strategy = strategy
        self.workers: list[Any] = []  # The actors, by rank.
        self._settings = settings
        self._resources = resources
        self._ranks: Ranks | None = None
        self._failed_calls: Sequence[Any] = ()

    def start(self, startup: Startup) -> None:
        timeout = self._settings.placement_group_timeout_s
        self.workers = self.strategy.create_actors(self._resources, timeout)
        calls = [actor.locate.remote() for actor in self.workers]
        if unplaced := ray.wait(calls, num_returns=len(calls), timeout=self._start_seconds())[1]:
            raise TimeoutError(
                f"{len(unplaced)} of {len(calls)} workers had not started after {self._start_seconds():g} s. "
                "If they are in an enclosing placement group, make room in it or pass "
                "use_current_placement_group=False. Otherwise raise placement_group_timeout_s."
            )
        ranks = Ranks(self.workers, ray.get(calls), startup)
        _check(ranks.prepare() or ranks.start_executables())
        self._ranks, self.workers = ranks, ranks.actors

    def _start_seconds(self) -> float:
        """Once the job has a placement group of its own, a short limit for placing must not fail it."""
        settings = self._settings
        if self.strategy.owns_group:
            return settings.placement_group_timeout_s + settings.timeout_s
        return settings.placement_group_timeout_s

    def submit(self, fn: Callable[[Any], Any], count: int | None = None) -> list[Any]:
        """Start `fn` on the first `count` ranks, or on all."""
        if busy := self._still_in_failed_call(_SETTLE_SECONDS):
            raise RuntimeError(
                f"ranks {busy} are still in a call that has failed on another rank, and probably wait for "
                "it. Call shutdown() and then start() for new workers."
            )
        shared = ray.put(fn)  # A large argument then travels once to each node.
        return [actor.execute.remote(shared) for actor in self.workers[:count]]

    def execute(
        self, fn: Callable[[Any], Any], callbacks: Sequence[Callback] | None, count: int | None = None
    ) -> list[Any]:
        assert self._ranks
        with queue_for(callbacks) as queue:
            calls = self.submit(logging_to(queue, fn), count)
            results, failure = self._ranks.collect(calls)
            self._failed_calls = calls if failure else ()
            _check(failure)
        return results

    def shutdown(self) -> None:
        try:
            if self._ranks and ray.is_initialized() and not self._still_in_failed_call(0):
                self._ranks.leave()
        finally:
            kill(self.workers)
            self.strategy.release()
            self._ranks, self.workers, self._failed_calls = None, [], ()

    def _still_in_failed_call(self, patience: float) -> list[int]:
        calls = list(self._failed_calls)
        pending = ray.wait(calls, num_returns=len(calls), timeout=patience)[1] if calls else []
        return [rank for rank, call in enumerate(calls) if call in pending]


def _check(failure: Failure | None) -> None:
    if failure:
        raise failure.exception()
