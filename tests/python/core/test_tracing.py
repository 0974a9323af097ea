"""hvdrun's timeline and report, in jobs that end well and badly."""

import contextlib
import itertools
import json
import os
import re
import resource
import signal
import sys
import time

import numpy as np
import pytest

import hvdcpp.numpy as hvd_numpy
from hvdcpp import _core as hvd
from mpi.commands import fails, hvdrun, on_hosts, succeeds
from mpi.rank import allreduce, say, total
from support.script import run_script


def on_one_host(*flags):
    return [sys.executable, "-m", "hvdcpp._launcher", "-np", "2", *flags, sys.executable]


def transfers_by_rank(path):
    ranks = [event["pid"] for event in json.loads(path.read_text()) if event["name"] == "ALLREDUCE"]
    return [ranks.count(rank) for rank in sorted(set(ranks))]


def work(count):
    hvd.init()
    for _ in range(count):
        total(1)


def crash_once_the_trace_has_caught_up(path):
    work(100)
    while True:
        with contextlib.suppress(ValueError, OSError):  # Rank 0 may be in the middle of a write.
            if transfers_by_rank(path) == [100, 100]:
                os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.02)


def test_the_trace_of_a_job_holds_its_last_operation(tmp_path):
    succeeds(on_one_host("--timeline-filename", str(tmp_path / "trace.json")), work, 5000)
    assert transfers_by_rank(tmp_path / "trace.json") == [5000, 5000]


def test_the_trace_is_whole_after_a_crash(tmp_path):
    path = tmp_path / "trace.json"
    output = fails(on_one_host("--timeline-filename", str(path)), crash_once_the_trace_has_caught_up, path)
    assert "SIGKILL" in output
    assert transfers_by_rank(path) == [100, 100]


def send_three_at_a_time():
    hvd.init()
    for _ in range(2):
        if hvd.rank() == 0:
            handles = [hvd_numpy.send_async(np.zeros(10), 1) for _ in range(3)]
            hvd_numpy.barrier()
        else:
            hvd_numpy.barrier()
            handles = [hvd_numpy.recv_async(np.zeros(10), 0) for _ in range(3)]
        for handle in handles:
            hvd_numpy.synchronize(handle)


def test_operations_that_are_pending_together_get_rows_of_their_own(tmp_path):
    """Perfetto cannot show slices that overlap on one row."""
    succeeds(on_one_host("--timeline-filename", str(tmp_path / "trace.json")), send_three_at_a_time)
    events = [event for event in json.loads((tmp_path / "trace.json").read_text()) if event["pid"] == 0]
    rows = [e["tid"] for e in events if e["name"] == "thread_name" and e["args"]["name"] == "send to rank 1"]
    assert len(set(rows)) == 3
    for row in rows:
        slices = [event for event in events if event["ph"] == "X" and event["tid"] == row]
        assert [event["name"] for event in slices] == ["NEGOTIATE_SEND", "SEND"] * 2
        for earlier, later in itertools.pairwise(slices):
            assert earlier["ts"] + earlier["dur"] <= later["ts"] + 0.0005


def fill_the_disk():
    hvd.init()
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    for _ in range(300):
        total(1)
        time.sleep(0.001)


def test_a_full_disk_ends_the_trace_and_not_the_job(tmp_path):
    lines = succeeds(on_one_host("--timeline-filename", str(tmp_path / "trace.json")), fill_the_disk)
    assert len(lines) == 1
    assert "could not write the timeline" in lines[0]
    assert json.loads((tmp_path / "trace.json").read_text())


def straggle():
    hvd.init()
    for _ in range(5):
        time.sleep(0.3 if hvd.rank() == 1 else 0)
        allreduce(np.zeros(250_000))
    say("done")


@pytest.mark.parametrize("place", ["shm", "hosts"])
def test_the_report_comes_last_and_names_the_rank_that_the_others_waited_for(place):
    two_hosts = [*on_hosts(2), *hvdrun("openmpi", "-H", "host1:1,host2:2", "--report")]
    finished = run_script(on_one_host("--report") if place == "shm" else two_hosts, straggle)
    assert finished.exit_code == 0
    table = finished.output.partition("hvdrun: report\n")[2]
    assert "done" not in table
    row = re.search(
        r"^ +0 +[\d.]+ s +([\d.]+) s \(\d+%\) +10\.0 MB +[\d.]+ [kMG]B/s +rank 1 ", table, re.MULTILINE
    )
    assert float(row[1]) >= 0.3
    assert table.splitlines()[-1].startswith("The others waited longest for rank 1: ")
