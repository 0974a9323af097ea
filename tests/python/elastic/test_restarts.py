"""Failures, limits and changes of slots on one host."""

import signal
import sys

import pytest

from elastic.counting import ENDLESS, Watched, await_notes, notes, put, script
from launcher.harness import last_line, only_line, wait_until
from support import mpi

ELASTIC = ("-np", "2", "--min-np", "2")
DISCOVERY = ("--host-discovery-script", "sh discover")


@pytest.mark.parametrize("kind", [None, *(pytest.param(kind, marks=pytest.mark.slow) for kind in mpi.KINDS)])
def test_a_commit_outlives_a_rank_that_is_killed_as_it_returns(workspace, kind):
    body = """
        import pickle, zlib
        def train(state):
            note(f"{size} {state.step} {set(state.ballast or ())}")
            while state.step < 3:
                state.step += 1
                state.ballast = pickle.PickleBuffer(bytearray([state.step]) * 2**20)
                state.commit()
                if state.step == 2:
                    die()
    """
    flags, environment = (["--mpi"], mpi.environment(kind)) if kind else ([], None)
    done = workspace.run(*ELASTIC, *flags, script(workspace, body), env=environment)
    assert done.returncode == 0, done.stderr
    assert notes(workspace) == ["2 0 set()", "2 2 {2}"]
    assert "rank 0 on" in done.stderr
    assert "blacklisted" not in done.stderr
    assert not workspace.processes()


@pytest.mark.parametrize("kind", [None, *(pytest.param(kind, marks=pytest.mark.slow) for kind in mpi.KINDS)])
def test_a_commit_outlives_rank_zeros_agent_and_all_of_its_process_group(workspace, kind):
    body = """
        import pickle
        def train(state):
            note(state.step)
            state.ballast = pickle.PickleBuffer(bytearray(2**26))
            while not restarts:
                state.step += 1
                state.commit()
                if state.step == 2:
                    os.killpg(os.getpgid(os.getppid()), signal.SIGKILL)
    """
    flags, environment = (["--mpi"], mpi.environment(kind)) if kind else ([], None)
    done = workspace.run(*ELASTIC, *flags, script(workspace, body), env=environment)
    assert done.returncode == 0, done.stderr
    assert notes(workspace) == ["0", "2"]
    wait_until(lambda: not workspace.processes())


@pytest.mark.slow
def test_commits_that_come_faster_than_they_travel_stay_whole(workspace):
    body = """
        import pickle
        def train(state):
            note(f"{state.step} {state.ballast == bytes([state.step]) * 2**23}")
            while restarts < 3:
                state.step += 1
                state.ballast = pickle.PickleBuffer(bytearray([state.step]) * 2**23)
                state.commit()
                if state.step % 20 == 0:
                    die()
    """
    assert workspace.run(*ELASTIC, script(workspace, body)).returncode == 0
    assert notes(workspace) == ["0 False", "20 True", "40 True", "60 True"]


def test_failures_with_no_commit_between_restore_the_same_state(workspace):
    body = """
        import random
        state.ballast = [random.random()]
        state.register_reset_callbacks([lambda: note("reset")])
        def train(state):
            note([state.step, state.ballast, random.random()])
            state.step += 1
            state.ballast.append(random.random())
            if restarts == 2:
                state.commit()
            if restarts < 5:
                state.ballast.append("lost")
                die()
    """
    assert workspace.run(*ELASTIC, script(workspace, body)).returncode == 0
    starts = notes(workspace)[::2]
    assert notes(workspace)[1::2] == ["reset"] * 5
    assert starts == [starts[0]] * 3 + [starts[3]] * 3
    assert starts[3].startswith("[1, [")


def test_a_subclass_gets_back_what_its_own_save_kept(workspace):
    body = """
        import enum
        Phase = enum.Enum("Phase", "WARM HOT")
        live = []
        class Mine(elastic.State):
            def __init__(self):
                super().__init__(lambda values: values, lambda: 0)
                self.live, self.setting, self.phase, self.drawer = live, restarts, Phase.WARM, {}
            def save(self):
                self.copy = list(self.live)
                self.drawer["phase"] = self.phase
            def restore(self):
                self.live[:], self.phase = self.copy, self.drawer["phase"]
            def sync(self):
                self.save()
        state = Mine()
        def train(state):
            note([live, state.setting, state.phase is Phase.HOT])
            live.append(restarts)
            state.phase = Phase.HOT
            state.commit()
            if restarts < 2:
                die()
    """
    assert workspace.run(*ELASTIC, script(workspace, body)).returncode == 0
    assert notes(workspace) == ["[[], 0, False]", "[[0], 1, True]", "[[0, 1], 2, True]"]


