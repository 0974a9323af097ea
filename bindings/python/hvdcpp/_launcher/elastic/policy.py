"""Which hosts an elastic job may use, and when it stops restarting.

No I/O happens here, and the time is an argument.
"""

from __future__ import annotations

import collections
import math
import random
from collections.abc import Sequence
from typing import Callable, NamedTuple

from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.supervision.verdict import Verdict

# A host that failed its check is not tried again sooner, even if the job needs it.
_RECHECK_SECONDS = 3
_MOST_RESTARTS_WITHOUT_PROGRESS = 5


class HostPool:
    """The available hosts, oldest first, and the blacklist."""

    def __init__(
        self,
        max_size: int | None,
        cooldown_range: tuple[float, float] | None,
        jitter: Callable[[], float] = random.random,
    ) -> None:
        self._max_size = max_size
        self._cooldown_range = cooldown_range
        self._jitter = jitter
        self._slots: dict[str, int] = {}
        self._failures: collections.Counter[str] = collections.Counter()
        self._blacklisted_until: dict[str, float] = {}  # In the order of their last failure.
        self._down_until: dict[str, float] = {}

    def offer(self, hosts: Sequence[Host]) -> None:
        """Replace the available hosts. Those already known keep their order, and so the lower ranks."""
        offered = dict(hosts)
        self._slots = {name: offered[name] for name in (*self._slots, *offered) if name in offered}

    def blacklist(self, name: str, now: float) -> float:
        """Returns how many seconds the host stays on the blacklist, which may be infinite."""
        self._failures[name] += 1
        seconds = math.inf
        if self._cooldown_range:
            least, most = self._cooldown_range
            seconds = min(most, least * (2 ** min(self._failures[name], 32) + self._jitter()))
        self._blacklisted_until.pop(name, None)
        self._blacklisted_until[name] = now + seconds
        if name in self._slots:
            self._slots[name] = self._slots.pop(name)  # It comes back as the newest.
        return seconds

    def mark_down(self, name: str, now: float) -> None:
        """The host failed its check, so no rank can start there for now."""
        if not self.is_blacklisted(name, now):
            self.blacklist(name, now)
        self._down_until[name] = now + _RECHECK_SECONDS

    def is_blacklisted(self, name: str, now: float) -> bool:
        return now < self._blacklisted_until.get(name, now)

    def choose(self, min_size: int, now: float) -> list[Host]:
        """The hosts to run on, with the slots to use. They have fewer than `min_size` if no more can be had.

        Blacklisted hosts are taken only to reach `min_size`: first those that answered their last check,
        and among them those that failed longest ago.
        """
        names = [name for name in self._slots if not self.is_blacklisted(name, now)]
        reserve = [name for name in self._blacklisted_until if name in self._slots and name not in names]
        for name in sorted(reserve, key=lambda name: self._down_until.get(name, -math.inf)):
            if self._count(names) < min_size and now >= self._down_until.get(name, now):
                names.append(name)
        return self._filled(names)

    def mark_in_use(self, hosts: Sequence[Host]) -> None:
        """Ranks run on these hosts now, so they are the oldest, and off the blacklist."""
        for name, _ in hosts:
            self._blacklisted_until.pop(name, None)
            self._down_until.pop(name, None)
        self._slots = {**{name: 0 for name, _ in hosts if name in self._slots}, **self._slots}

    def _count(self, names: Sequence[str]) -> int:
        return sum(self._slots[name] for name in names)

    def _filled(self, names: Sequence[str]) -> list[Host]:
        remaining = self._max_size or self._count(names)
        hosts = []
        for name in names:
            if slots := min(self._slots[name], remaining):
                hosts.append(Host(name, slots))
                remaining -= slots
        return hosts


class Refusal(NamedTuple):
    """Why the job is not started again, and how it ends."""

    reason: str
    verdict: Verdict


class Restarts:
    """Counts a job's restarts, and enforces the limits on them."""

    def __init__(
        self, limit: int | None, max_restarts: int | None = None, limit_name: str = "--reset-limit"
    ) -> None:
        """`max_restarts` replaces all other limits, since a script for torchrun makes no commits."""
        self.count = 0
        self._limit = limit
        self._limit_name = limit_name
        self._max_restarts = max_restarts
        self._failures: list[Verdict] = []  # Since the last commit.

    def first_failure(self) -> Verdict | None:
        """The first failure since the last commit. The later ones may be only its consequences."""
        return self._failures[0] if self._failures else None

    def request(self, failure: Verdict | None, has_committed: bool) -> Refusal | None:
        """Ask to start again after an attempt. `failure` is None if it ended for a change of hosts."""
        if has_committed or failure is None:
            self._failures.clear()
        if failure:
            self._failures.append(failure)
        if self.count == self._max_restarts:
            reason = f"the job has used up its restarts (--max-restarts {self._max_restarts}), so it stops"
            return Refusal(reason, failure or Verdict(1))
        if self._max_restarts is None and len(self._failures) > _MOST_RESTARTS_WITHOUT_PROGRESS:
            times = len(self._failures)
            reason = f"the job failed {times} times in a row with no new commit; its first error follows"
            return Refusal(reason, self._failures[0])
        if self.count == self._limit:
            reason = f"the job would exceed its reset limit ({self._limit_name} {self._limit}), so it stops"
            return Refusal(reason, self.first_failure() or Verdict(1))
        self.count += 1
        return None
