"""Horovod's `*_built` and `*_enabled` queries. One build serves all, so "built" means "loads here"."""

from __future__ import annotations

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from hvdcpp import _native
from hvdcpp._core.process_sets import global_process_set
from hvdcpp._helpers import helper_command


@functools.cache
def _findings() -> dict[str, str]:
    """What was found of each library that loads.

    A child process does the looking. In this process, loading MPI would fix the choice of library, and
    counting GPUs would start CUDA before the script has set CUDA_VISIBLE_DEVICES or forked.
    """
    environment = dict(os.environ)
    mapped_nccl = re.search(rb"/.*/libnccl\.so[.0-9]*$", Path("/proc/self/maps").read_bytes(), re.MULTILINE)
    if mapped_nccl and not environment.get("HVDCPP_NCCL_LIBRARY"):
        environment["HVDCPP_NCCL_LIBRARY"] = os.fsdecode(mapped_nccl[0])
    answer = subprocess.run(
        helper_command("check_build"),
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        check=True,
    )
    return {name: detail for name, loads, detail in json.loads(answer.stdout.splitlines()[-1]) if loads}


def mpi_built() -> bool:
    """Whether an MPI library can be loaded on this host."""
    return "MPI" in _findings()


def mpi_enabled() -> bool:
    """Whether the job uses MPI: an MPI launcher started it, or it has several hosts or asks for MPI."""
    return global_process_set.mpi_comm is not None or _native.is_mpi_job()


def mpi_threads_supported() -> bool:
    """Whether your own code may call MPI too, because MPI runs, or will run, with `MPI_THREAD_MULTIPLE`.

    It raises `ValueError` unless `mpi_enabled()`.
    """
    if not mpi_enabled():
        raise ValueError("MPI is not enabled in this job. Start it with `hvdrun --mpi`, or with mpirun.")
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        return bool(mpi.Query_thread() == mpi.THREAD_MULTIPLE)
    return _native.mpi_threads_supported()


def nccl_built() -> int:
    """The version code of the NCCL that would be loaded, such as 22703 for 2.27.3; 0 if there is none."""
    version = re.search(r"(\d+)\.(\d+)\.(\d+)", _findings().get("NCCL", ""))
    return int(version[1]) * 10000 + int(version[2]) * 100 + int(version[3]) if version else 0


def cuda_built() -> bool:
    """Whether this host has a CUDA driver that the runtime can use."""
    return "CUDA" in _findings()


def gloo_built() -> bool:
    """Always False. Shared memory and MPI do the work that Gloo does in Horovod."""
    return False


def gloo_enabled() -> bool:
    """Always False. Shared memory and MPI do the work that Gloo does in Horovod."""
    return False


def ddl_built() -> bool:
    """False: IBM's DDL is not supported."""
    return False


def ccl_built() -> bool:
    """Whether oneCCL can be loaded on this host. See docs/oneccl.md."""
    return "oneCCL" in _findings()


def rocm_built() -> bool:
    """False: AMD's GPUs are not supported."""
    return False
