"""What the ranks do together: print, refuse a run, and time the libraries in turns."""

from __future__ import annotations

import contextlib
import os
import socket
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import hvdcpp._core as hvd

if TYPE_CHECKING:
    import torch

OURS = "hvdcpp"

# Makes one time out of the ranks' times.
OverRanks = Callable[[Sequence[float]], float]

_MOST_ROUNDS = 9
_SECONDS_FOR_ROUNDS = 1.0


class RefusalError(Exception):
    """Raised on all ranks alike, so that one of them can report it."""


def say(line: str = "#") -> None:
    if hvd.rank() == 0:
        print(line, flush=True)


def host_name() -> str:
    return os.environ.get("HOROVOD_HOSTNAME") or socket.gethostname()


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def agree(problem: str | None) -> None:
    """Raises on all ranks if any has a problem."""
    problems = hvd.allgather_object(problem)
    for rank, found in enumerate(problems):
        if found is not None:
            raise RefusalError(found if problems.count(found) == len(problems) else f"rank {rank}: {found}")


@contextlib.contextmanager
def on_all_ranks(step: str, advice: str) -> Iterator[None]:
    problem = None
    try:
        yield
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        problem = f"{step} ({first_line(error)}). {advice}"
    agree(problem)


def _seconds_per_call(
    call: Callable[[], object], device: torch.device | None, warm_ups: int, calls: int
) -> float:
    def drain() -> None:
        if device is not None and device.type == "cuda":
            import torch

            torch.cuda.synchronize(device)

    for _ in range(warm_ups):
        call()
    drain()
    hvd.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    drain()
    return (time.perf_counter() - start) / calls


def take_turns(
    contestants: Mapping[str, Callable[[], object]],
    device: torch.device | None,
    over_ranks: OverRanks,
    *,
    warm_ups: int,
    calls: int,
    rounds: int | None,
) -> dict[str, float]:
    """Each contestant's seconds per call: the median of its turns. No `rounds` means as many as are quick.

    Turns alternate, so that a change in the machine's load hits all alike. Only torch has a `device`.
    """
    names = list(contestants)
    turns: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds or _MOST_ROUNDS):
        # The order alternates, so that no library always runs on the caches that the same one left.
        order = names[::-1] if number % 2 else names
        own = [_seconds_per_call(contestants[name], device, warm_ups, calls) for name in order]
        by_contestant = zip(*hvd.allgather_object(own))
        for name, by_rank in zip(order, by_contestant):
            turns[name].append(over_ranks(by_rank))
        if rounds is None and calls * sum(map(sum, turns.values())) > _SECONDS_FOR_ROUNDS:
            break
    return {name: statistics.median(seconds) for name, seconds in turns.items()}
