"""--output-filename and timestamps."""

import re

import pytest

from hvdcpp._launcher.supervision.logs import LogDirectory
from launcher.harness import only_line, sorted_lines
from support import mpi

TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "


@pytest.mark.parametrize("backend", ["shm", "mpi"])
def test_each_rank_keeps_its_own_bytes_though_the_job_fails(workspace, backend):
    logs = workspace.directory / "my logs"
    (logs / "rank.0").mkdir(parents=True)
    (logs / "rank.0" / "stdout").write_text("of an earlier job\n")
    script = workspace.script("""
        os.write(1, b"out %d\\n\\xff unfinished" % rank)
        os.write(2, b"err %d\\n" % rank)
        meet()
        sys.exit(rank)
    """)
    flags = ["-np", "2", "--backend", backend, "--output-filename", "my logs"]
    done = workspace.run(*flags, script, env=mpi.environment("mpich"))
    assert done.returncode == 1
    for rank in range(2):
        assert f"[{rank}] out {rank}\n" in done.stdout
        assert (logs / f"rank.{rank}" / "stdout").read_bytes() == b"out %d\n\xff unfinished" % rank
        assert (logs / f"rank.{rank}" / "stderr").read_text() == f"err {rank}\n"


@pytest.mark.parametrize(("size", "first", "last"), [(1, "0", "0"), (10, "0", "9"), (11, "00", "10")])
def test_the_folders_sort_by_rank(tmp_path, size, first, last):
    folders = LogDirectory(str(tmp_path)).prepare(size)
    assert (folders[0], folders[-1]) == (f"{tmp_path}/rank.{first}", f"{tmp_path}/rank.{last}")


def test_ranks_that_start_again_keep_their_earlier_lines(tmp_path):
    logs = LogDirectory(str(tmp_path))
    logs.prepare(2)
    (tmp_path / "rank.0" / "stdout").write_text("before")
    logs.prepare(1)
    assert (tmp_path / "rank.0" / "stdout").read_text() == "before"


def test_every_line_gets_the_time(workspace):
    script = workspace.script("print('a', end=''); time.sleep(0.05); print('b\\n\\nc')")
    done = workspace.run("-np", "1", "-prefix-timestamp", "--output-filename", "logs", script)
    assert re.fullmatch(rf"{TIME}\[0\] ab\n{TIME}\[0\] \n{TIME}\[0\] c\n", done.stdout)
    assert re.fullmatch(
        f"{TIME}ab\n{TIME}\n{TIME}c\n", (workspace.directory / "logs/rank.0/stdout").read_text()
    )


def test_a_folder_that_cannot_be_made_stops_the_start(workspace):
    (workspace.directory / "logs").touch()
    assert "cannot write 'logs/rank.0'" in only_line(
        workspace.run("-np", "1", "--output-filename", "logs", "true")
    )


def test_a_full_disk_ends_the_log_and_not_the_job(workspace):
    (workspace.directory / "logs" / "rank.0").mkdir(parents=True)
    (workspace.directory / "logs" / "rank.0" / "stdout").symlink_to("/dev/full")
    done = workspace.run("-np", "1", "--output-filename", "logs", "sh", "-c", "echo a; sleep 0.05; echo b")
    assert sorted_lines(done) == ["[0] a", "[0] b"]
    assert done.stderr.count("No space left on device") == 1