def test_each_of_a_scripts_states_resumes_from_its_own_commit(workspace):
    body = """
        second = elastic.ObjectState(lambda values: values, lambda: 0, step=10)
        @elastic.run
        def count(state, to):
            note(state.step)
            while state.step < to:
                state.step += 1
                state.commit()
                if state.step in (1, 11, 12):
                    die()
        def train(state):
            count(state, 2)
            count(second, 13)
    """
    assert workspace.run(*ELASTIC, script(workspace, body)).returncode == 0
    assert notes(workspace) == ["0", "1", "10", "2", "11", "2", "12"]


def test_a_job_that_gets_nowhere_stops_and_shows_its_first_error(workspace):
    body = """
        def train(state):
            state.step = 1
            state.commit()
            print(f"error {restarts}", file=sys.stderr)
            sys.exit(10 + restarts)
    """
    done = workspace.run("--min-np", "1", script(workspace, body))
    assert done.returncode == 10
    assert done.stderr.count("hvdrun: restart") == 5
    reason, _, evidence, summary = done.stderr.splitlines()[-4:]
    assert "6 times in a row with no new commit" in reason
    assert evidence == "[0] error 0"
    assert summary.endswith("exited with code 10")


def test_an_exception_restarts_the_job_before_its_rank_has_exited(workspace):
    body = """
        import atexit
        def train(state):
            note(restarts)
            atexit.register(time.sleep, 1000)
            raise KeyError(f"attempt {restarts}")
        def stand_by():
            time.sleep(1000)
    """
    done = workspace.run(*ELASTIC, "--reset-limit", "1", script(workspace, body))
    assert (done.returncode, notes(workspace)) == (1, ["0", "1"])
    evidence, summary = done.stderr.splitlines()[-2:]
    assert evidence.startswith("[0] KeyError: 'attempt")
    assert summary.endswith("exited with code 1")


@pytest.mark.slow
def test_doing_a_committed_epoch_again_is_no_progress(workspace):
    body = """
        state.ballast = 0.0
        def train(state):
            for state.step in range(state.step, 3):
                state.ballast += 0.5
                state.commit()
            raise KeyError(f"attempt {restarts}")
    """
    done = workspace.run("--min-np", "1", "--reset-limit", "9", script(workspace, body))
    reason = done.stderr.partition("6 times in a row with no new commit")[2]
    assert (done.returncode, reason.count("KeyError: 'attempt")) == (1, 1)


@pytest.mark.slow
def test_a_job_that_gains_one_step_with_each_start_goes_on(workspace):
    body = """
        import types
        state.ballast = {"progress": types.SimpleNamespace(step=0)}
        def train(state):
            if state.ballast["progress"].step < 7:
                state.ballast["progress"].step += 1
                state.commit()
                die()
    """
    done = workspace.run("--min-np", "1", script(workspace, body))
    assert (done.returncode, done.stderr.count("hvdrun: restart")) == (0, 7)


