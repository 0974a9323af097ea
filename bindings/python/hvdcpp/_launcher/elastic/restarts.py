"""When an elastic job stops trying. No I/O happens here."""

from __future__ import annotations

from typing import NamedTuple

from hvdcpp._launcher.supervision.verdict import Verdict

MOST_FRUITLESS_RESTARTS = 5


class Refusal(NamedTuple):
    reason: str
    verdict: Verdict


class Restarts:
    def __init__(self, limit: int | None) -> None:
        self.count = 0
        self._limit = limit
        self._failures: list[Verdict] = []  # Since the last commit.

    def first_failure(self) -> Verdict | None:
        """The first since the last commit. Those after it may only be its consequences."""
        return self._failures[0] if self._failures else None

    def request(self, failure: Verdict | None, has_committed: bool) -> Refusal | None:
        """Ask to start again after an attempt. `failure` is None if it ended for a change of hosts."""
        if has_committed or failure is None:
            self._failures.clear()
        if failure:
            self._failures.append(failure)
        if len(self._failures) > MOST_FRUITLESS_RESTARTS:
            times = len(self._failures)
            reason = f"the job failed {times} times in a row with no new commit; its first error follows"
            return Refusal(reason, self._failures[0])
        if self.count == self._limit:
            reason = f"the job would exceed its reset limit (--reset-limit {self._limit}), so it stops"
            return Refusal(reason, self.first_failure() or Verdict(1))
        self.count += 1
        return None
