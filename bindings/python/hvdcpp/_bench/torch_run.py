"""The sweeps and the training race on torch."""

from __future__ import annotations

import itertools
import os
from argparse import Namespace
from functools import partial
from typing import Any

import torch

import hvdcpp.torch as hvd
from hvdcpp._bench import files, report, sweep, tables, training
from hvdcpp._bench.libraries import OUR_BACKEND, Hvdcpp, Library, TorchDistributed
from hvdcpp._bench.peers import Peers, ranks_on_this_gpu
from hvdcpp._bench.together import OURS, RefusalError, agree, say


def _choose_device(wanted: str | None) -> torch.device:
    if wanted == "cuda":
        agree(None if torch.cuda.is_available() else "torch sees no GPU. Use --device cpu.")
    elif wanted == "cpu" or not all(hvd.allgather_object(torch.cuda.is_available())):
        return torch.device("cpu")
    device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _introduce(options: Namespace, device: torch.device, peers: Peers) -> dict[str, Any]:
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    version, threads = str(torch.__version__), torch.get_num_threads()
    context = report.introduce(options, "torch", version, threads, peers.versions, peers.missing, gpu)
    if gpu is not None:
        context["shared_gpus"] = any(hvd.allgather_object(len(ranks_on_this_gpu(device)) > 1))
        if context["shared_gpus"]:
            say("# Ranks share a GPU and take turns on it, so the times say little about a real job.")
    return context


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
    race = partial(training.race, options=options, device=device, group=group, our_group=our_group)
    report.train(options, context, training.DDP, race)


def run(options: Namespace) -> None:
    if not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & set(os.environ):
        # As hvdrun does. Under another launcher every rank would start a thread for each core.
        share = (os.cpu_count() or 1) // hvd.local_size()
        torch.set_num_threads(max(1, min(share, torch.get_num_threads())))
    device = _choose_device(options.device)
    with Peers(device) as peers:
        (_train if options.command == "train" else _sweep)(options, device, peers)
