"""What the races on TensorFlow and on JAX share: threads, addresses, and the comparison of weights."""

from __future__ import annotations

import contextlib
import math
import os
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import hvdcpp._core as hvd
from hvdcpp._bench.graphs.models import Task, make_task
from hvdcpp._bench.race import ALONE, MOST_DEVIATION, Row, check_and_time
from hvdcpp._bench.together import OURS, host_name, on_all_ranks
from hvdcpp._machine import (
    LOOPBACK,
    THREAD_COUNT_VARIABLES,
    reserve_port,
    thread_count,
    usable_cores,
)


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


@contextlib.contextmanager
def starting(peer: str) -> Iterator[list[str]]:
    """Yields a `host:port` for each rank, which is kept free until the peer listens there."""
    host = LOOPBACK if hvd.local_size() == hvd.size() else host_name()
    with reserve_port(0) as reservation:
        addresses = hvd.allgather_object(f"{host}:{reservation.getsockname()[1]}")
        with on_all_ranks(f"{peer} did not start", "Check that the hosts' names resolve."):
            yield addresses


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
