"""One run of hvdbench, from `init()` to the exit code."""

from __future__ import annotations

import contextlib
import itertools
import os
import platform
import re
import socket
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

import hvdcpp.torch as hvd
from hvdcpp import __version__
from hvdcpp._bench import files, sweep, tables, training
from hvdcpp._bench.libraries import OUR_BACKEND, OURS, Hvdcpp, Library, TorchDistributed
from hvdcpp._bench.peers import Peers
from hvdcpp._bench.together import RefusalError, agree, say


def _choose_device(wanted: str | None) -> torch.device:
    if wanted == "cuda":
        agree(None if torch.cuda.is_available() else "torch sees no GPU. Use --device cpu.")
    elif wanted == "cpu" or not all(hvd.allgather_object(torch.cuda.is_available())):
        return torch.device("cpu")
    device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.machine()


def _introduce(options: Namespace, device: torch.device, peers: Peers) -> dict[str, Any]:
    """Prints what runs where, and returns it for the JSON file."""
    own = {
        "host": os.environ.get("HOROVOD_HOSTNAME") or socket.gethostname(),
        "hardware": _hardware(device),
        "threads": torch.get_num_threads(),
    }
    ranks = hvd.allgather_object(own)
    say(f"# hvdbench {options.command}: hvdcpp {__version__}, torch {torch.__version__}, on {device.type}")
    for place, alike in itertools.groupby(range(len(ranks)), ranks.__getitem__):
        first, *others = alike
        numbers = f"Ranks {first}-{others[-1]}" if others else f"Rank {first}"
        say(f"# {numbers} on {place['host']}: {place['hardware']}, torch threads {place['threads']}")
    for name, version in peers.versions.items():
        say(f"# Peer: {name} {version}")
    for name, reason in peers.missing.items():
        say(f"# No {name}: {reason}")
    return {
        "versions": {OURS: __version__, "torch": str(torch.__version__), **peers.versions},
        "device": device.type,
        "ranks": ranks,
        "missing": peers.missing,
    }


def _sweep(options: Namespace, device: torch.device, peers: Peers) -> None:
    cases = sweep.plan(options)
    libraries: dict[str, Library] = {OURS: Hvdcpp()}
    if options.torch_distributed:
        libraries[OUR_BACKEND] = TorchDistributed(peers.our_group())
    if options.compare:
        libraries |= peers.start_all()
    compares = options.compare or options.torch_distributed
    sweep.check_memory(options, device, len(libraries))
    context = _introduce(options, device, peers)
    say(f"# A turn is {options.warmup_iters} warm-up and {options.iters} timed calls.")
    say(f"# A time is {sweep.OVER_RANKS[options.average][0]}, and the median of the turns.")
    say()
    for line in tables.sweep_header(compares, has_offsets=bool(options.offset)):
        say(line)

    gaps: list[str] = []

    def note_gap(name: str, reason: str) -> None:
        gap = f"{name} leaves out rows: {reason}"
        if gap not in gaps:
            gaps.append(gap)
            say(f"# {gap}")

    runner = sweep.Sweep(libraries, options, device, note_gap)
    rows = []
    for row in itertools.chain.from_iterable(map(runner.run, cases)):
        rows.append(row)
        say(tables.sweep_line(row, compares))
    for line in tables.sweep_footer(rows):
        say(line)
    files.save(options, {**context, "gaps": gaps}, rows)
    if culprits := sorted({row.library for row in rows if tables.count_wrong([row])}):
        raise RefusalError(f"wrong results from {', '.join(culprits)}; see the #wrong columns.")


def _train(options: Namespace, device: torch.device, peers: Peers) -> None:
    training.check(options, device)
    backend = "NCCL" if device.type == "cuda" else "Gloo"
    our_group = peers.our_group() if options.torch_distributed else None
    try:
        group = peers.group(backend)
    except RefusalError as refusal:
        raise RefusalError(f"DDP needs {backend}, but {refusal}") from None
    context = _introduce(options, device, peers)
    say(f"# A time is the slowest rank's, and the median of {options.iters} steps taken in turns.")
    if options.compile:
        say(f"# The models are compiled, with the backend {options.compile_backend}.")
    say()
    for line in tables.training_header():
        say(line)
    rows = []
    for model in options.models:
        for row in training.race(model, options, device, group, our_group):
            rows.append(row)
            say(tables.training_line(row))
    files.save(options, context, rows)
    if culprits := sorted({row.engine for row in rows if row.same_weights is False}):
        raise RefusalError(f"{', '.join(culprits)} trained other weights than DDP did.")


def run(options: Namespace) -> int:
    hvd.init()
    if not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & set(os.environ):
        # As hvdrun does. Under another launcher every rank would start a thread for each core.
        share = (os.cpu_count() or 1) // hvd.local_size()
        torch.set_num_threads(max(1, min(share, torch.get_num_threads())))
    try:
        files.check(options)
        device = _choose_device(options.device)
        with Peers(device) as peers:
            (_train if options.command == "train" else _sweep)(options, device, peers)
    except RefusalError as refusal:
        # One rank fails for all, so that the launcher shows the message once.
        if hvd.rank() == 0:
            print(f"hvdbench: {refusal}", file=sys.stderr)
            return 1
    return 0
