"""Carries what ranks pass to `ray_logger.log` to the callbacks on the driver."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hvdcpp.ray import ray_logger

Callback = Callable[[Any], object]

_POLL_SECONDS = 0.1
_HEAD_RESOURCE = "node:__internal_head__"


class _Discard:
    def put(self, value: object) -> None:
        pass


def is_client() -> bool:
    """Whether this driver is outside the cluster, and talks to it through Ray's client."""
    return bool(ray.util.client.ray.is_connected())


def beside_the_driver() -> dict[str, Any]:
    """Options for an actor or a task that must not go down with a worker's node."""
    if is_client():
        return {"num_cpus": 0, "resources": {_HEAD_RESOURCE: 0.001}}
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return {"num_cpus": 0, "scheduling_strategy": here}


@contextlib.contextmanager
def queue_for(callbacks: Sequence[Callback] | None) -> Iterator[Any]:
    """A queue for the ranks. A thread calls the callbacks, and the block raises the first error of those."""
    if not callbacks:
        yield _Discard()
        return
    queue, has_ended = Queue(actor_options=beside_the_driver()), threading.Event()
    errors: list[Exception] = []

    def deliver() -> None:
        is_last_round = False
        while not is_last_round:
            is_last_round = has_ended.wait(_POLL_SECONDS)
            try:
                for value in queue.get_nowait_batch(queue.size()):
                    for callback in () if errors else callbacks:
                        callback(value)
            except Exception as error:
                errors.append(error)

    # `start_thread` would block all signals, also in the programs that a callback starts.
    thread = threading.Thread(target=deliver, daemon=True)
    thread.start()
    try:
        yield queue
    finally:
        has_ended.set()
        thread.join()
        queue.shutdown(force=True)
    if errors:
        raise errors[0]


def logging_to(queue: Any, fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`fn` for a rank, whose `ray_logger.log` goes to `queue` during the call."""

    def execute(executable: Any) -> Any:
        ray_logger.configure(queue)
        try:
            return fn(executable)
        finally:
            ray_logger.configure(None)

    return execute
