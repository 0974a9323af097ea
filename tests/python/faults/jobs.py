"""Runs the programs of ranks.py in each kind of place."""

import sys

import pytest

from support.contained import run_contained
from support.setups import mpi_alone, shared_memory, two_hosts


def everywhere(mpi_kind):
    """Tests take turns with the two MPIs, which the stress test mixes freely."""
    setups = [shared_memory(3), mpi_alone(mpi_kind, 3), two_hosts("openmpi", 1, 2)]
    return pytest.mark.parametrize("setup", setups, ids=str)


def run(setup, program, *arguments, flags=(), **options):
    # A job that ended only when its grace period ran out would count as hung.
    outcome = run_contained(
        setup,
        ["--grace-period", 1000, *flags, sys.executable, "-m", "faults.ranks", program, *arguments],
        **options,
    )
    print(outcome)  # pytest shows it when the test fails.
    assert outcome.exit_code is not None, "the job hung"
    assert outcome.leftovers == []
    return outcome


def said(outcome):
    """The ranks' lines without their tags, sorted."""
    lines = (line.partition(" ")[2] for line in outcome.stdout.splitlines())
    return sorted(line for line in lines if not line.startswith("fault at"))
