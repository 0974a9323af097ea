"""A reader that has paused holds up a job that is going well, and no other."""

import os
import select
import signal
import subprocess
import time

import pytest

from hvdcpp._launcher.base.writer import BLOCKED_SECONDS
from launcher.harness import PATIENCE, finish, last_line, wait_until

# Rank 0 prints more than the pipes and sockets between it and the reader hold.
FLOOD = """
    meet()
    for _ in range(0 if rank else 10**5):
        print("x" * 1000)
"""


def wait_until_full(pipe):
    wait_until(lambda: not select.select([], [pipe], [], 0)[1])


@pytest.fixture
def paused():
    """The writing end of a pipe that nobody reads."""
    reader, writer = os.pipe()
    yield writer
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize(
    ("number", "flags"),
    [
        (signal.SIGTERM, []),
        pytest.param(signal.SIGINT, [], marks=pytest.mark.slow),
        pytest.param(signal.SIGHUP, ["--min-np", "1"], marks=pytest.mark.slow),
    ],
)
def test_a_signal_ends_hvdrun(workspace, paused, number, flags):
    script = workspace.script("meet(); os.write(1, b'x\\n' * 10**5); time.sleep(100)")
    job = workspace.start("-np", "1", "--grace-period", "0.1", *flags, script, stdout=paused, stderr=paused)
    workspace.await_meeting(1)
    wait_until_full(paused)
    job.send_signal(number)
    assert job.wait(PATIENCE) == 128 + number
    assert workspace.processes() == []


@pytest.mark.slow
def test_a_rank_can_print_while_it_saves(workspace, paused):
    script = workspace.script("""
        signals = []
        signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
        while not signals:
            print("x" * 1000)
        print("x" * 10**7, "saved", sep="\\n")
    """)
    flags = ["--grace-period", "1000", "--output-filename", "logs"]
    job = workspace.start("-np", "1", *flags, script, stdout=paused, stderr=paused)
    wait_until_full(paused)
    job.terminate()
    assert job.wait(PATIENCE) == 143
    assert (workspace.directory / "logs/rank.0/stdout").read_text().endswith("saved\n")


@pytest.mark.slow
def test_a_failure_ends_hvdrun_and_is_explained_where_that_is_possible(workspace, paused):
    script = workspace.script(FLOOD + "    time.sleep(0.5); print('last'); raise ValueError('the cause')")
    jobs = [
        workspace.start("-np", "2", *flags, script, stdout=paused, stderr=stderr)
        for flags, stderr in (
            ([], subprocess.PIPE),
            ([], paused),
            (["--min-np=2", "--reset-limit=0"], paused),
        )
    ]
    assert [job.wait(PATIENCE) for job in jobs] == [1, 1, 1]
    done = finish(jobs[0])
    assert "some output was dropped" in done.stderr
    assert done.stderr.splitlines()[-2] == "[1] ValueError: the cause"
    assert workspace.processes() == []


@pytest.mark.slow
def test_the_stall_limit_ends_hvdrun(workspace, paused):
    script = workspace.script("    from hvdcpp import _core; _core.init()" + FLOOD + "    _core.barrier()")
    done = finish(
        workspace.start("-np", "2", "--stall-check-shutdown-time-seconds", "1", script, stdout=paused)
    )
    assert last_line(done).endswith("kept rank 1 waiting past the stall limit")


@pytest.mark.slow
def test_a_pause_loses_nothing_of_a_success_and_slowness_nothing_of_a_failure(workspace):
    script = workspace.script("print('x\\n' * 20_000, 'end'); sys.exit(int(sys.argv[1]))")
    success, failure = (
        workspace.start("-np", "1", "--report", script, code, stderr=subprocess.STDOUT, bufsize=0)
        for code in "07"
    )
    slowly_read = b""
    while piece := failure.stdout.read(4096):
        slowly_read += piece
        time.sleep((BLOCKED_SECONDS + 2) / 30)
    assert (failure.wait(PATIENCE), slowly_read.count(b"[0] x\n")) == (7, 20_000)
    assert slowly_read.endswith(b"exited with code 7\n")
    assert success.poll() is None
    done = finish(success)
    assert (done.returncode, done.stdout.count("[0] x\n")) == (0, 20_000)
    assert "[0]  end\nhvdrun: nothing to report" in done.stdout
