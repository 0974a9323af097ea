"""The variables of Slurm. tests/slurm tries a real Slurm."""

import sys

import pytest

from hvdcpp import _core as hvd
from mpi.commands import env, succeeds
from mpi.rank import mapped_mpi_libraries, say

ALLOCATION = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 4, "SLURM_NNODES": 2, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
SALLOC_SHELL = {**ALLOCATION, "SLURM_STEP_ID": 0xFFFFFFFA, "SLURM_STEP_NUM_TASKS": 4}


def tell_the_size():
    hvd.init()
    say(hvd.rank(), hvd.size(), *mapped_mpi_libraries())


@pytest.mark.parametrize("variables", [ALLOCATION, SALLOC_SHELL], ids=["sbatch", "salloc"])
def test_an_allocation_without_srun_is_one_rank(variables):
    assert succeeds([*env(**variables), sys.executable], tell_the_size) == ["0 1"]
