"""The quick form of the stress test. `python -m stress` is the long one."""

import dataclasses
import itertools
import sys

import pytest

from stress.judge import find_complaints, run_seed
from stress.scenario import scenario_for
from support.contained import run_contained
from support.setups import shared_memory, two_hosts

# The place and the fault of each job.
KINDS = [
    ("shm", None),
    ("shm", "killed"),
    ("shm", "deadlock"),
    ("shm", "ctrl-c"),
    ("openmpi", None),
    ("mpich", "crashes"),
    ("hosts", None),
]


def first_seed(place, fault):
    for seed in itertools.count():
        scenario = scenario_for(seed)
        kind = (scenario.place, scenario.fault and scenario.fault.kind)
        if kind == (place, fault) and len(scenario.phases) > 8 and (fault or scenario.most_threads > 1):
            return seed
    return None


@pytest.mark.parametrize("seed", [first_seed(*kind) for kind in KINDS])
@pytest.mark.root
def test_a_random_job_is_right_and_leaves_nothing(seed):
    verdict = run_seed(seed)
    if verdict.complaints:
        pytest.fail(str(verdict), pytrace=False)


@pytest.mark.root
def test_a_wrong_result_and_leftovers_on_any_host_would_be_noticed():
    seed = first_seed("shm", None)
    scenario = scenario_for(seed)
    sabotage = "import stress.rank as r, stress.calls as c; c.OPS.update(min=4, max=3); r.main()"
    outcome = run_contained(shared_memory(scenario.size), [sys.executable, "-c", sabotage, seed])
    assert "a wrong result" in find_complaints(scenario, outcome)[0]
    assert "it hung" in find_complaints(scenario, dataclasses.replace(outcome, exit_code=None))[-1]

    litter = ["sh", "-c", 'touch /dev/shm/litter; ssh host2 "sleep 99 >&- 2>&- &"']
    outcome = run_contained(two_hosts("openmpi", 1, 1), [], wrapper=litter)
    assert outcome.leftovers == ["host1: /dev/shm/litter", "host2: sleep 99 "]
