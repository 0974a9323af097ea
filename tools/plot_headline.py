"""Draws the README's plot from hvdbench's JSON files. docs/performance.md has the commands that make them."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hvdcpp._bench.plots import label_sizes

RACES = {
    "torch": "PyTorch, against DDP on Gloo",
    "tensorflow": "TensorFlow, against\nMultiWorkerMirroredStrategy",
    "jax": "JAX, against JAX on Gloo",
}
PEER_COLORS = {"MPI": "#d9822b", "Gloo": "#777777"}
MODEL_COLORS = {"wide": "#14507a", "deep": "#3b8cc4", "transformer": "#9cc9e8"}


def draw_training(axes: Axes, races: Sequence[dict[str, Any]]) -> None:
    for position, (model, color) in enumerate(MODEL_COLORS.items(), -1):
        rows = (row for race in races for row in race["results"])
        speedups = [row["speedup"] for row in rows if (row["model"], row["engine"]) == (model, "hvdcpp")]
        places = [index + 0.27 * position for index in range(len(races))]
        axes.bar_label(axes.barh(places, speedups, 0.25, color=color, label=model), fmt="%.2f", padding=3)
    axes.set_yticks(range(len(races)), [RACES[race["flags"]["framework"]] for race in races])
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.set(title="A training step (longer is better)", xlabel="hvdcpp's speedup")
    axes.legend(title="model", loc="upper right", frameon=False)


def draw_allreduce(axes: Axes, sweep: dict[str, Any]) -> None:
    for library, color in {"hvdcpp": MODEL_COLORS["wide"], **PEER_COLORS}.items():
        times = {
            row["size"]: row["in_place"]["time_us"] for row in sweep["results"] if row["library"] == library
        }
        axes.plot(list(times), list(times.values()), ".-", color=color, label=library)
    label_sizes(axes)
    axes.set_xticks(list(times)[::3])
    axes.set(title="An all-reduce (lower is better)", ylabel="time (\N{MICRO SIGN}s)", yscale="log")
    axes.legend(frameon=False)


def read(path: str) -> Any:
    return json.loads(Path(path).read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("sweep", type=read, help="from `hvdbench allreduce --compare`")
    parser.add_argument("races", type=read, nargs="+", help="from `hvdbench train`, one for each framework")
    options = parser.parse_args()

    figure = Figure(figsize=(11, 4), layout="constrained")
    draw_training(figure.add_subplot(121), options.races)
    draw_allreduce(figure.add_subplot(122), options.sweep)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.picture)


if __name__ == "__main__":
    main()
