"""The printed results. Every line that is not a row starts with #, as in nccl-tests."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hvdcpp._bench import race
from hvdcpp._bench.together import OURS

if TYPE_CHECKING:
    from hvdcpp._bench import sweep

_ABSENT = "N/A"
_SWEEP = "{:>12}  {:>12}  {:>8}  {:>6}  {:>6}" + "  {:>9}  {:>6}  {:>6}  {:>6}" * 2
_COMPARISON = "  {:>11}  {:>7}  {:>7}"
_OFFSET = "  {:>6}"
_TRAINING = "{:>13}  {:>10}  {:>7}  {:<16}  {:>9}  {:>7}  {:>7}"


def _comment(line: str) -> str:
    return f"#{line[1:]}".rstrip()


def _measurements(row: sweep.Row) -> list[sweep.Measurement]:
    return [measurement for measurement in (row.out_of_place, row.in_place) if measurement is not None]


def count_wrong(rows: Sequence[sweep.Row]) -> int:
    return sum(measurement.wrong or 0 for row in rows for measurement in _measurements(row))


def sweep_header(compare: bool, has_offsets: bool) -> list[str]:
    layout = _SWEEP + _COMPARISON * compare + _OFFSET * has_offsets
    names = ["size", "count", "type", "redop", "root", *["time", "algbw", "busbw", "#wrong"] * 2]
    units = ["(B)", "(elements)", "", "", "", *["(us)", "(GB/s)", "(GB/s)", ""] * 2]
    return [
        _comment(f"{'':54}{'out-of-place':^35}{'in-place':^35}{'time / hvdcpp' if compare else '':>28}"),
        _comment(layout.format(*names, *["library", "out", "in"] * compare, "offset")),
        _comment(layout.format(*units, *["", "", ""] * compare, "(B)")),
    ]


def sweep_line(row: sweep.Row, compare: bool) -> str:
    cells: list[object] = [row.size, row.count, row.type, row.redop or "none"]
    cells.append(-1 if row.root is None else row.root)
    ratios = []
    for each in (row.out_of_place, row.in_place):
        if each is None:
            cells += [_ABSENT] * 4
        else:
            cells += [f"{each.time_us:.2f}", f"{each.algbw:.2f}", f"{each.busbw:.2f}"]
            cells.append(_ABSENT if each.wrong is None else each.wrong)
        ratios.append(_ABSENT if each is None else f"{each.ratio:.2f}")
    line = (_SWEEP + _COMPARISON * compare).format(*cells, row.library, *ratios)
    return line if row.offset is None else line + _OFFSET.format(row.offset)


def sweep_footer(rows: Sequence[sweep.Row]) -> list[str]:
    wrong = count_wrong(rows)
    verdict = f"{wrong} {'FAILED' if wrong else 'OK'}"
    lines = [f"# Out of bounds values : {'not checked' if rows[0].out_of_place.wrong is None else verdict}"]
    for library in dict.fromkeys(row.library for row in rows):
        busbw = [each.busbw for row in rows if row.library == library for each in _measurements(row)]
        label = "Avg bus bandwidth" if library == OURS else f"The same for {library}"
        lines.append(f"# {label:<21}: {statistics.fmean(busbw):.5g}")
    return lines


def training_header(peer: str) -> list[str]:
    return [
        _comment(_TRAINING.format("model", "parameters", "tensors", "engine", "step", "speedup", "weights")),
        _comment(_TRAINING.format("", "", "", "", "(ms)", f"vs {peer}", "")),
    ]


def training_line(row: race.Row) -> str:
    weights = {None: _ABSENT, True: "OK", False: "WRONG"}[row.same_weights]
    timing = f"{row.time_ms:.2f}", f"{row.speedup:.2f}"
    return _TRAINING.format(row.model, row.parameters, row.tensors, row.engine, *timing, weights)
