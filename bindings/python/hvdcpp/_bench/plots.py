"""Draws the results. Only this module needs matplotlib."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from hvdcpp._bench import race

if TYPE_CHECKING:
    from hvdcpp._bench import sweep


def can_write(path: Path) -> bool:
    return path.suffix[1:].lower() in FigureCanvasBase.get_supported_filetypes()


def _size_label(size: float, _position: object) -> str:
    power = max(0, min(3, (int(size).bit_length() - 1) // 10))
    return f"{size / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def label_sizes(axes: Axes) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(_size_label))
    axes.set_xlabel("size")
    axes.grid(alpha=0.3)


def draw_sweep(rows: Sequence[sweep.Row], title: str, path: Path) -> None:
    """Draws the in-place form where there is one."""
    varying = [
        key for key in ("type", "redop", "root", "offset") if len({getattr(row, key) for row in rows}) > 1
    ]
    curves: dict[str, dict[int, sweep.Measurement]] = defaultdict(dict)
    for row in rows:
        label = " ".join([row.library, *(str(getattr(row, key)) for key in varying)])
        curves[label][row.size] = row.in_place or row.out_of_place

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{title}, {'in place' if rows[0].in_place else 'out of place'}")
    time = figure.add_subplot(121, ylabel="time (\N{MICRO SIGN}s)", yscale="log")
    bandwidth = figure.add_subplot(122, ylabel="bus bandwidth (GB/s)")
    for label, points in curves.items():
        time.plot(list(points), [point.time_us for point in points.values()], ".-", label=label)
        bandwidth.plot(list(points), [point.busbw for point in points.values()], ".-")
    for axes in (time, bandwidth):
        label_sizes(axes)
    bandwidth.set_ylim(bottom=0)
    time.legend()
    figure.savefig(path)


def draw_training(rows: Sequence[race.Row], title: str, path: Path) -> None:
    models = list(dict.fromkeys(row.model for row in rows))
    figure = Figure(figsize=(2 + 3 * len(models), 3), layout="constrained")
    figure.suptitle(title)
    for column, model in enumerate(models):
        axes = figure.add_subplot(1, len(models), column + 1, title=model, xlabel="step (ms)")
        times = {row.engine: row.time_ms for row in rows if row.model == model}
        bars = axes.barh(list(times), list(times.values()), color=[f"C{n}" for n in range(len(times))])
        axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.margins(x=0.2)
        axes.invert_yaxis()
        axes.tick_params(labelleft=column == 0)
    figure.savefig(path)
