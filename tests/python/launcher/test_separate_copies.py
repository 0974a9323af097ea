"""The notice for Python ranks of which none calls init()."""

import sys

import pytest

from hvdcpp._launcher.supervision.unjoined import UnjoinedNotice
from launcher.harness import finish, last_line, read_until

NOTICE = "separate copies"
# hvdrun, but with less patience for ranks that run on.
IMPATIENT = (
    "import sys; from hvdcpp._launcher import cli; from hvdcpp._launcher.supervision import unjoined; "
    "unjoined.PATIENCE_SECONDS = 0.1; sys.exit(cli.main(sys.argv[4:]))"
)


@pytest.mark.parametrize(
    ("words", "count"),
    [
        (["-np", "2", "rank.py"], 1),
        (["-np", "2", "-m", "rank"], 1),
        (["-np", "2", "./console-script"], 1),
        (["-np", "1", "rank.py"], 0),
        (["-np", "2", "sh", "-c", "echo python rank.py"], 0),
        (["-np", "2", "--as-torchrun", "rank.py"], 0),
        (["-np", "2", "--log-level", "error", "rank.py"], 0),
        (["-np", "2", sys.executable, "-c", "import hvdcpp.numpy as hvd; hvd.init()"], 0),
    ],
)
def test_it_comes_once_as_python_ranks_end(workspace, words, count):
    workspace.script("")
    (workspace.directory / "console-script").write_text(f"#!/usr/bin/env {sys.executable}\n")
    (workspace.directory / "console-script").chmod(0o755)
    done = workspace.run(*words)
    assert done.returncode == 0
    assert [NOTICE in line and "--as-torchrun" in line for line in done.stderr.splitlines()] == [True] * count


def test_it_comes_once_while_they_run_on_even_behind_a_shell(workspace):
    script = workspace.script("while not Path('go').exists(): time.sleep(0.05)")
    command = ["sh", "-c", '"$0" "$1"; true', sys.executable, script]
    job = workspace.start("-np", "2", *command, prefix=[sys.executable, "-c", IMPATIENT])
    read_until(job.stderr.fileno(), b"add --as-torchrun\n")
    (workspace.directory / "go").touch()
    done = finish(job)
    assert (done.returncode, done.stderr) == (0, "")


def test_it_waits_for_a_rank_that_has_loaded_hvdcpp():
    notice = UnjoinedNotice(["sh"], None, expects_hook=False)
    for rank in range(3):
        notice.note(rank, "python")
    for rank in range(2):
        notice.note(rank, "unaware")
    assert notice.while_running(3) is None
    notice.note(2, "arrived")
    assert notice.at_end(3, has_failed=False) is None


@pytest.mark.parametrize(
    ("body", "has_notice", "has_hint"),
    [
        ("os.environ['DATA_FOLDER']", True, False),
        ("os.environ['DATA_FOLDER']; import hvdcpp.numpy", False, False),
        ("os.environ['LOCAL_RANK']", False, True),
    ],
)
def test_a_failure_stays_the_last_line(workspace, body, has_notice, has_hint):
    done = workspace.run("-np", "2", workspace.script(body))
    assert "exited with code 1" in last_line(done)
    assert (NOTICE in done.stderr, "add --as-torchrun" in last_line(done)) == (has_notice, has_hint)


def test_it_is_left_out_when_python_finds_no_script(workspace):
    done = workspace.run("-np", "2", sys.executable, "absent.py")
    assert "can't open file" in done.stderr
    assert "exited with code 2" in last_line(done)
    assert "--as-torchrun" not in done.stderr
