"""Runs a function as a whole program, for tests of how a process starts and ends."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import processes
from support.setups import shared_memory

_MAIN = """\
import pathlib, pickle
pickle.loads(pathlib.Path(__file__).with_name("call").read_bytes())()
"""


@dataclass(frozen=True)
class Finished:
    exit_code: int
    output: str


def hvdrun(ranks: int) -> list[str]:
    return [*shared_memory(ranks).launcher, sys.executable]


def torchrun(ranks: int) -> list[str]:
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]


def alone() -> list[str]:
    return [sys.executable]


def run_script(
    launcher: Sequence[str], main: Callable[..., None], *args: object, time_limit: float = 90
) -> Finished:
    """Run a script that calls `main(*args)` and nothing else: it must call `hvd.init()` itself."""
    with tempfile.TemporaryDirectory(prefix="hvdcpp-") as folder:
        script, log = Path(folder, "main.py"), Path(folder, "log")
        script.write_text(_MAIN)
        script.with_name("call").write_bytes(processes.pack(main, *args))
        process = processes.start([*launcher, str(script)], log, {"OMP_NUM_THREADS": "1"})
        try:
            exit_code = process.wait(timeout=time_limit)
        except subprocess.TimeoutExpired:
            exit_code = None
        finally:
            processes.end(process)
        output = log.read_text(errors="replace")
    # pytest shows this when the test fails.
    sys.stdout.write(output)
    if exit_code is None:
        pytest.fail(f"{main.__name__} still ran after {time_limit} s", pytrace=False)
    return Finished(exit_code, output)
