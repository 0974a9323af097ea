"""The ways of starting ranks on which every shared test runs."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pytest

from support import gpus, mpi


@dataclass(frozen=True)
class Setup:
    name: str
    ranks: int
    prefix: Sequence[str] = ()
    flags: Sequence[str] = ()
    mpi_kind: str | None = None
    # Only then do the last bits of an inexact sum follow from its terms alone.
    sums_in_rank_order: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def environment(self) -> Mapping[str, str]:
        return {} if self.mpi_kind is None else mpi.environment(self.mpi_kind)

    @property
    def launcher(self) -> list[str]:
        """The words that go before the command of a rank."""
        return [*self.prefix, sys.executable, "-m", "hvdcpp._launcher", "-np", str(self.ranks), *self.flags]


def shared_memory(ranks: int) -> Setup:
    return Setup(f"shm-{ranks}", ranks, sums_in_rank_order=True)


def mpi_alone(kind: str, ranks: int) -> Setup:
    flags = ["--backend", "mpi"]
    return Setup(f"{kind}-{ranks}", ranks, flags=flags, mpi_kind=kind, sums_in_rank_order=True)


def two_hosts(kind: str, first: int, second: int) -> Setup:
    return Setup(
        f"hosts-{first}+{second}",
        first + second,
        prefix=[str(mpi.WITH_HOSTS), "2", "--"],
        flags=["-H", f"host1:{first},host2:{second}"],
        mpi_kind=kind,
    )


def without_torch(setup: Setup) -> Setup:
    """The same, with ranks that import hvdcpp.numpy, and not torch."""
    return replace(setup, prefix=[*setup.prefix, "env", "HVDCPP_TEST_ADAPTER=numpy"])


# Rows that sum in rank order come first: pytest may group tests by the index of a row, in subsets too.
SETUPS = [
    shared_memory(2),
    shared_memory(3),
    mpi_alone("openmpi", 3),
    mpi_alone("mpich", 2),
    two_hosts("openmpi", 2, 1),
]

# In their place, for TensorFlow, Keras, JAX and MXNet. A test's body imports its framework.
FRAMEWORK_SETUPS = [without_torch(shared_memory(2)), without_torch(mpi_alone("mpich", 2))]

# In their place, when HVDCPP_TEST_DEVICE is set.
DEVICE_SETUPS = {
    "emulated": [Setup("emulated-3", 3), two_hosts("openmpi", 2, 1)],
    "cuda": [Setup("cuda-2", 2)],
}
if gpus.IDS:  # tools/test-gpu has as many ranks on the emulation as on GPUs.
    DEVICE_SETUPS["emulated"] = [Setup("emulated-2", 2)]

needs_rank_order = pytest.mark.parametrize(
    "job", [setup for setup in SETUPS if setup.sums_in_rank_order], ids=str, indirect=True
)
