"""A job is closed to other users and other jobs. Each probe also runs as the job's own user, and works."""

import pytest

from faults.jobs import everywhere, run, said
from support.setups import mpi_alone, shared_memory, two_hosts

pytestmark = pytest.mark.root
NOBODY = 65534


def test_another_user_cannot_take_a_ranks_place(tmp_path):
    outcome = run(shared_memory(2), "claim_rank_one_as", NOBODY, tmp_path)
    assert said(outcome) == ["sum 2", "sum 2", f"user {NOBODY}: was turned away"]


def test_the_jobs_own_user_could(tmp_path):
    assert "user 0: got the memory" in said(run(shared_memory(2), "claim_rank_one_as", 0, tmp_path))


@everywhere("openmpi")
def test_another_user_can_read_neither_a_rank_nor_what_it_shares(setup):
    outcome = run(setup, "let_others_read_this_rank")
    assert said(outcome) == ["user 0: reads all"] * 3 + [f"user {NOBODY}: reads 0"] * 3


@pytest.mark.parametrize(
    "setup", [shared_memory(2), mpi_alone("mpich", 2), two_hosts("openmpi", 1, 1)], ids=str
)
def test_two_jobs_that_start_together_never_meet(setup, tmp_path):
    twice = ["sh", "-c", '"$@" 0 & "$@" 1 && wait $!', "sh"]
    outcome = run(setup, "arrive_crosswise", tmp_path, wrapper=twice)
    assert (outcome.exit_code, said(outcome)) == (0, ["job 0 sums to 20"] * 2 + ["job 1 sums to 22"] * 2)
