"""How a job ends. The same must hold whether hvdrun or an mpirun starts the ranks."""

import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from launcher.harness import MPI_KINDS, PATIENCE, finish, last_line, process_state, sorted_lines, wait_until
from support import mpi

HOST = socket.gethostname()
STUBBORN = """
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    detach_grandchild()
    meet()
    if rank == 1 and sys.argv[1:] == ["fail"]:
        raise ValueError("the cause")
    while True:
        print("noise", file=sys.stderr)
        time.sleep(0.05)
"""


@pytest.fixture(params=["direct", *MPI_KINDS])
def start(request, workspace):
    options = {}
    if request.param != "direct":
        options["env"] = {**mpi.environment(request.param), "HVDCPP_BACKEND": "mpi"}
    # Only SIGTERM starts the grace period. A job that waited for it at another ending would seem to hang.
    return lambda *arguments: workspace.start("--grace-period", "1000", *arguments, **options)


def test_a_failure_ends_all_and_is_printed_last(workspace, start):
    done = finish(start("-np", "3", workspace.script(STUBBORN), "fail"))
    assert done.returncode == 1
    assert done.stderr.splitlines()[-2:] == [
        "[1] ValueError: the cause",
        f"hvdrun: rank 1 on {HOST} exited with code 1",
    ]
    assert workspace.processes() == []


def test_ctrl_c_ends_all(workspace, start):
    job = start("-np", "2", workspace.script(STUBBORN))
    workspace.await_meeting(2)
    job.send_signal(signal.SIGINT)
    assert job.wait(PATIENCE) == 130
    assert last_line(finish(job)) == "hvdrun: interrupted by SIGINT"
    assert workspace.processes() == []


def test_nothing_outlives_a_killed_hvdrun(workspace, start):
    job = start("-np", "2", workspace.script(STUBBORN))
    workspace.await_meeting(2)
    assert len(workspace.processes()) >= 7
    job.kill()
    wait_until(lambda: not workspace.processes())


def test_nothing_outlives_a_job_that_succeeds(workspace):
    done = workspace.run("-np", "2", workspace.script("detach_grandchild()"))
    assert done.returncode == 0
    assert workspace.processes() == []


@pytest.mark.parametrize(
    ("action", "exit_code", "summary"),
    [
        ("sys.exit(42)", 42, "exited with code 42"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "was killed by SIGKILL"),
        ("os.kill(os.getppid(), signal.SIGKILL)", 1, "is gone: its agent was killed"),
    ],
)
def test_the_exit_code_is_the_culprits(workspace, action, exit_code, summary):
    script = workspace.script(f"detach_grandchild(); meet()\nif rank == 1: {action}\ntime.sleep(100)")
    done = workspace.run("-np", "2", script)
    assert done.returncode == exit_code
    assert last_line(done).startswith(f"hvdrun: rank 1 on {HOST} {summary}")
    assert workspace.processes() == []


@pytest.mark.parametrize(
    ("culprit", "exit_code", "evidence", "summary"),
    [
        ("print('the cause', file=sys.stderr); sys.exit(7)", 7, "[2] the cause", "exited with code 7"),
        ("sys.exit(0)", 1, "[1] lost 2", "exited with code 0 while rank 1 still waited for it"),
        ("time.sleep(100)", 1, "[1] lost 2", "left the job while rank 1 still waited for it"),
    ],
)
def test_survivors_that_exit_first_are_not_blamed(workspace, culprit, exit_code, evidence, summary):
    script = workspace.script(f"""
        if rank < 2:
            report_lost(rank + 1)
            print("lost", rank + 1, file=sys.stderr)
        Path(f"pid.{{rank}}").write_text(str(os.getpid()))
        meet()
        while rank > 0 and Path("/proc", Path(f"pid.{{rank - 1}}").read_text()).exists():
            time.sleep(0.01)
        if rank < 2:
            sys.exit(1)
        {culprit}
    """)
    done = workspace.run("-np", "3", script)
    assert done.returncode == exit_code
    assert done.stderr.splitlines()[-2] == evidence
    assert last_line(done).startswith(f"hvdrun: rank 2 on {HOST} {summary}")


def test_a_rank_may_finish_long_before_the_others(workspace):
    done = workspace.run("-np", "2", workspace.script("time.sleep(1.5 * rank); print('done')"))
    assert sorted_lines(done) == ["[0] done", "[1] done"]


@pytest.mark.parametrize(
    "wrapper", [[], ["sh", "-c", '"$0" "$1"; true', sys.executable]], ids=["plain", "shell"]
)
def test_sigterm_leaves_time_for_a_checkpoint(workspace, wrapper):
    script = workspace.script("""
        def save(*_):
            time.sleep(1.5 * rank)
            print("saved")
            sys.exit(1)
        signal.signal(signal.SIGTERM, save)
        meet()
        time.sleep(100)
    """)
    job = workspace.start("-np", "2", "--grace-period", "1000", *wrapper, script)
    workspace.await_meeting(2)
    job.terminate()
    done = finish(job)
    assert done.returncode == 143
    assert sorted(done.stdout.splitlines()) == ["[0] saved", "[1] saved"]


def test_the_grace_period_has_an_end(workspace):
    script = workspace.script("""
        def outlast_the_grace_period(*_):
            time.sleep(9)  # The default would allow this.
            print("still here")
        signal.signal(signal.SIGTERM, outlast_the_grace_period)
        detach_grandchild()
        meet()
        time.sleep(100)
    """)
    job = workspace.start("-np", "2", "--grace-period", "0.2", script)
    workspace.await_meeting(2)
    job.terminate()
    done = finish(job)
    assert (done.returncode, done.stdout) == (143, "")
    assert workspace.processes() == []


def test_every_descendant_is_killed_although_finding_them_is_slow(workspace):
    program = """
import subprocess, time
from hvdcpp._launcher.base import processes
find = processes.descendants
processes.descendants = lambda spared: (time.sleep(0.4), find(spared))[1]
child = subprocess.Popen(["sleep", "100"])
processes.kill_descendants()
print(child.poll())
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=workspace.directory, timeout=PATIENCE
    )
    assert int(printed) == -signal.SIGKILL


@pytest.mark.slow
def test_the_children_of_64_ranks_end_with_them(workspace):
    command = 'trap "" TERM; setsid sleep 100 & touch ready.$HOROVOD_RANK; wait'
    job = workspace.start("-np", "64", "--grace-period", "0", "sh", "-c", command)
    wait_until(lambda: len(list(workspace.directory.glob("ready.*"))) == 64, seconds=120)
    job.terminate()
    assert job.wait(PATIENCE) == 143
    assert workspace.processes() == []


def test_ctrl_z_suspends_the_job_as_a_whole(workspace):
    script = workspace.script("""
        print(os.getpid())
        while not Path("go").exists():
            time.sleep(0.01)
    """)
    job = workspace.start("-np", "2", script, preexec_fn=os.setpgrp)
    pids = [job.pid, *(int(job.stdout.readline().split()[1]) for _ in range(2))]
    job.send_signal(signal.SIGTSTP)
    wait_until(lambda: all(process_state(pid) == "T" for pid in pids))
    (workspace.directory / "go").touch()
    time.sleep(0.1)
    assert job.poll() is None
    job.send_signal(signal.SIGCONT)
    assert finish(job).returncode == 0
