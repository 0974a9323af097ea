"""The table that `--report` prints. No I/O happens here."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

_MOST_ROWS = 16
_NANOSECONDS = 1e9


@dataclass
class _Usage:
    elapsed: int = 0
    blocked: int = 0
    in_transfer: int = 0
    size: int = 0
    awaited: Counter[int] = field(default_factory=Counter)

    def share_blocked(self) -> float:
        return self.blocked / max(self.elapsed, 1)


def _amount(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def _seconds(nanoseconds: float) -> str:
    return f"{nanoseconds / _NANOSECONDS:.2f} s"


class TimeReport:
    """Adds up the figures that the ranks report at each `shutdown()`."""

    def __init__(self) -> None:
        self._ranks: defaultdict[int, _Usage] = defaultdict(_Usage)

    def add(self, rank: int, numbers: Sequence[int]) -> None:
        """`numbers` are as in core/monitor/usage.h."""
        if len(numbers) < 4:
            return
        usage = self._ranks[rank]
        usage.elapsed += numbers[0]
        usage.blocked += numbers[1]
        usage.in_transfer += numbers[2]
        usage.size += numbers[3]
        for peer, nanoseconds in zip(numbers[4::2], numbers[5::2]):
            if peer != rank:
                usage.awaited[peer] += nanoseconds

    def render(self) -> str:
        if not self._ranks:
            return "hvdrun: nothing to report: no rank got through init() and shutdown()\n"
        # In a large job, the ranks that were blocked least and most are the ones to look at.
        ranks = sorted(self._ranks, key=lambda rank: self._ranks[rank].share_blocked())
        del ranks[_MOST_ROWS // 2 : -_MOST_ROWS // 2]
        rows = [("rank", "run time", "communication not hidden", "bytes", "bandwidth", "waited most for")]
        rows += [self._row(rank) for rank in sorted(ranks)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        if len(ranks) < len(self._ranks):
            lines.append(f"({len(self._ranks) - len(ranks)} more ranks lie in between)")
        return "\n".join(["hvdrun: report", *lines, self._straggler()]) + "\n"

    def _row(self, rank: int) -> tuple[str, str, str, str, str, str]:
        usage = self._ranks[rank]
        awaited = [f"rank {peer} ({_seconds(time)})" for peer, time in usage.awaited.most_common(1)]
        return (
            str(rank),
            _seconds(usage.elapsed),
            f"{_seconds(usage.blocked)} ({usage.share_blocked():.0%})",
            _amount(usage.size),
            f"{_amount(usage.size * _NANOSECONDS / usage.in_transfer)}/s" if usage.in_transfer else "-",
            awaited[0] if awaited else "-",
        )

    def _straggler(self) -> str:
        awaited: Counter[int] = sum((usage.awaited for usage in self._ranks.values()), Counter())
        if not awaited:
            return "No rank waited for another."
        [(rank, time)] = awaited.most_common(1)
        others = max(len(self._ranks) - 1, 1)
        return f"The others waited longest for rank {rank}: {_seconds(time / others)} each."
