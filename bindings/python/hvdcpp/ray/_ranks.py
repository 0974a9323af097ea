"""The driver's view of a set of actors: gives them their ranks, and finds out which of them failed first."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hvdcpp._elastic.failures import rank_behind
from hvdcpp._launcher.base.errors import LaunchError
from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.call.meeting import JOB_SECRET_VARIABLE, job_variables, rank_variables
from hvdcpp._launcher.supervision.spec import Slot, assign_slots
from hvdcpp._native import HorovodInternalError
from hvdcpp.ray._actor import Location, Worker
from hvdcpp.ray._settings import MiniSettings, Resources, Startup

# A rank may report that it has lost a peer before Ray reports what became of that peer.
_CAUSE_SECONDS = 10.0
_LEAVE_SECONDS = 10.0


class Coordinator:
    """Works out the local and cross ranks from the node of each rank."""

    def __init__(self, settings: MiniSettings | None = None) -> None:
        self.settings = settings
        self.hostnames: set[str] = set()
        self.node_id_by_rank: dict[str, list[int]] = {}  # The ranks of each node. The name is Horovod's.

    @property
    def world_size(self) -> int:
        """The number of ranks that have been registered."""
        return sum(map(len, self.node_id_by_rank.values()))

    @property
    def node_id_string(self) -> str:
        """The nodes and their numbers of ranks, in the form of `hvdrun -H`."""
        return ",".join(f"{name}:{slots}" for name, slots in self._hosts())

    def register(self, hostname: str, node_id: str, world_rank: int) -> None:
        """Note that the rank `world_rank` runs on this node."""
        self.hostnames.add(hostname)
        self.node_id_by_rank.setdefault(node_id, []).append(world_rank)

    def finalize_registration(self) -> dict[int, dict[str, int]]:
        """Horovod's variables for the local and the cross rank and size, by rank."""
        fields = ("cross_rank", "cross_size", "local_rank", "local_size")
        return {
            rank: {f"HOROVOD_{field.upper()}": getattr(slot, field) for field in fields}
            for rank, slot in self._slots().items()
        }

    def _hosts(self) -> list[Host]:
        return [Host(node, len(ranks)) for node, ranks in self.node_id_by_rank.items()]

    def _slots(self) -> dict[int, Slot]:
        """The slot of each registered number. The slots' own ranks run node by node."""
        numbers = [number for on_node in self.node_id_by_rank.values() for number in on_node]
        return dict(zip(numbers, assign_slots(self._hosts())))


class RankDiedError(RayActorError, RuntimeError):  # type: ignore[misc]
    """Ray's error for a dead actor, with the name of its rank."""

    def __init__(self, message: str) -> None:
        super().__init__()
        self.args = (message,)

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[type[RankDiedError], tuple[str]]:
        return RankDiedError, (str(self),)


class Failure(NamedTuple):
    rank: int
    name: str  # Of the rank, with its host.
    error: Exception  # From `ray.get`.

    def is_consequence(self) -> bool:
        """Whether another rank may be the cause."""
        cause = self.error.cause if isinstance(self.error, RayTaskError) else None
        return isinstance(cause, HorovodInternalError) or bool(cause and rank_behind(cause) is not None)

    def summary(self) -> str:
        if isinstance(self.error, RayTaskError):
            cause = self.error.cause
            return f"{self.name} raised {type(cause).__name__}: {cause}"
        if self._has_died():
            return f"{self.name} is gone: its actor was killed, or its node went down"
        return f"the result or the exception of {self.name} could not be fetched"

    def exception(self) -> Exception:
        """An error of a class that `ray.get` would have raised."""
        if self._has_died():
            return RankDiedError(f"{self.summary()}. Ray says: {self.error}")
        if add_note := getattr(self.error, "add_note", None):  # Since Python 3.11.
            add_note(f"This came from {self.name}.")
        return self.error

    def _has_died(self) -> bool:
        """An actor's function may have raised these errors too, about an actor of its own."""
        is_loss = isinstance(self.error, (RayActorError, OutOfMemoryError))
        return is_loss and not isinstance(self.error, RayTaskError)


