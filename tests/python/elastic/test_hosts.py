"""Elastic jobs on test hosts. hvdrun runs on host1."""

import pytest

from elastic.counting import ENDLESS, Watched, await_notes, notes, put, script
from launcher.harness import only_line, sorted_lines
from support import mpi

pytestmark = pytest.mark.slow


def on_hosts(count, kind="openmpi"):
    return {"prefix": [mpi.WITH_HOSTS, str(count), "--"], "env": mpi.environment(kind)}


@pytest.mark.parametrize("kind", mpi.KINDS)
def test_the_loss_of_rank_zeros_host_loses_no_commit(workspace, kind):
    body = """
        def train(state):
            note(f"{size} {host} {state.step}")
            while state.step < 6:
                state.step += 1
                state.commit()
                if state.step == 3:
                    power_off()
    """
    name = script(workspace, body)
    done = workspace.run("-H", "host2:2,host1", "--min-np", "1", name, **on_hosts(2, kind))
    assert done.returncode == 0, done.stderr
    assert notes(workspace) == ["3 host2 0", "1 host1 3"]


@pytest.mark.parametrize(("kind", "victim"), [("openmpi", 1), ("mpich", 0)])
def test_a_commit_on_a_slow_network_outlives_the_ranks_that_mpirun_ends(workspace, kind, victim):
    body = f"""
        import pickle
        import hvdcpp.numpy as hvd
        hvd.init()

        @hvd.elastic.run
        def train(state):
            print(state.step)
            while state.step < 2 and os.environ["HVDCPP_RESTARTS"] == "0":
                state.step, state.ballast = state.step + 1, pickle.PickleBuffer(bytearray(2**23))
                state.commit()
                if (state.step, rank) == (2, {victim}):
                    os.kill(os.getpid(), signal.SIGKILL)
            hvd.barrier()

        train(hvd.elastic.ObjectState(step=0, ballast=None))
    """
    hosts = {**on_hosts(3, kind), "prefix": [mpi.WITH_HOSTS, "3", "--rate", "100mbit", "--"]}
    done = workspace.run("-H", "host2,host3", "--min-np", "1", workspace.script(body), **hosts)
    assert sorted_lines(done) == ["[0] 0", "[0] 2", "[1] 0"]


def test_a_commit_that_goes_down_with_its_host_is_reported(workspace):
    body = """
        import pickle
        def train(state):
            note(state.step)
            if not restarts:
                state.step = 1
                state.commit(wait=True)
                state.step, state.ballast = 2, pickle.PickleBuffer(bytearray(2**26))
                state.commit()
                time.sleep(0.5)
                power_off()
    """
    hosts = {**on_hosts(2), "prefix": [mpi.WITH_HOSTS, "2", "--rate", "20mbit", "--"]}
    done = workspace.run("-H", "host2,host1", "--min-np", "1", script(workspace, body), **hosts)
    assert "a commit was lost on its way" in done.stderr
    assert notes(workspace) == ["0", "1"]


def test_a_host_that_falls_silent_is_given_up(workspace):
    body = """
        def stand_by():
            while not Path("notes").exists():
                time.sleep(0.02)
            subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
            time.sleep(100)
        def train(state):
            note(size)
            time.sleep(100 if size == 2 else 0)
    """
    done = workspace.run("-H", "host1,host2", "--min-np", "1", script(workspace, body), **on_hosts(2))
    assert done.returncode == 0, done.stderr
    assert "host host2 is blacklisted" in done.stderr
    assert notes(workspace) == ["2", "1"]


def test_a_failed_host_sits_out_its_cooldown_and_comes_back(workspace):
    body = """
        if host == "host2" and restarts == 0:
            while not Path("notes").exists():
                time.sleep(0.02)
            sys.exit(3)
    """
    flags = ["-H", "host1,host2", "--min-np", "1", "--blacklist-cooldown-range", "2", "2"]
    job = Watched(workspace, *flags, script(workspace, body, ENDLESS), **on_hosts(2))
    assert await_notes(workspace, 3) == [f"{size} ranks from host1" for size in (2, 1, 2)]
    job.finish()
    assert "host host2 is blacklisted for 2 s" in job.output()


def test_a_job_follows_the_hosts_that_answer(workspace):
    hosts = workspace.directory / "hosts"
    put(hosts, "host2\n")
    flags = ["--min-np", "1", "--host-discovery-script", "cat hosts"]
    job = Watched(workspace, *flags, script(workspace, ENDLESS), **on_hosts(2))
    await_notes(workspace, 1)
    put(hosts, "Error 503\n")
    job.await_output("printed no host that answers (Error: ssh exited")
    put(hosts, "host9\nhost1:2\nhost2\n")
    job.await_output("discovered host host9 is left out until it answers")
    await_notes(workspace, 2)
    put(hosts, "host1:2\n")
    await_notes(workspace, 3)
    job.finish()
    assert notes(workspace) == ["1 ranks from host2", "3 ranks from host2", "2 ranks from host1"]


def test_a_listed_host_that_is_down_is_left_out_unless_the_job_needs_it(workspace):
    done = workspace.run("-H", "host9,host1", "--min-np", "1", "printenv", "HOROVOD_SIZE", **on_hosts(1))
    assert (done.returncode, done.stdout) == (0, "[0] 1\n")
    assert "host host9 is unreachable" in done.stderr
    done = workspace.run("-H", "host9,host1", "--min-np", "2", "true", **on_hosts(1))
    assert "host host9 is unreachable" in only_line(done)
