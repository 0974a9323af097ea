"""Runs the job of one seed under hvdrun, and finds fault with its outcome."""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

from stress.scenario import Fault, Scenario, scenario_for
from support import faults, setups
from support.contained import Outcome, run_contained

TIME_LIMIT = 45
# This only tells a hang from a busy machine. The long form prints the times, which should be within 2 s.
MOST_SECONDS_AFTER_FAULT = 30
# What a rank may be told once another has gone.
_LOSS = re.compile(r"HorovodInternalError: .*(has been shut down|ended during init)")


class Verdict(NamedTuple):
    seed: int
    scenario: Scenario
    outcome: Outcome
    complaints: list[str]

    def __str__(self) -> str:
        scenario = self.scenario
        return "\n".join(
            [
                f"seed {self.seed} failed: {scenario.size} ranks on {scenario.place}, {scenario.fault}",
                *(f"  {complaint}" for complaint in self.complaints),
                str(self.outcome),
                f"Repeat it with: PYTHONPATH=tests/python python -m stress --seed {self.seed} --jobs 1",
            ]
        )


def _setup_of(scenario: Scenario) -> setups.Setup:
    if scenario.place == "shm":
        return setups.shared_memory(scenario.size)
    if scenario.place == "hosts":
        first = len(scenario.phases) % (scenario.size - 1) + 1
        return setups.two_hosts("openmpi", first, scenario.size - first)
    return setups.mpi_alone(scenario.place, scenario.size)


def _is_expected(error: str, fault: Fault | None) -> bool:
    if fault is None:
        return False
    own = {"raises": "a bad shard", "deadlock": "deadlock"}.get(fault.kind)
    return bool(_LOSS.match(error)) or (own is not None and own in error.lower())


def _check_ending(scenario: Scenario, outcome: Outcome) -> str | None:
    fault = scenario.fault
    if outcome.exit_code is None:
        return f"it hung: hvdrun still ran after {TIME_LIMIT} s"
    if fault is None:
        finished = outcome.stdout.count("finished") == scenario.size and outcome.exit_code == 0
        return None if finished else "it did not finish"
    seconds = outcome.seconds_since_fault()
    if seconds is None:
        return "it ended before its fault"
    if seconds > MOST_SECONDS_AFTER_FAULT:
        return f"it ended only {seconds:.1f} s after its fault"
    if fault.kind == "deadlock":
        is_named = outcome.exit_code != 0 and "a call that no other rank makes" in outcome.stderr
        return None if is_named else "the deadlock was not explained"
    last_line = outcome.stderr.rstrip().rpartition("\n")[2]
    if not faults.is_explained(
        fault.kind, fault.rank, outcome.exit_code, last_line, scenario.place == "hosts"
    ):
        return "hvdrun's last line or its exit code blames something else"
    return None


def find_complaints(scenario: Scenario, outcome: Outcome) -> list[str]:
    errors = re.findall(r"^\[\d+\] +error: (.*)", outcome.stdout, re.MULTILINE)
    complaints = [error for error in errors if not _is_expected(error, scenario.fault)]
    complaints += filter(None, [_check_ending(scenario, outcome)])
    return complaints + [f"left behind on {leftover}" for leftover in outcome.leftovers]


def run_seed(seed: int) -> Verdict:
    scenario = scenario_for(seed)
    words = [sys.executable, "-m", "stress.rank", seed]
    outcome = run_contained(_setup_of(scenario), words, scenario.variables, TIME_LIMIT)
    return Verdict(seed, scenario, outcome, find_complaints(scenario, outcome))