@pytest.mark.parametrize(
    ("flags", "starts"), [("--min-np 1 --reset-limit 2", 3), ("-np 1 --state-dir state", 1)]
)
def test_restarts_end_at_the_reset_limit_and_need_an_elastic_job(workspace, flags, starts):
    body = """
        def train(state):
            state.step += 1
            state.commit()
            note(os.environ.get("HOROVOD_ELASTIC"))
            sys.exit(7)
    """
    done = workspace.run(*flags.split(), script(workspace, body))
    assert done.returncode == 7
    assert notes(workspace) == ["1" if starts > 1 else "None"] * starts
    assert ("--reset-limit 2" in done.stderr) == (starts > 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_job_with_no_restart(workspace, number):
    job = Watched(workspace, *ELASTIC, script(workspace, ENDLESS))
    await_notes(workspace, 1)
    job.process.send_signal(number)
    assert job.process.wait(30) == 128 + number
    assert "restart" not in job.output()
    assert not workspace.processes()


def test_a_change_of_slots_loses_no_step_even_between_commits(workspace):
    body = """
        def train(state):
            note(f"start {size} {state.step}")
            try:
                while not Path("stop").exists():
                    state.step += 1
                    state.check_host_updates()
                    time.sleep(0.02)
            finally:
                note(f"end {state.step}")
    """
    put(workspace.directory / "discover", "echo localhost")
    job = Watched(
        workspace,
        "--min-np",
        "1",
        "--max-np",
        "3",
        "--slots-per-host",
        "2",
        *DISCOVERY,
        script(workspace, body),
    )
    await_notes(workspace, 1)
    put(workspace.directory / "discover", "echo localhost:8")
    await_notes(workspace, 3)
    put(workspace.directory / "discover", "echo localhost:1")
    first, end, second, second_end, third = await_notes(workspace, 5)
    job.finish()
    assert [first, second, third] == ["start 2 0", f"start 3 {end[4:]}", f"start 1 {second_end[4:]}"]
    assert "exited" not in job.output()


@pytest.mark.slow
def test_a_discovery_script_that_goes_wrong_is_reported_and_changes_nothing(workspace):
    put(workspace.directory / "discover", "echo localhost:2")
    job = Watched(workspace, "--min-np", "1", *DISCOVERY, script(workspace, ENDLESS))
    await_notes(workspace, 1)
    for command, complaint in [
        ("echo localhost:1; echo no credentials >&2; exit 3", "exited with code 3, saying 'no credentials'"),
        ("echo localhost:1; echo '<h1>Bad Gateway</h1>'", "printed something that is no host"),
        ("yes localhost:1", "printed more than 1 MiB"),
    ]:
        put(workspace.directory / "discover", command)
        job.await_output(complaint)
    job.finish()
    assert job.output().count("the job keeps the hosts that it has") == 3
    assert notes(workspace) == ["2 ranks from localhost"]
    assert not workspace.processes()


def test_a_discovery_script_that_fails_at_first_ends_the_job(workspace):
    done = workspace.run("-np", "1", "--host-discovery-script", "./missing", "true")
    assert "the host discovery script exited with code 127" in only_line(done)


@pytest.mark.slow
def test_a_job_waits_for_slots_at_its_start_and_later(workspace):
    discover = workspace.directory / "my hosts; true"
    discover.write_text("#!/bin/sh\ncat hosts\n")
    discover.chmod(0o700)
    put(workspace.directory / "hosts", "localhost:2")
    flags = ["-np", "3", "--min-np", "2", "--host-discovery-script", discover.name]
    job = Watched(workspace, *flags, script(workspace, ENDLESS))
    job.await_output("waiting for 3 slots, of which 2 are there")
    put(workspace.directory / "hosts", "localhost:3")
    await_notes(workspace, 1)
    put(workspace.directory / "hosts", "")
    job.await_output("waiting for 2 slots, of which 0 are there")
    assert notes(workspace) == ["3 ranks from localhost"]


def test_a_job_does_not_wait_for_slots_for_ever(workspace):
    done = workspace.run(
        "-np", "3", "--elastic-timeout", "1", "--host-discovery-script", "echo localhost:2", "true"
    )
    assert done.returncode == 1
    assert "timed out after 1 s of waiting for 3 slots" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_hanging_discovery_script_ends_with_hvdrun(workspace, number):
    job = Watched(workspace, "-np", "1", "--host-discovery-script", "touch began; sleep 100", "true")
    wait_until((workspace.directory / "began").exists)
    job.process.send_signal(number)
    assert job.process.wait(30) != 0
    wait_until(lambda: not workspace.processes())


def test_a_commit_that_nothing_could_resume_from_warns(workspace):
    done = workspace.run("--min-np", "1", script(workspace, "state.commit()\ndef train(state): pass"))
    assert "will not survive a restart" in done.stderr


def test_a_second_program_cannot_overwrite_the_first_ones_commits(workspace):
    name = script(workspace, "def train(state): pass")
    done = workspace.run(
        "--min-np", "1", "--reset-limit", "0", "sh", "-c", f'"$0" {name} && "$0" {name}', sys.executable
    )
    assert "keeps the state of one program" in done.stderr
    assert last_line(done).endswith("exited with code 1")
