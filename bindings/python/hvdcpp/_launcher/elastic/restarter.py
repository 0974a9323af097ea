"""Starts the ranks again and again, as the `policy` says. A subclass knows how to start them."""

from __future__ import annotations

import abc
import math
import time
from collections.abc import Mapping, Sequence
from typing import Callable, Generic, NamedTuple, Protocol, TypeVar

from hvdcpp._launcher.base.errors import LaunchError
from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.base.loop import Loop
from hvdcpp._launcher.elastic.commit_store import CommitStore
from hvdcpp._launcher.elastic.policy import HostPool, Restarts
from hvdcpp._launcher.elastic.settings import Settings
from hvdcpp._launcher.supervision.verdict import Verdict

_REVIEW_SECONDS = 0.5
_REPEAT_SECONDS = 300


class Ended(Exception):
    """The job is over."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class TooFewSlotsError(LaunchError):
    """The time to wait for slots is up."""


class TimeLimit(NamedTuple):
    seconds: float
    name: str  # The flag or the argument that sets it.


class Ranks(Protocol):
    """One start of the ranks."""

    left_for_other_hosts: bool

    def watch(self) -> Verdict:
        """Run the ranks until they are gone, and their last commit is in the store."""

    def announce_hosts(self, have_changed: bool) -> None:
        """Tell rank 0 whether the ranks should leave at their next commit."""

    def host_to_blame(self) -> str | None:
        """After a failure, the host that caused it, if that is known."""


_Ranks = TypeVar("_Ranks", bound=Ranks)


class Restarter(abc.ABC, Generic[_Ranks]):
    """A subclass offers hosts to `_pool`, and sets `_knows_hosts` once it has looked for them.

    To end the job it sets `_ending`. All methods run on the thread that runs `_loop`.
    """

    def __init__(self, settings: Settings, report: Callable[[str], None]) -> None:
        self._settings = settings
        self._report = report
        self._loop = Loop()
        self._pool = HostPool(settings.max_size, settings.cooldown_range)
        self._pool.offer(settings.hosts)
        self._restarts = Restarts(settings.reset_limit, settings.max_restarts, self._spell("reset_limit"))
        self._attempt: _Ranks | None = None
        self._hosts: Sequence[Host] = ()  # Those of the last attempt.
        self._knows_hosts = bool(settings.hosts)
        self._complained_at: dict[str, float] = {}
        self._ending: Verdict | None = None

    @abc.abstractmethod
    def _create_attempt(
        self, hosts: Sequence[Host], variables: Mapping[str, str], store: CommitStore
    ) -> _Ranks | None:
        """Ranks for all slots of `hosts`. None if it has changed the pool, to have hosts chosen again."""

    def _spell(self, argument: str) -> str:
        """What the user calls a setting, for messages."""
        return argument

    def _time_for_slots(self) -> TimeLimit:
        return TimeLimit(self._settings.timeout_seconds, self._spell("elastic_timeout"))

    def _needed_slots(self) -> int:
        return self._settings.min_size if self._restarts.count else self._settings.start_size

    def _available_slots(self) -> int:
        return sum(host.slots for host in self._pool.choose(self._needed_slots(), time.monotonic()))

    def _watch(self, attempt: _Ranks) -> Verdict:
        return attempt.watch()

    def _may_restart(self, attempt: _Ranks) -> bool:
        return bool(self._settings.is_elastic or self._settings.max_restarts)

    def _run_attempts(self, store: CommitStore) -> Verdict:
        """Run the job to its end. Raises LaunchError."""
        self._review_regularly()
        try:
            while True:
                self._run_ranks(store)
        except Ended as end:
            return end.verdict

    def _run_ranks(self, store: CommitStore) -> None:
        store.begin_attempt()
        self._attempt = attempt = self._prepare_attempt(store)
        verdict = self._watch(attempt)
        self._attempt = None
        self._loop.run_pending()  # A signal may have come as the ranks ended.

        failure = None if attempt.left_for_other_hosts else verdict
        if failure and (failure.exit_code == 0 or not self._may_restart(attempt)):
            raise Ended(failure)
        if self._ending:
            raise Ended(self._ending)
        if refusal := self._restarts.request(failure, has_committed=store.has_progressed()):
            self._report(refusal.reason)
            raise Ended(refusal.verdict)
        self._report(failure.summary if failure else "the hosts have changed")
        if failure and self._settings.is_elastic and (host := attempt.host_to_blame()):
            self._blacklist(host)

    def _blacklist(self, host: str) -> None:
        now = time.monotonic()
        seconds = self._pool.blacklist(host, now)
        if host not in dict(self._pool.choose(self._settings.min_size, now)):
            duration = "" if seconds == math.inf else f" for {seconds:.0f} s"
            self._report(f"host {host} is blacklisted{duration}")

    def _prepare_attempt(self, store: CommitStore) -> _Ranks:
        restarts, limit = self._restarts.count, self._time_for_slots()
        deadline = time.monotonic() + limit.seconds
        is_elastic = self._settings.is_elastic
        variables = {"HOROVOD_ELASTIC": "1", "HVDCPP_RESTARTS": str(restarts)} if is_elastic else {}
        attempt = None
        while attempt is None:
            hosts = self._await_hosts(limit, deadline)
            attempt = self._create_attempt(hosts, variables, store)
        self._hosts = hosts
        self._pool.mark_in_use(hosts)
        if restarts:
            start = "the last commit" if store.commit else "the beginning"
            self._report(f"restart {restarts}: from {start}, on {', '.join(f'{n}:{s}' for n, s in hosts)}")
        return attempt

    def _await_hosts(self, limit: TimeLimit, deadline: float) -> list[Host]:
        needed, slots = self._needed_slots(), self._available_slots

        def wait_until(is_done: Callable[[], bool]) -> None:
            self._loop.run_until(lambda: is_done() or bool(self._ending) or time.monotonic() > deadline)

        self._loop.run_pending()
        wait_until(lambda: self._knows_hosts)
        if slots() < needed and not self._ending and self._knows_hosts:
            self._complain(f"waiting for {needed} slots, of which {slots()} are there; see {limit.name}")
        wait_until(lambda: slots() >= needed)
        if self._ending:
            raise Ended(self._ending)
        if slots() < needed:
            raise TooFewSlotsError(
                f"timed out after {limit.seconds:g} s of waiting for {needed} slots, of "
                f"which {slots()} are there; add hosts, ask for fewer ranks or raise {limit.name}"
            )
        return self._pool.choose(needed, time.monotonic())

    def _complain(self, message: str) -> None:
        """Report a problem, but not again for a while, since the same one tends to come up each second."""
        now = time.monotonic()
        self._complained_at = {
            said: at for said, at in self._complained_at.items() if now < at + _REPEAT_SECONDS
        }
        if message not in self._complained_at:
            self._complained_at[message] = now
            self._report(message)

    def _review_regularly(self) -> None:
        """Wakes the loop regularly, since no event marks the end of a cooldown or of a time limit."""
        self._review()
        self._loop.call_later(_REVIEW_SECONDS, self._review_regularly)

    def _review(self) -> None:
        """Tell the ranks whether the job should move to other hosts."""
        if self._attempt:
            wanted = self._pool.choose(self._settings.min_size, time.monotonic())
            self._attempt.announce_hosts(have_changed=dict(wanted) != dict(self._hosts))
