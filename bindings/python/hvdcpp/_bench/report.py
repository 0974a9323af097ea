"""What a run prints and saves around its measurements, in any framework."""

from __future__ import annotations

import contextlib
import itertools
import platform
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import hvdcpp._core as hvd
from hvdcpp import __version__
from hvdcpp._bench import files, tables
from hvdcpp._bench.race import STEPS_IN_A_TURN_ON_GPU, Row
from hvdcpp._bench.together import OURS, RefusalError, host_name, say


def _processor() -> str:
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.machine()


def introduce(
    options: Namespace,
    framework: str,
    version: str,
    threads: int,
    peer_versions: Mapping[str, str],
    missing_peers: Mapping[str, str],
    gpu: str | None = None,
) -> dict[str, Any]:
    """Prints what runs where, and returns it for the JSON file."""
    device = "cpu" if gpu is None else "cuda"
    ranks = hvd.allgather_object({"host": host_name(), "hardware": gpu or _processor(), "threads": threads})
    say(f"# hvdbench {options.command}: hvdcpp {__version__}, {framework} {version}, on {device}")
    for place, alike in itertools.groupby(range(len(ranks)), ranks.__getitem__):
        first, *others = alike
        numbers = f"Ranks {first}-{others[-1]}" if others else f"Rank {first}"
        say(f"# {numbers} on {place['host']}: {place['hardware']}, {framework} threads {place['threads']}")
    for name, peer_version in peer_versions.items():
        say(f"# Peer: {name} {peer_version}")
    for name, reason in missing_peers.items():
        say(f"# No {name}: {reason}")
    return {
        "versions": {OURS: __version__, framework: version, **peer_versions},
        "device": device,
        "ranks": ranks,
        "missing": missing_peers,
    }


def train(
    options: Namespace, context: Mapping[str, Any], peer: str, race: Callable[[str], list[Row]]
) -> None:
    """Races each model, prints and saves the rows, and fails if an engine's weights were wrong."""
    turns = (
        f"turns of {STEPS_IN_A_TURN_ON_GPU} steps" if context["device"] == "cuda" else "steps taken in turns"
    )
    say(f"# A time is the slowest rank's, and the median of {options.iters} {turns}.")
    if options.compile:
        say(f"# The models are compiled, with the backend {options.compile_backend}.")
    say()
    for line in tables.training_header(peer):
        say(line)
    rows = []
    for row in itertools.chain.from_iterable(map(race, options.models)):
        rows.append(row)
        say(tables.training_line(row))
    files.save(options, context, rows)
    if culprits := sorted({row.engine for row in rows if row.same_weights is False}):
        raise RefusalError(f"{', '.join(culprits)} trained other weights than {peer} did.")