def create_actor(resources: Resources, group: PlacementGroup, bundle: int = -1) -> Any:
    """By default the actor goes into any bundle of the group."""
    place = PlacementGroupSchedulingStrategy(group, bundle, placement_group_capture_child_tasks=False)
    options = {"num_cpus": resources.cpus, "num_gpus": resources.gpus, "scheduling_strategy": place}
    return ray.remote(Worker).options(max_restarts=0, **options).remote()


def kill(actors: Sequence[Any]) -> None:
    if ray.is_initialized():  # Otherwise they are gone, and Ray would start itself anew.
        for actor in actors:
            ray.kill(actor)


class Ranks:
    """Actors that Ray has placed. The ranks of a node are consecutive, and otherwise in the given order."""

    def __init__(self, actors: Sequence[Any], locations: Sequence[Location], startup: Startup) -> None:
        """Raises ValueError if rank 0's node lacks the interfaces that the user has named."""
        coordinator = Coordinator()
        for number, location in enumerate(locations):
            coordinator.register(location.hostname, location.node_id, number)
        slots = coordinator._slots()
        self.order = list(slots)  # The position in `actors` of each rank.
        self.actors = [actors[number] for number in slots]
        self.locations = [locations[number] for number in slots]
        self._places = rank_variables(list(slots.values()))
        self._startup = startup
        first, spans_hosts = self.locations[0], len({each.address for each in locations}) > 1
        try:
            self._meeting = job_variables(
                first.hostname, first.address, first.site, startup.interfaces, spans_hosts
            )
        except LaunchError as error:
            raise ValueError(str(error)) from None

    def prepare(self) -> Failure | None:
        """Give the actors the variables by which they meet in `init()`."""
        common = {**self._startup.variables, **self._meeting, JOB_SECRET_VARIABLE: os.urandom(32).hex()}
        # A rank sees the GPUs of all ranks on its node, so that it can pick one by its local rank.
        gpus: dict[str, dict[int | str, None]] = {}
        for location in self.locations:
            gpus.setdefault(location.node_id, {}).update(dict.fromkeys(location.gpu_ids))
        calls = []
        for actor, location, place in zip(self.actors, self.locations, self._places):
            visible = ",".join(map(str, gpus[location.node_id]))
            variables = common | place | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
            calls.append(actor.become_rank.remote(variables, self._startup.stands_in))
        return self.collect(calls)[1]

    def start_executables(self) -> Failure | None:
        return self.collect(
            [actor.start_executable.remote(*self._startup.executable) for actor in self.actors]
        )[1]

    def collect(self, calls: Sequence[Any]) -> tuple[list[Any], Failure | None]:
        """Wait for the results of a call on each of the first ranks, or for the failure that spoils them."""
        results: list[Any] = [None] * len(calls)
        pending = {call: rank for rank, call in enumerate(calls)}
        consequence, deadline = None, 0.0
        while pending:
            timeout = max(0, deadline - time.monotonic()) if consequence else None
            if not (done := ray.wait(list(pending), timeout=timeout)[0]):
                break
            rank = pending.pop(done[0])
            try:
                results[rank] = ray.get(done[0])
            except RayError as error:
                failure = Failure(rank, f"rank {rank} on {self.locations[rank].hostname}", error)
                if not failure.is_consequence():
                    return results, failure
                if consequence is None:
                    consequence, deadline = failure, time.monotonic() + _CAUSE_SECONDS
        return results, consequence

    def leave(self) -> None:
        """Have the ranks shut their runtimes down. It does not wait long for one that is busy."""
        if ray.is_initialized():
            calls = [actor.leave.remote() for actor in self.actors]
            ray.wait(calls, num_returns=len(calls), timeout=_LEAVE_SECONDS)
