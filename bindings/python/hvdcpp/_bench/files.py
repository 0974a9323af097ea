"""The files that a run saves. Rank 0 writes them, at the end."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import hvdcpp._core as hvd
from hvdcpp._bench.together import agree, first_line

_JSON_VERSION = 1


def _obstacle_to_writing(flag: str, path: Path | None) -> str | None:
    if path is None:
        return None
    if os.path.isdir(path):
        return f"{flag} {path} is a folder. Name a file."
    if not os.path.isdir(path.parent):
        return f"{flag} {path}: there is no folder {path.parent}."
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        return f"{flag} {path} may not be written."
    return None


def _obstacle_to_drawing(options: Namespace) -> str | None:
    if options.plot is None:
        return None
    if options.json is not None and options.json.resolve() == options.plot.resolve():
        return "--json and --plot name the same file."
    try:
        from hvdcpp._bench import plots
    except ImportError as error:
        return f"--plot needs matplotlib ({first_line(error)}). Run: pip install matplotlib"
    if not plots.can_write(options.plot):
        return f"--plot {options.plot}: the name must end in a format such as .png, .svg or .pdf."
    return _obstacle_to_writing("--plot", options.plot)


def check(options: Namespace) -> None:
    """Refuses now what would fail after all the measuring."""
    writer = hvd.rank() == 0
    obstacle = writer and (_obstacle_to_writing("--json", options.json) or _obstacle_to_drawing(options))
    agree(hvd.broadcast_object(obstacle or None))


def _write(options: Namespace, context: Mapping[str, Any], rows: Sequence[Any]) -> None:
    if options.json is not None:
        settings = {key: value for key, value in vars(options).items() if key not in ("json", "plot")}
        document = {"version": _JSON_VERSION, **context, "flags": settings, "results": [*map(asdict, rows)]}
        options.json.write_text(json.dumps(document, indent=1) + "\n")
    if options.plot is not None:
        from hvdcpp._bench import plots

        draw = plots.draw_training if options.command == "train" else plots.draw_sweep
        draw(rows, f"{options.command} on {hvd.size()} ranks ({context['device']})", options.plot)


def save(options: Namespace, context: Mapping[str, Any], rows: Sequence[Any]) -> None:
    problem = None
    try:
        if hvd.rank() == 0:
            _write(options, context, rows)
    except OSError as error:
        problem = f"the results could not be saved: {error}"
    agree(problem)
