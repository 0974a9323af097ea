"""Which hosts an elastic job may use. No I/O happens here, and the time is an argument."""

from __future__ import annotations

import collections
import math
import random
from collections.abc import Sequence
from typing import Callable

from hvdcpp._launcher.supervision.plan import Host

# A host that failed its check is not tried again sooner, even if the job needs it.
_RECHECK_SECONDS = 3


class HostPool:
    """The hosts on offer, oldest first, and the blacklist."""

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
        self._barred_until: dict[str, float] = {}  # In the order of their last failure.
        self._down_until: dict[str, float] = {}

    def offer(self, hosts: Sequence[Host]) -> None:
        """These are all the hosts now. Those already known keep their order, and so the lower ranks."""
        offered = dict(hosts)
        self._slots = {name: offered[name] for name in (*self._slots, *offered) if name in offered}

    def blacklist(self, name: str, now: float) -> float:
        """Returns for how many seconds, which may be infinite."""
        self._failures[name] += 1
        seconds = math.inf
        if self._cooldown_range:
            least, most = self._cooldown_range
            seconds = min(most, least * (2 ** min(self._failures[name], 32) + self._jitter()))
        self._barred_until.pop(name, None)
        self._barred_until[name] = now + seconds
        if name in self._slots:
            self._slots[name] = self._slots.pop(name)  # It comes back as the newest.
        return seconds

    def mark_down(self, name: str, now: float) -> None:
        """The host failed its check, so no rank can start there for now."""
        if not self.is_blacklisted(name, now):
            self.blacklist(name, now)
        self._down_until[name] = now + _RECHECK_SECONDS

    def is_blacklisted(self, name: str, now: float) -> bool:
        return now < self._barred_until.get(name, now)

    def choose(self, min_size: int, now: float) -> list[Host]:
        """The hosts to run on, with the slots to use. They have fewer than `min_size` if no more can be had.

        Blacklisted hosts are taken only to reach `min_size`: first those that answered their last check,
        and among them those that failed longest ago.
        """
        names = [name for name in self._slots if not self.is_blacklisted(name, now)]
        reserve = [name for name in self._barred_until if name in self._slots and name not in names]
        for name in sorted(reserve, key=lambda name: self._down_until.get(name, -math.inf)):
            if self._count(names) < min_size and now >= self._down_until.get(name, now):
                names.append(name)
        return self._filled(names)

    def pardon(self, hosts: Sequence[Host]) -> None:
        """Ranks run on these hosts now, so they are the oldest, and off the blacklist."""
        for name, _ in hosts:
            self._barred_until.pop(name, None)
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
