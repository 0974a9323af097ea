"""What a job of the stress test does. It follows from the seed alone, so every rank derives it itself."""

from __future__ import annotations

import random
from typing import NamedTuple

from support import faults

# In a shift, each member sends to the one that is a fixed number of places after it.
KINDS = (
    "allreduce", "allgather", "broadcast", "alltoall", "reducescatter", "reduce", "gather", "scatter",
    "shift", "shift", "barrier",
)  # fmt: skip
DTYPES = ("uint8", "int32", "int64", "float16", "float32", "float64")
# Longer than the runtime takes to call a deadlock.
LONG_PAUSE = 2.2


class Call(NamedTuple):
    # Chooses the data.
    number: int
    kind: str
    members: tuple[int, ...]
    # Empty if ranks match it by its order.
    name: str
    op: str
    root: int
    # The dtype, rows and columns of each tensor of the group.
    tensors: tuple[tuple[str, int, int], ...]
    in_place: bool
    # This member passes another shape, and all members must get an error.
    dissenter: int | None


class Phase(NamedTuple):
    """One of:

    lanes:     each list of `calls` is made in order and blocking, on a thread of its own or after the last
    burst:     each rank deals `calls[0]` to its threads in an order of its own, and only then waits
    join:      each rank makes only some of `calls[0]`, and then joins
    add, remove:  a process set of `ranks`
    pause:     `ranks` keep the others waiting for a long time
    restart:   all shut down and start again
    """

    kind: str
    calls: tuple[tuple[Call, ...], ...] = ()
    ranks: tuple[int, ...] = ()


class Fault(NamedTuple):
    # A key of `faults.ENDINGS`, or "deadlock".
    kind: str
    rank: int
    phase: int
    # Seconds into the phase, so that it can come in the middle of a transfer. None is before the phase.
    delay: float | None


class Scenario(NamedTuple):
    size: int
    # "shm", "openmpi", "mpich" or "hosts".
    place: str
    variables: dict[str, str]
    most_threads: int
    phases: list[Phase]
    fault: Fault | None


class _Author:
    def __init__(self, dice: random.Random, size: int, most_threads: int) -> None:
        self.dice = dice
        self.most_threads = most_threads
        self.everyone = tuple(range(size))
        self.sets = [self.everyone]
        self.calls_made = 0
        self.earlier: list[Call] = []

    def tensor(self) -> tuple[str, int, int]:
        dice = self.dice
        # Mostly small, and now and then several chunks of the staging memory.
        rows = dice.randrange(dice.choices([3, 40, 3_000, 40_000], weights=[6, 10, 3, 1])[0])
        return dice.choice(DTYPES), rows, dice.choice([1, 1, 3, 8])

    def call(self, name: str, kinds: tuple[str, ...], members: tuple[int, ...] | None = None) -> Call:
        dice = self.dice
        self.calls_made += 1
        kind = dice.choice(["allreduce", "allreduce", *kinds])
        members = members or dice.choice(self.sets)
        count = dice.choice([1, 1, 1, 2, 5]) if kind in ("allreduce", "allgather", "reducescatter") else 1
        tensors = tuple(self.tensor() for _ in range(count))
        ops = ["sum", "min", "max", *(["and", "or", "xor"] if all("int" in t[0] for t in tensors) else [])]
        may_disagree = kind not in ("barrier", "shift") and len(members) > 1 and len(kinds) > 1
        return Call(
            number=self.calls_made,
            kind=kind,
            members=members,
            name=name,
            op=dice.choice(ops) if kind in ("allreduce", "reduce") else "sum",
            root=dice.choice(members),
            tensors=tensors,
            in_place=dice.random() < 0.5,
            dissenter=dice.choice(members) if may_disagree and dice.random() < 0.03 else None,
        )

    def named_calls(self, count: int) -> list[Call]:
        """Some repeat an earlier request, and some only its name, so that the cache has work."""
        calls = []
        for number in self.dice.sample(range(2 * count + 8), count):
            call = self.call(f"tensor.{number}", KINDS[:-1])
            twins = [old for old in self.earlier if old.name == call.name and old.members in self.sets]
            if twins and self.dice.random() < 0.7:
                call = twins[-1]._replace(number=call.number)
            calls.append(call)
        self.earlier += calls
        return calls

    def phase(self) -> Phase:
        dice = self.dice
        weights = {"lanes": 30, "burst": 30, "join": 8, "add": 20, "remove": 6, "restart": 3, "pause": 0.3}
        (kind,) = dice.choices(list(weights), list(weights.values()))
        some = tuple(sorted(dice.sample(self.everyone, dice.randint(1, len(self.everyone)))))
        if kind == "add" and some not in self.sets:
            self.sets.append(some)
            return Phase(kind, ranks=some)
        if kind == "remove" and len(self.sets) > 1:
            return Phase(kind, ranks=self.sets.pop(dice.randrange(1, len(self.sets))))
        if kind == "restart":
            del self.sets[1:]
            return Phase(kind)
        if kind == "pause":
            return Phase(kind, ranks=some[:1])
        if kind == "join":
            calls = [self.call("", ("allreduce",), self.everyone) for _ in range(dice.randrange(6))]
            return Phase(kind, (tuple(calls),))
        if kind == "lanes":
            count = dice.randint(1, self.most_threads)
            named = self.named_calls(dice.randint(1, 4 * count))
            lanes = [named[start::count] for start in range(count)]
            for _ in range(dice.randrange(6)):
                lanes[0].insert(dice.randint(0, len(lanes[0])), self.call("", KINDS))
            return Phase(kind, tuple(map(tuple, lanes)))
        return Phase("burst", (tuple(self.named_calls(dice.randint(1, 24))),))


def _fault(dice: random.Random, size: int, phases: int, most_threads: int) -> Fault | None:
    if dice.random() < 0.55:
        return None
    # A deadlock is found at once only where each rank submits from one thread.
    kind = dice.choice([*faults.ENDINGS, "killed", "killed", *["deadlock"] * (most_threads == 1)])
    rank = 0 if kind in faults.TO_THE_LAUNCHER else dice.randrange(size)
    at_any_time = kind in ("killed", "crashes", *faults.TO_THE_LAUNCHER)
    return Fault(kind, rank, dice.randrange(phases), dice.expovariate(300) if at_any_time else None)


def scenario_for(seed: int) -> Scenario:
    dice = random.Random(seed)
    size = dice.choices(range(2, 9), weights=[5, 5, 4, 2, 1, 1, 2])[0]
    if seed % 16 == 15:
        size += 7  # Enough for the trees of one host.
    (place,) = dice.choices(["shm", "openmpi", "mpich", "hosts"], weights=[82, 7, 7, 4])
    choices = {"HOROVOD_FUSION_THRESHOLD": [0, 200, 100_000], "HOROVOD_CACHE_CAPACITY": [0, 1, 5]}
    variables = {name: str(dice.choice(values)) for name, values in choices.items() if dice.random() < 0.4}
    most_threads = dice.choice([1, 1, 2, 4])
    author = _Author(dice, size, most_threads)
    phases = [author.phase() for _ in range(dice.randint(3, 14))]
    return Scenario(
        size, place, variables, most_threads, phases, _fault(dice, size, len(phases), most_threads)
    )
