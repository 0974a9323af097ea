"""The method of `hvdbench train`, in any framework: check the engines' weights, then time their steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import hvdcpp._core as hvd
from hvdcpp._bench.together import take_turns

if TYPE_CHECKING:
    import torch

ALONE = "no communication"

# So many steps let both libraries fix their buckets, and are too few for rounding errors to grow.
_CHECKED_STEPS = 3
# On a GPU a turn has several steps, so that the host runs ahead of it, as it does in training.
STEPS_IN_A_TURN_ON_GPU = 5
# An engine's weights may differ from the peer's by this part of the distance that those have moved.
MOST_DEVIATION = 0.01


@dataclass(frozen=True)
class Row:
    model: str
    parameters: int
    tensors: int
    engine: str
    time_ms: float
    # The time of the peer's quickest form, as a multiple of this one.
    speedup: float
    # Whether the weights were the peer's on all ranks. None where they need not be.
    same_weights: bool | None


def check_and_time(
    model: str,
    sizes: Sequence[int],
    steps: Mapping[str, Callable[[], object]],
    peers: Sequence[str],
    moved_alike: Callable[[str], bool],
    rounds: int,
    device: torch.device | None = None,
) -> list[Row]:
    """`peers` are the peer's forms among `steps`. `moved_alike` compares an engine with the first of them."""
    take_turns(steps, device, max, warm_ups=0, calls=_CHECKED_STEPS, rounds=1)
    checked = [engine for engine in steps if engine not in (peers[0], ALONE)]
    same_weights = {engine: all(hvd.allgather_object(moved_alike(engine))) for engine in checked}
    calls = STEPS_IN_A_TURN_ON_GPU if device is not None and device.type == "cuda" else 1
    seconds = take_turns(steps, device, max, warm_ups=0, calls=calls, rounds=rounds)
    best = min(seconds[peer] for peer in peers)
    return [
        Row(model, sum(sizes), len(sizes), engine, 1e3 * time, best / time, same_weights.get(engine))
        for engine, time in seconds.items()
    ]
