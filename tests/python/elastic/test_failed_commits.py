"""A commit that raises, or that cannot be kept, leaves the one before it whole."""

import pytest

from elastic.counting import notes, script
from launcher.harness import last_line


def test_a_failure_on_one_rank_raises_on_all_and_is_blamed_on_that_rank(workspace):
    body = """
        import hvdcpp.numpy as hvd
        hvd.init()

        @hvd.elastic.run
        def train(state):
            for culprit in (0, 1):
                state.step, state.log = 1, None
                state.commit()
                state.step, state.log = 2, (line for line in ()) if rank == culprit else None
                try:
                    state.commit()
                except TypeError as error:
                    assert (f"failed on rank {culprit}" in str(error)) == (rank != culprit)
                    state.restore()
                print(state.step)
            state.log = (line for line in ()) if rank == 1 else None
            try:
                state.commit()
            finally:
                time.sleep(0.2 * rank)

        train(hvd.elastic.ObjectState(step=0, log=None))
    """
    done = workspace.run("--min-np", "2", "--reset-limit", "0", workspace.script(body))
    assert sorted(done.stdout.splitlines()) == ["[0] 1", "[0] 1", "[1] 1", "[1] 1"], done.stderr
    assert last_line(done).startswith("hvdrun: rank 1 on")


def test_a_failed_commit_of_one_state_does_not_drop_it_from_anothers_commit(workspace):
    body = """
        second = elastic.ObjectState(step=0)
        def train(state):
            note(state.step)
            elastic.run(lambda _: None)(second)
            if not restarts:
                state.step = 1
                state.commit()
                state.step, state.ballast = 2, (line for line in ())
                try:
                    state.commit()
                except TypeError:
                    second.commit()
                    die()
    """
    assert workspace.run("--min-np", "1", script(workspace, body)).returncode == 0
    assert notes(workspace) == ["0", "1"]


def test_a_rank_without_address_space_for_a_commit_names_the_limit(workspace):
    body = """
        import pickle, resource
        def train(state):
            state.step = 1
            state.commit()
            state.step, state.ballast = 2, pickle.PickleBuffer(bytearray(2**26))
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + 2**25, used + 2**25))
            try:
                state.commit()
            except OSError as error:
                state.restore()
                note(f"{state.step} {error}")
    """
    assert workspace.run("--min-np", "1", script(workspace, body)).returncode == 0
    (note,) = notes(workspace)
    assert note.startswith("1 [Errno 12] cannot allocate 72.0 MiB for a commit")
    assert "`ulimit -v`" in note


@pytest.mark.slow
def test_an_hvdrun_without_address_space_for_a_commit_says_so_and_keeps_the_one_before(workspace):
    body = """
        import pickle, resource
        def train(state):
            note(state.step)
            if not restarts:
                state.step = 1
                state.commit(wait=True)
                hvdrun = int(Path(f"/proc/{os.getppid()}/stat").read_text().split()[3])
                used = int(Path(f"/proc/{hvdrun}/statm").read_text().split()[0]) * resource.getpagesize()
                resource.prlimit(hvdrun, resource.RLIMIT_AS, (used + 2**25, -1))
                state.step, state.ballast = 2, pickle.PickleBuffer(bytearray(2**26))
                try:
                    state.commit(wait=True)
                except OSError as error:
                    note("`ulimit -v`" in str(error))
                    resource.prlimit(hvdrun, resource.RLIMIT_AS, (-1, -1))
                    die()
    """
    done = workspace.run("--min-np", "1", script(workspace, body))
    assert notes(workspace) == ["0", "True", "1"]
    assert "a restart would go back to an earlier commit" in done.stderr
