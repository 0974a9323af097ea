"""An elastic job. Each call gets new actors, and new ones again after a failure or a change of nodes."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.elastic.commit_store import CommitStore
from hvdcpp._launcher.elastic.restarter import Restarter, TooFewSlotsError
from hvdcpp._launcher.elastic.settings import Settings
from hvdcpp._launcher.supervision.verdict import Verdict
from hvdcpp.ray._actor import Location
from hvdcpp.ray._attempt import Attempt
from hvdcpp.ray._callbacks import Callback, beside_the_driver, is_client, logging_to, queue_for
from hvdcpp.ray._ranks import Ranks, create_actor
from hvdcpp.ray._settings import Resources, Startup
from hvdcpp.runner.elastic.discovery import HostDiscovery

_DISCOVERY_SECONDS = 1.0
# A job that lacks slots tries again after this long on a node that had no room.
_RETRY_SECONDS = 10


class ElasticJob:
    """`placement_seconds` is how long a slot may take to come free before its node counts as full."""

    def __init__(
        self, limits: Settings, resources: Resources, discovery: HostDiscovery, placement_seconds: float
    ) -> None:
        self.limits = limits
        self.resources = resources
        self.discovery = discovery
        self.placement_seconds = placement_seconds

    def start(self, startup: Startup) -> None:
        self.startup = startup
        try:
            _Restarter(self, None).await_slots()
        except TooFewSlotsError as error:
            raise TimeoutError(f"start: {error}") from None

    def execute(self, fn: Callable[[Any], Any], callbacks: Sequence[Callback] | None) -> list[Any]:
        with queue_for(callbacks) as queue:
            if not is_client():
                return _run(self, logging_to(queue, fn))
            # The ranks cannot reach a client, so a task in the cluster keeps their commits.
            call = (
                ray.remote(_run)
                .options(max_retries=0, **beside_the_driver())
                .remote(self, logging_to(queue, fn))
            )
            try:
                return list(ray.get(call))
            except KeyboardInterrupt:
                ray.cancel(call)
                raise

    def shutdown(self) -> None:
        """No actor outlives a call."""


def _run(job: ElasticJob, fn: Callable[[Any], Any]) -> list[Any]:
    try:
        return _Restarter(job, fn).run()
    except TooFewSlotsError as error:
        raise TimeoutError(f"run: {error}") from None


def _resource_of(host: str) -> str:
    """Ray gives each node a resource that is named for its address."""
    return f"node:{host}"


def _report(message: str) -> None:
    print(f"hvdcpp.ray: {message}", file=sys.stderr, flush=True)


class _Restarter(Restarter[Attempt]):
    def __init__(self, job: ElasticJob, fn: Callable[[Any], Any] | None) -> None:
        super().__init__(job.limits, _report)
        self._job = job
        self._fn = fn
        self._results: list[Any] = []
        self._discovered: dict[str, int] = {}
        self._discovered_at = -math.inf
        self._groups: list[Any] = []  # The placement group of each slot in use.
        self._room: dict[str, int] = {}  # How many actors fit on the hosts that other work has filled.
        self._measured_room_at = 0.0

    def await_slots(self) -> None:
        self._review_regularly()
        limit = self._time_for_slots()
        self._await_hosts(limit, time.monotonic() + limit.seconds)

    def run(self) -> list[Any]:
        try:
            verdict = self._run_attempts(CommitStore(None, _report))
        finally:
            self._release()
        if verdict.exit_code:
            details = b"\n".join(verdict.evidence).decode()
            cause = verdict.summary or "a change of hosts would exceed its reset_limit"
            raise RuntimeError(f"run: the elastic job has given up: {cause}\n{details}".rstrip())
        return self._results

    def _watch(self, attempt: Attempt) -> Verdict:
        verdict = attempt.watch()
        self._release()
        self._results = attempt.results
        return verdict

    def _review(self) -> None:
        is_short = self._attempt is None and self._available_slots() < self._needed_slots()
        if is_short and time.monotonic() > self._measured_room_at + _RETRY_SECONDS:
            self._room.clear()
        self._discover()
        super()._review()

    def _discover(self) -> None:
        if time.monotonic() >= self._discovered_at + _DISCOVERY_SECONDS:
            self._discovered_at = time.monotonic()
            try:
                self._discovered = self._find_hosts()
            except Exception as error:
                if not self._knows_hosts:
                    raise
                self._complain(f"host discovery raised {error!r}; the job keeps the hosts that it has")
            self._knows_hosts = True
        room = {name: min(slots, self._room.get(name, slots)) for name, slots in self._discovered.items()}
        self._pool.offer([Host(name, slots) for name, slots in room.items() if slots > 0])

    def _find_hosts(self) -> dict[str, int]:
        found = self._job.discovery.find_available_hosts_and_slots()
        resources = ray.cluster_resources()
        hosts = {}
        for name, slots in found.items():
            if _resource_of(name) in resources:
                hosts[name] = int(slots)
            else:
                self._complain(f"discovered host {name} is left out, since no living node has that address")
        return hosts

    def _create_attempt(
        self, hosts: Sequence[Host], variables: Mapping[str, str], store: CommitStore
    ) -> Attempt | None:
        assert self._fn
        job, names = self._job, [name for name, slots in hosts for _ in range(slots)]
        # A placement group for each slot shows which slots other work holds, however slowly actors start.
        for name in names:
            self._groups.append(
                ray.util.placement_group([{**job.resources.bundle(1), _resource_of(name): 0.001}])
            )
        if not self._await_each([group.ready() for group in self._groups], names, job.placement_seconds):
            self._release()
            return None
        actors = [create_actor(job.resources, group) for group in self._groups]
        if not (locations := self._locate(actors, names)):
            self._release()
            return None
        ranks = Ranks(
            actors, locations, job.startup._replace(variables={**job.startup.variables, **variables})
        )
        by_rank = [names[number] for number in ranks.order]
        return Attempt(ranks, by_rank, self._fn, self._loop, store, self._restarts.count)

    def _release(self) -> None:
        """Give the slots back, which also ends the actors in them."""
        while self._groups and ray.is_initialized():
            ray.util.remove_placement_group(self._groups.pop())

    def _locate(self, actors: Sequence[Any], names: Sequence[str]) -> list[Location]:
        """Empty if some actors have not started, in which case the pool no longer has their slots."""
        calls = [actor.locate.remote() for actor in actors]
        if not self._await_each(calls, names, self._settings.timeout_seconds):
            return []
        locations = []
        for name, call in zip(names, calls):
            try:
                locations.append(ray.get(call))
            except RayError as error:
                self._pool.mark_down(name, time.monotonic())
                if not self._hosts and self._available_slots() < self._needed_slots():
                    raise  # Workers have never started, so waiting is unlikely to mend it.
                self._complain(f"a worker did not start on host {name}: {error}")
                return []
        return locations

    def _await_each(self, calls: list[Any], names: Sequence[str], seconds: float) -> bool:
        """Wait for a call for each slot. False if a host has gone, or has too little room, meanwhile."""
        deadline = time.monotonic() + seconds
        while pending := ray.wait(calls, num_returns=len(calls), timeout=_DISCOVERY_SECONDS)[1]:
            self._discover()
            if not self._discovered.keys() >= set(names):
                return False
            if time.monotonic() > deadline:
                self._note_room(names, [name for name, call in zip(names, calls) if call in pending], seconds)
                return False
        return True

    def _note_room(self, names: Sequence[str], unplaced: Sequence[str], seconds: float) -> None:
        for name in dict.fromkeys(unplaced):
            self._room[name] = names.count(name) - unplaced.count(name)
            self._complain(
                f"only {self._room[name]} of {names.count(name)} workers got a place on host {name} within "
                f"{seconds:g} s; other work may hold its resources"
            )
        self._measured_room_at = time.monotonic()
        self._discover()
