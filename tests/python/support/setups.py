"""The ways of starting ranks on which every shared test runs."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pytest


@dataclass(frozen=True)
class Setup:
    name: str
    ranks: int
    prefix: Sequence[str] = ()
    flags: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    # Only then do the last bits of an inexact sum follow from its terms alone.
    sums_in_rank_order: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def launcher(self) -> list[str]:
        """The words that go before the command of a rank."""
        return [*self.prefix, sys.executable, "-m", "hvdcpp._launcher", "-np", str(self.ranks), *self.flags]


def shared_memory(ranks: int) -> Setup:
    return Setup(f"shm-{ranks}", ranks, sums_in_rank_order=True)


# Rows that sum in rank order come first: pytest may group tests by the index of a row, in subsets too.
SETUPS = [
    shared_memory(2),
    shared_memory(3),
]

needs_rank_order = pytest.mark.parametrize(
    "job", [setup for setup in SETUPS if setup.sums_in_rank_order], ids=str, indirect=True
)
