"""Turns the flags of torchrun into those of hvdrun. `flags` lists them."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hvdcpp._launcher.base.errors import LaunchError, UsageError
from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.command_line.flags import FLAGS_BY_GROUP, ONE_HVDRUN, TORCHRUN_ADVICE, FlagValue
from hvdcpp._machine import usable_cores

if TYPE_CHECKING:
    from hvdcpp._launcher.command_line.options import Options


def refuse_torchrun_flags(given: Sequence[FlagValue]) -> None:
    """For a job without --as-torchrun, whose ranks would lack the variables that such a flag promises."""
    for flag, _, spelling in given:
        if flag.field == "real_gloo":
            raise UsageError(f"{spelling} needs --as-torchrun")
        if flag in FLAGS_BY_GROUP["torchrun"]:
            instead = TORCHRUN_ADVICE.get(flag.names[0], "leave it out")
            raise UsageError(
                f"{spelling} is a flag of torchrun; {instead}. "
                "For a script that uses torch.distributed, add --as-torchrun"
            )


def translate(options: Options, given: Sequence[FlagValue]) -> Options:
    """Fill in the hosts, the size and the command of a job with --as-torchrun. Raises UsageError."""
    torchrun = options.torchrun
    if torchrun.get("node_rank"):
        raise UsageError(f"--node-rank {torchrun['node_rank']}: {ONE_HVDRUN}")
    if torchrun.get("no_python") and options.module:
        raise UsageError("give either --no-python or -m, not both")
    if "max_restarts" in torchrun and "reset_limit" in options.elastic:
        raise UsageError("give either --max-restarts or --reset-limit, not both")
    if unused := [spelling for flag, _, spelling in given if flag.field == "torchrun.unused"]:
        notice = f"these flags of torchrun have no effect, since hvdrun needs none: {', '.join(unused)}"
        options = options._replace(notices=[*options.notices, notice])
    if options.command and not torchrun.get("no_python") and _is_plain_file(options.command[0]):
        options = options._replace(command=[sys.executable, *options.command])
    return _place_ranks(options)


def _is_plain_file(path: str) -> bool:
    """torchrun takes a script for Python whatever its name is."""
    return os.path.isfile(path) and not os.access(path, os.X_OK) and not path.endswith(".sh")


def _place_ranks(options: Options) -> Options:
    host_count, per_host = options.torchrun.get("nnodes"), options.torchrun.get("nproc_per_node")
    if isinstance(per_host, str):
        per_host = _count_devices(per_host)
    if "discovery_script" in options.elastic:
        if host_count:
            raise UsageError("--nnodes: with a discovery script, count ranks with --min-np and --max-np")
        slots = {"slots_per_host": per_host} if per_host else {}
        return options._replace(elastic={**options.elastic, **slots})

    hosts = options.hosts or options.hostfile_hosts
    if (host_count or 1) > max(1, len(hosts)):
        listed = f"but the list of hosts has only {len(hosts)}" if hosts else "but no hosts are listed"
        raise UsageError(f"--nnodes is {host_count}, {listed}; {ONE_HVDRUN}")
    hosts = hosts[:host_count]
    if not per_host:
        is_sized = options.size or hosts or "min_size" in options.elastic
        return _with_hosts(options, hosts, options.size if is_sized else 1)

    # A bare name counts as one slot, and says nothing about the host.
    if small := next((host for host in hosts if 1 < host.slots < per_host), None):
        raise UsageError(f"--nproc-per-node is {per_host}, but {small.name} has only {small.slots} slots")
    size = per_host * max(1, len(hosts))
    if options.size not in (None, size):
        raise UsageError(f"-np is {options.size}, but --nproc-per-node makes {size} ranks; give one of them")
    return _with_hosts(options, [Host(host.name, per_host) for host in hosts], size)


def _with_hosts(options: Options, hosts: Sequence[Host], size: int | None) -> Options:
    if options.hosts:
        return options._replace(hosts=hosts, size=size)
    return options._replace(hostfile_hosts=hosts, size=size)


def _count_devices(kind: str) -> int:
    """What "cpu", "gpu" or "auto" stands for on this host."""
    if kind == "cpu":
        return usable_cores()
    program = "import torch; print(torch.cuda.device_count())"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if done.returncode != 0:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise LaunchError(f"--nproc-per-node {kind}: torch cannot count the GPUs ({reason}); give a number")
    gpus = int(done.stdout.split()[-1])
    if kind == "gpu" and not gpus:
        raise UsageError("--nproc-per-node gpu: torch sees no GPU; give a number, or cpu")
    return gpus or usable_cores()
