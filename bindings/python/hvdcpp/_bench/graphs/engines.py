"""What the races on TensorFlow and on JAX share: threads, addresses, and the comparison of weights."""

from __future__ import annotations

import math
import os
import socket
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import hvdcpp._core as hvd
from hvdcpp._bench.graphs.models import Task, make_task
from hvdcpp._bench.race import ALONE, MOST_DEVIATION, Row, check_and_time
from hvdcpp._bench.together import OURS, host_name
from hvdcpp._launcher.base.machine import THREAD_COUNT_VARIABLES, thread_count, usable_cores


@dataclass(frozen=True)
class Engine:
    # Returns when the step is done.
    step: Callable[[], object]
    # This rank's weights, as NumPy arrays.
    weights: Callable[[], Sequence[Any]]


def threads() -> int:
    """What hvdrun or the user has asked for, or else this rank's share of the CPUs."""
    if any(name in os.environ for name in THREAD_COUNT_VARIABLES):
        return max(1, thread_count(os.environ))
    return max(1, min((os.cpu_count() or 1) // hvd.local_size(), usable_cores()))


def free_addresses() -> list[str]:
    """A `host:port` for each rank, at which the peer may listen."""
    is_one_host = hvd.local_size() == hvd.size()
    with socket.socket() as holder:
        holder.bind(("127.0.0.1" if is_one_host else "", 0))
        # The port stays taken until all ranks have one, so no two get the same.
        return hvd.allgather_object(
            f"{'127.0.0.1' if is_one_host else host_name()}:{holder.getsockname()[1]}"
        )


def _distance(first: Sequence[Any], second: Sequence[Any]) -> float:
    return math.hypot(*(np.linalg.norm(one - other) for one, other in zip(first, second)))


def race(
    name: str, options: Namespace, peers: Sequence[str], make_engine: Callable[[str, Task], Engine]
) -> list[Row]:
    task = make_task(name, options.scale, hvd.rank())
    engines = {engine: make_engine(engine, task) for engine in (OURS, *peers, ALONE)}

    def moved_alike(engine: str) -> bool:
        theirs = engines[peers[0]].weights()
        return _distance(engines[engine].weights(), theirs) < MOST_DEVIATION * _distance(task.weights, theirs)

    steps = {label: engine.step for label, engine in engines.items()}
    sizes = [weight.size for weight in task.weights]
    return check_and_time(name, sizes, steps, peers, moved_alike, options.iters)
