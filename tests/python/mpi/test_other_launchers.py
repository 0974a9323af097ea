"""The variables of Slurm and torchrun. tests/slurm tries a real Slurm."""

import sys

import pytest

from hvdcpp import _core as hvd
from mpi.commands import env, fails, succeeds
from mpi.rank import mapped_mpi_libraries, say

ALLOCATION = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 4, "SLURM_NNODES": 2, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
SALLOC_SHELL = {**ALLOCATION, "SLURM_STEP_ID": 0xFFFFFFFA, "SLURM_STEP_NUM_TASKS": 4}


def tell_the_size():
    hvd.init()
    say(hvd.rank(), hvd.size(), *mapped_mpi_libraries())


@pytest.mark.parametrize("variables", [ALLOCATION, SALLOC_SHELL], ids=["sbatch", "salloc"])
def test_an_allocation_without_srun_is_one_rank(variables):
    assert succeeds([*env(**variables), sys.executable], tell_the_size) == ["0 1"]


def test_torchrun_over_several_hosts_says_what_to_use():
    variables = env(TORCHELASTIC_RUN_ID="none", RANK=2, WORLD_SIZE=4, LOCAL_RANK=0, LOCAL_WORLD_SIZE=2)
    output = fails([*variables, sys.executable], tell_the_size)
    assert "torchrun cannot start MPI, which hvdcpp needs between hosts. Use hvdrun" in output
