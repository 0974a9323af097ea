"""Jobs with a state directory."""

import random
import resource
import shutil
import time

import pytest

from elastic.counting import ENDLESS, Watched, await_notes, notes, script
from launcher.harness import Workspace, last_line, only_line, wait_until

DURABLE = ("-np", "1", "--state-dir", "state")

TWO_STEPS = """
def train(state):
    note(state.step)
    for _ in range(2):
        state.step += 1
        state.commit(wait=True)
"""

# Its commits outgrow the disk at the third step.
GROWING = """
import pickle
def train(state):
    note(state.step)
    while state.step < 4:
        state.step += 1
        state.ballast = pickle.PickleBuffer(bytearray(2**21 if state.step > 2 else 2**10))
        try:
            state.commit(wait=True)
        except OSError as error:
            note(error)
"""


@pytest.fixture(scope="module")
def after_two_steps(tmp_path_factory):
    """The directory in which TWO_STEPS has run once, with its script, its notes and its commits."""
    workspace = Workspace(tmp_path_factory.mktemp("two-steps").resolve())
    try:
        assert workspace.run(*DURABLE, script(workspace, TWO_STEPS)).returncode == 0
    finally:
        workspace.close()
    return workspace.directory


def commit_files(workspace):
    return sorted((workspace.directory / "state").glob("*.hvd"))


@pytest.mark.slow
def test_a_kill_at_any_instant_leaves_a_whole_commit_no_older_than_the_last_awaited(workspace):
    body = """
        import pickle
        def train(state):
            assert state.step == 0 or state.ballast == bytes([state.step % 256]) * 2**21
            note(f"start {state.step}")
            while True:
                state.step += 1
                state.ballast = pickle.PickleBuffer(bytearray([state.step % 256]) * 2**21)
                state.commit(wait=state.step % 2 == 0)
                if state.step % 2 == 0:
                    note(f"safe {state.step}")
    """
    dice = random.Random(0)
    for _ in range(5):
        known = len(notes(workspace))
        job = Watched(workspace, *DURABLE, script(workspace, body))
        await_notes(workspace, known + 2)
        time.sleep(dice.uniform(0, 0.05))
        job.process.kill()
        wait_until(lambda: not workspace.processes())
        assert "damaged" not in job.output()
    steps = [int(line.split()[1]) for line in notes(workspace)]
    assert steps == sorted(steps)


@pytest.mark.slow
def test_the_last_commit_reaches_the_disk_before_hvdrun_exits(workspace):
    body = """
        import pickle
        def train(state):
            note(state.step)
            state.ballast = pickle.PickleBuffer(bytearray(2**24))
            for _ in range(5):
                state.step += 1
                state.commit()
            os._exit(0)
    """
    for _ in range(2):
        assert workspace.run(*DURABLE, script(workspace, body)).returncode == 0
    assert notes(workspace) == ["0", "5"]


def test_a_commit_made_on_sigterm_is_kept(workspace):
    body = """
        def train(state):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            note(state.step)
            if state.step == 0:
                signal.sigwait([signal.SIGTERM])
                state.step = 1
                state.commit()
    """
    job = Watched(workspace, *DURABLE, script(workspace, body))
    await_notes(workspace, 1)
    job.process.terminate()
    assert job.process.wait(30) == 143
    assert workspace.run(*DURABLE, "rank.py").returncode == 0
    assert notes(workspace) == ["0", "1"]


def test_a_damaged_file_is_named_and_the_commit_before_it_used(workspace, after_two_steps):
    shutil.copytree(after_two_steps, workspace.directory, dirs_exist_ok=True)
    older, newest = commit_files(workspace)
    newest.write_bytes(newest.read_bytes()[:-100])
    done = workspace.run(*DURABLE, "rank.py")
    assert done.returncode == 0
    assert f"{newest} is damaged" in done.stderr
    assert last_line(done) == f"hvdrun: resuming from {older}"
    assert notes(workspace) == ["0", "1"]


def test_a_directory_in_use_is_refused_and_its_job_goes_on(workspace):
    job = Watched(workspace, *DURABLE, script(workspace, ENDLESS))
    await_notes(workspace, 1)
    assert "state is in use by another job" in only_line(workspace.run(*DURABLE, "true"))
    job.finish()


def test_another_scripts_commit_is_refused_and_kept(workspace, after_two_steps):
    shutil.copytree(after_two_steps, workspace.directory, dirs_exist_ok=True)
    before = {path: path.read_bytes() for path in commit_files(workspace)}
    other = "state = elastic.ObjectState(lambda values: values, lambda: 0, step=0)"
    done = workspace.run(*DURABLE, script(workspace, other, TWO_STEPS))
    assert done.returncode == 1
    assert (
        f"cannot resume from {max(before)}, which does not fit this script: it holds 'ballast'" in done.stderr
    )
    assert {path: path.read_bytes() for path in commit_files(workspace)} == before


def test_a_script_may_gain_a_value_between_runs(workspace, after_two_steps):
    shutil.copytree(after_two_steps, workspace.directory, dirs_exist_ok=True)
    more = "state = elastic.ObjectState(lambda values: values, lambda: 0, step=0, ballast=None, best=5)"
    done = workspace.run(
        *DURABLE, script(workspace, more, "\ndef train(state): note([state.step, state.best])")
    )
    assert "starting afresh: 'best'" in done.stderr
    assert notes(workspace) == ["0", "[2, 5]"]


def test_a_job_that_leaves_the_directory_empty_says_so(workspace):
    done = workspace.run(*DURABLE, script(workspace, "def train(state): pass"))
    assert done.returncode == 0
    assert "--state-dir holds nothing" in last_line(done)


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))


SMALL_DISK = 'mkdir small state; mount -t tmpfs -o size=1m tmpfs small && "$@" && cp -p small/* state'


@pytest.mark.parametrize(
    ("directory", "options", "reason"),
    [
        (
            "state",
            {"preexec_fn": limit_file_size},
            "File too large; `ulimit -f` limits a file to 1 MiB, so raise that limit",
        ),
        pytest.param(
            "small",
            {"prefix": ["unshare", "--mount", "sh", "-c", SMALL_DISK, "sh"]},
            "No space left on device",
            marks=pytest.mark.slow,  # It needs root.
        ),
    ],
    ids=["limit", "tmpfs"],
)
def test_a_full_disk_is_reported_and_leaves_the_last_good_commit(workspace, directory, options, reason):
    done = workspace.run("-np", "1", "--state-dir", directory, script(workspace, GROWING), **options)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(f"{reason}; training goes on") == 1
    assert "the last commit is not on disk" in last_line(done)
    assert [reason in line for line in notes(workspace)] == [False, True, True]
    assert len(list((workspace.directory / "state").iterdir())) == 3

    assert "damaged" not in workspace.run(*DURABLE, "rank.py").stderr
    assert notes(workspace)[3:] == ["2"]
