"""A job that goes wrong ends by itself, says who caused it, and leaves nothing.

The long form of the stress test measures how soon it ends.
"""

import re

import pytest

from faults.jobs import everywhere, run, said
from support import faults
from support.setups import mpi_alone, shared_memory, two_hosts

pytestmark = pytest.mark.root


@everywhere("openmpi")
@pytest.mark.parametrize("fault", ["killed", "crashes", "raises"])
def test_a_failed_rank_is_named_last_and_no_survivor_is(setup, fault):
    outcome = run(setup, "lose_the_last_rank", fault)
    *_, evidence, summary = ["", *outcome.stderr.splitlines()]
    assert faults.is_explained(fault, 2, outcome.exit_code, summary, across_hosts=bool(setup.prefix))
    assert ("on host2" in summary) == bool(setup.prefix)
    assert fault != "raises" or evidence == "[2] RuntimeError: a bad shard"


@pytest.mark.parametrize("kind", ["thread", "child"])
def test_a_rank_that_raises_ends_the_job_although_python_waits_for_its_helper(kind):
    outcome = run(shared_memory(3), "raise_beside", kind)
    *_, evidence, summary = outcome.stderr.splitlines()
    assert (outcome.exit_code, evidence) == (1, "[2] RuntimeError: a bad shard")
    assert summary.startswith("hvdrun: rank 2 ")


def test_a_thread_may_outlive_a_main_thread_that_returns():
    outcome = run(shared_memory(2), "train_on_after_the_main_thread")
    assert (outcome.exit_code, said(outcome)) == (0, ["sum 2"] * 2)


@everywhere("mpich")
def test_a_rank_that_returns_early_is_named_with_the_awaited_tensor(setup):
    outcome = run(setup, "lose_the_last_rank", "returns")
    *_, evidence, summary = outcome.stderr.splitlines()
    assert re.search(r"'loss'.*rank 2 has left.*join\(\)", evidence)
    assert faults.is_explained("returns", 2, outcome.exit_code, summary, across_hosts=bool(setup.prefix))


@everywhere("openmpi")
def test_a_rank_that_never_reaches_init_is_named(setup):
    outcome = run(setup, "skip_init", 1)
    assert re.match(r"hvdrun: rank 1 on \S+ did not reach init\(\)", outcome.stderr.splitlines()[-1])
    assert outcome.exit_code == 1


@everywhere("mpich")
def test_ctrl_c_raises_in_a_blocked_collective_and_ends_all(setup):
    outcome = run(setup, "press_ctrl_c_in_a_collective")
    assert (outcome.exit_code, said(outcome)) == (130, ["interrupted"] * 2)


@everywhere("openmpi")
def test_after_sigterm_the_ranks_can_still_save_together(setup):
    outcome = run(setup, "save_at_sigterm")
    assert (outcome.exit_code, said(outcome)) == (143, ["saved by 3"] * 3)


@pytest.mark.parametrize(
    "setup",
    [
        shared_memory(3),
        *(
            pytest.param(s, marks=pytest.mark.slow)
            for s in (mpi_alone("mpich", 3), two_hosts("openmpi", 1, 2))
        ),
    ],
    ids=str,
)
def test_memory_stays_flat_over_100_000_fresh_names(setup):
    outcome = run(setup, "use_fresh_names", time_limit=120)
    kilobytes = [int(line.split()[-1]) for line in said(outcome)]
    assert (outcome.exit_code, len(kilobytes)) == (0, 3)
    # The smallest leak, one allocation for each name, would come to 300 in each stretch of 10,000.
    assert max(kilobytes) < 150
