"""`--stdin-rank`, and what a rank without input is told."""

import os
import pty
import subprocess

import pytest

from launcher.harness import MPI_KINDS, finish, last_line, read_until, sorted_lines
from support import mpi

DEBUGGED = """
    from hvdcpp import _core
    _core.init()
    breakpoint()
    _core.barrier()
    print("done")
"""


def debug_rank_1(workspace, *flags, **options):
    terminal, device = pty.openpty()
    script = workspace.script(DEBUGGED)
    job = workspace.start("--stdin-rank", "1", *flags, script, stdin=device, stdout=device, **options)
    read_until(terminal, b"[1] (Pdb) ")
    os.write(terminal, b"p rank + 41\n")
    read_until(terminal, b"42\r\n")
    os.write(terminal, b"continue\n")
    read_until(terminal, b"[0] done")
    done = finish(job)
    os.close(terminal)
    os.close(device)
    assert done.returncode == 0
    assert "[0] hvdcpp: this rank skips the breakpoint at " in done.stderr


def test_the_chosen_rank_stops_at_a_breakpoint_and_the_others_wait(workspace):
    debug_rank_1(workspace, "-np", "2")


@pytest.mark.root
@pytest.mark.parametrize("kind", MPI_KINDS)
def test_the_chosen_rank_may_be_on_another_host(workspace, kind):
    debug_rank_1(
        workspace, "-H", "host1,host2", prefix=[mpi.WITH_HOSTS, "2", "--"], env=mpi.environment(kind)
    )


@pytest.mark.slow
def test_input_after_a_restart_goes_to_the_new_rank(workspace):
    script = workspace.script("""
        if os.environ["HVDCPP_RESTARTS"] == "0":
            sys.exit(1)
        meet()
        print(input())
    """)
    flags = ["-np", "1", "--min-np", "1", "--mpi"]
    job = workspace.start(*flags, script, stdin=subprocess.PIPE, env=mpi.environment("mpich"))
    workspace.await_meeting(1)
    assert sorted_lines(finish(job, b"a\n")) == ["[0] a"]


def test_only_the_chosen_rank_reads(workspace):
    assert sorted_lines(workspace.run("-np", "3", "--stdin-rank", "2", "cat", input=b"a\n")) == ["[2] a"]


@pytest.mark.parametrize(("flags", "start_timeout"), [([], "86400"), (["--start-timeout", "77"], "77")])
def test_the_time_limits_are_lifted_unless_the_user_has_set_them(workspace, flags, start_timeout):
    names = ["HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "HOROVOD_START_TIMEOUT"]
    done = workspace.run("-np", "1", "--stdin-rank", "0", *flags, "printenv", *names)
    assert sorted_lines(done) == ["[0] 0", f"[0] {start_timeout}"]


@pytest.mark.parametrize(("rank", "call"), [(1, "breakpoint()"), (1, "input()"), (0, "breakpoint()")])
def test_a_rank_that_fails_for_want_of_input_is_told_of_the_flag(workspace, rank, call):
    done = workspace.run("-np", "2", workspace.script(f"if rank == {rank}:\n    {call}\n    print('on')"))
    assert done.returncode == 1
    assert last_line(done).endswith("so add --stdin-rank 1" if rank else "exited with code 1")
