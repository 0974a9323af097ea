"""The ranks get the whole grace period, however the signal comes and whatever else happens with it."""

import os
import pty
import re
import signal
import sys
from pathlib import Path

import pytest

from launcher.harness import (
    MPI_KINDS,
    PATIENCE,
    family,
    finish,
    last_line,
    process_state,
    send_to_all,
    wait_until,
)
from support import mpi

LONG_GRACE = ("--grace-period", "1000")
# Saving takes longer than a job gets at any other ending.
SAVING = """
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    {start}
    meet()
    while not signals:
        {work}
        time.sleep(0.01)
    time.sleep(2.5)
    {save}
    Path(f"saved.{{rank}}").write_text(str(len(signals)))
"""


def saving(workspace, start="", work="", save=""):
    return workspace.script(SAVING.format(start=start, work=work, save=save))


def saved(workspace):
    return [path.name for path in sorted(workspace.directory.glob("saved.*"))]


def saving_together(workspace):
    return saving(workspace, start="from hvdcpp import _core; _core.init()", save="_core.barrier()")


@pytest.mark.slow
@pytest.mark.parametrize("kind", mpi.KINDS)
def test_sigterm_reaches_mpirun_too(workspace, kind):
    job = workspace.start(
        "-np", "2", "--mpi", *LONG_GRACE, saving_together(workspace), env=mpi.environment(kind)
    )
    workspace.await_meeting(2)
    processes = family(job.pid)
    assert len(processes) >= 6
    send_to_all(processes, signal.SIGTERM)
    done = finish(job)
    assert (done.returncode, saved(workspace)) == (143, ["saved.0", "saved.1"]), done.stderr
    assert workspace.processes() == []


@pytest.mark.root
@pytest.mark.parametrize("kind", MPI_KINDS)
def test_sigterm_reaches_the_daemons_on_other_hosts_too(workspace, kind):
    arguments = ["-H", "host1,host2", *LONG_GRACE, saving_together(workspace)]
    job = workspace.start(*arguments, prefix=[mpi.WITH_HOSTS, "2", "--"], env=mpi.environment(kind))
    workspace.await_meeting(2)
    processes = {
        pid: name
        for pid, name in family(job.pid).items()
        if re.match(r"python|mpi|prte|orte|hydra|ssh$", name)
        and b"with-hosts" not in Path(f"/proc/{pid}/cmdline").read_bytes()
    }
    assert {"prted", "orted", "hydra_pmi_proxy"} & set(processes.values())
    send_to_all(processes, signal.SIGTERM)
    done = finish(job)
    assert (done.returncode, saved(workspace)) == (143, ["saved.0", "saved.1"]), done.stderr


@pytest.mark.parametrize("flags", [[], pytest.param(["--min-np", "2"], marks=pytest.mark.slow)], ids=str)
def test_a_write_finds_the_terminal_closed_before_sighup_comes(workspace, flags):
    terminal, device = pty.openpty()
    script = saving(workspace, work="print('step')", save="print('saving')")
    job = workspace.start("-np", "2", *flags, *LONG_GRACE, script, stdout=device, stderr=device)
    os.close(device)
    workspace.await_meeting(2)
    os.close(terminal)
    assert (job.wait(PATIENCE), saved(workspace)) == (129, ["saved.0", "saved.1"])


@pytest.mark.slow
def test_sighup_comes_twice_and_after_the_reader_has_died_of_it(workspace):
    # The ranks tell when hvdrun has begun to end them for the broken pipe.
    hang_up = "signal.signal(signal.SIGTERM, lambda *_: (signals.append(1), hang_up()))"
    start = f"hang_up = lambda: os.kill(int(Path('pid').read_text()), signal.SIGHUP); {hang_up}"
    job = workspace.start("-np", "2", *LONG_GRACE, saving(workspace, start=start, work="print('step')"))
    (workspace.directory / "pid").write_text(str(job.pid))
    workspace.await_meeting(2)
    job.stdout.close()
    assert job.wait(PATIENCE) == 129
    assert [path.read_text() for path in workspace.directory.glob("saved.*")] == ["1", "1"]


@pytest.mark.slow
def test_sigterm_reaches_hvdrun_after_it_has_killed_a_rank(workspace):
    handler = "lambda *_: (signals.append(1), os.kill(int(Path('pid').read_text()), signal.SIGTERM))"
    start = f"signal.signal(signal.SIGTERM, signal.SIG_DFL if rank else {handler})"
    script = saving(workspace, start=start, work="rank and signal.raise_signal(signal.SIGTERM)")
    prefix = ["sh", "-c", 'echo $$ >pid; exec "$@"', "sh"]
    done = finish(workspace.start("-np", "2", *LONG_GRACE, script, prefix=prefix))
    assert (done.returncode, saved(workspace)) == (143, ["saved.0"])
    assert last_line(done) == "hvdrun: terminated by SIGTERM"


def test_a_stopped_rank_is_resumed_to_save(workspace):
    script = workspace.script("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("saved"))
        print(os.getpid())
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(100)
    """)
    job = workspace.start("-np", "1", *LONG_GRACE, sys.executable, script)
    pid = int(job.stdout.readline().split()[1])
    wait_until(lambda: process_state(pid) == "T")
    job.terminate()
    assert "[0] saved" in finish(job).stderr
