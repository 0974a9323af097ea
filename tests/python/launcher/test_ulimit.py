"""A failure that a limit of `ulimit` has caused names that limit."""

import sys

import pytest

from launcher.harness import last_line, sorted_lines

ON_FILES = "`ulimit -f` limits a file to 8 KiB, so raise that limit"
ON_MEMORY = "`ulimit -v` limits a process to 100 MiB of memory, so raise that limit"


def limited(limit):
    return ["bash", "-c", f'ulimit {limit}; exec "$@"', "bash"]


@pytest.mark.parametrize(
    ("limit", "command", "exit_code", "ending"),
    [
        ("-f 8", ["truncate", "-s", "1M", "big"], 153, f"was killed by SIGXFSZ; {ON_FILES}"),
        ("-f 8", [sys.executable, "-c", "open('big', 'wb').write(bytes(99999))"], 1, f"code 1; {ON_FILES}"),
        ("-f 8", ["false"], 1, "code 1 (note that `ulimit -f` limits a file to 8 KiB)"),
        ("-v 102400", [sys.executable, "-c", "bytearray(1 << 30)"], 1, f"code 1; {ON_MEMORY}"),
        ("-v 102400", ["false"], 1, "exited with code 1"),
        ("-c 0", [sys.executable, "-c", "raise MemoryError"], 1, "exited with code 1"),
    ],
    ids=["signal", "file", "maybe file", "memory", "not memory", "no limit"],
)
def test_the_verdict_names_the_ranks_own_limit(workspace, limit, command, exit_code, ending):
    done = workspace.run("-np", "1", *limited(limit), *command)
    assert done.returncode == exit_code
    assert last_line(done).endswith(ending)


def test_a_log_that_reaches_the_limit_ends_and_the_job_goes_on(workspace):
    done = workspace.run("-np", "1", "--output-filename", "logs", "seq", "9999", prefix=limited("-f 8"))
    assert len(sorted_lines(done)) == 9999
    assert last_line(done).endswith(f"(File too large; {ON_FILES}); that log ends here")


def test_hvdruns_own_output_reaches_the_limit(workspace):
    with open(workspace.directory / "output", "wb") as output:
        done = workspace.run("-np", "1", "yes", prefix=limited("-f 8"), stdout=output)
    assert done.returncode == 153
    assert last_line(done) == f"hvdrun: cannot write the job's output: File too large; {ON_FILES}"


def test_hvdrun_needs_little_address_space(workspace):
    assert len(sorted_lines(workspace.run("-np", "8", "echo", "a", prefix=limited("-v 102400")))) == 8


@pytest.mark.slow
def test_hvdrun_names_the_limit_when_it_runs_out_of_memory_itself(workspace):
    done = workspace.run("-np", "3", "cat", "/dev/zero", prefix=limited("-v 102400"))
    assert (done.returncode, last_line(done)) == (1, f"hvdrun: ran out of memory; {ON_MEMORY}")
    assert workspace.processes() == []
