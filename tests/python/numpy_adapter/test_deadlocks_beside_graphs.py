"""Where a framework runs graphs, a thread that Python does not know may yet make the missing call."""

import hashlib
import sys
import threading
import time

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from hvdcpp import _native
from support.script import run_script
from support.setups import mpi_alone

LONGER_THAN_THE_IDLE_LIMIT = 13


def compute_and_submit(name):
    block = bytes(1 << 20)
    end = time.monotonic() + LONGER_THAN_THE_IDLE_LIMIT
    while time.monotonic() < end:
        hashlib.sha256(block)
        time.sleep(0.001)
    hvd.allreduce(np.ones(1), name=name)


def wait_for_each_other():
    _native.expect_graphs()
    hvd.init()
    own, other = ("a", "b") if hvd.rank() == 0 else ("b", "a")
    graph = threading.Thread(target=compute_and_submit, args=(other,), daemon=True)
    graph.start()
    hvd.allreduce(np.ones(1), name=own)
    graph.join()
    print("the computing thread was awaited", flush=True)
    with pytest.raises(hvd.HorovodInternalError, match=r"deadlock(.|\n)*rank 1 waits in allreduce 'b' at "):
        hvd.allreduce(np.ones(1), name=own)


def test_a_rank_is_blocked_only_once_its_process_is_idle(monkeypatch):
    # On MPI a waiting rank polls, which must not count as computing.
    setup = mpi_alone("mpich", 2)
    for name, value in setup.environment.items():
        monkeypatch.setenv(name, value)
    finished = run_script([*setup.launcher, sys.executable], wait_for_each_other, time_limit=150)
    assert finished.output.count("the computing thread was awaited") == 2
    assert finished.exit_code == 0
