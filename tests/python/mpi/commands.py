"""Commands that start ranks, for `support.script.run_script`."""

import sys

import pytest

from support import mpi
from support.script import run_script

TIME_LIMIT = 120

every_mpi = pytest.mark.parametrize("kind", mpi.KINDS)
either_abi = pytest.mark.parametrize("kind", ["openmpi", "mpich"])

# What any user of Open MPI needs to run as root, or on a machine with few cores.
_OPEN_MPI_PERMISSIONS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": "slot:OVERSUBSCRIBE",
}


def library(kind):
    return str(mpi.prefix(kind) / "lib" / ("libmpi.so.12" if kind in mpi.HYDRA_KINDS else "libmpi.so.40"))


def env(**variables):
    return ["env", *(f"{name}={value}" for name, value in variables.items())]


def on_hosts(count):
    return [str(mpi.WITH_HOSTS), str(count), "--"]


def mpirun(kind, ranks, *flags, **variables):
    """That MPI's own launcher, which is not put on PATH. The variables are set for the ranks alone."""
    program = str(mpi.prefix(kind) / "bin" / "mpirun")
    forwarding = [] if kind in mpi.HYDRA_KINDS else ["-x", "PYTHONPATH", "-x", "OMP_NUM_THREADS"]
    start = [*env(**_OPEN_MPI_PERMISSIONS), program, "-n", str(ranks), *forwarding, *flags]
    return [*start, *env(**variables), sys.executable]


def hvdrun(kind, *flags, **variables):
    launcher = [sys.executable, "-m", "hvdcpp._launcher", *flags]
    return [*env(PATH=mpi.environment(kind)["PATH"], **variables), *launcher, sys.executable]


def two_hosts(kind):
    return [*on_hosts(2), *hvdrun(kind, "-H", "host1:2,host2:2")]


def succeeds(command, main, *args):
    """The sorted lines of a job's output, the launcher's own included."""
    finished = run_script(command, main, *args, time_limit=TIME_LIMIT)
    assert finished.exit_code == 0
    # Open MPI says this whenever the ssh that it starts wins a harmless race.
    return sorted(line for line in finished.output.splitlines() if "Warning: setpgid(" not in line)


def fails(command, main, *args):
    """The output of a job that must end in failure."""
    finished = run_script(command, main, *args, time_limit=TIME_LIMIT)
    assert finished.exit_code != 0
    return finished.output


def scheduled(places, **variables):
    """Ranks that get only RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. See support/scheduler.py."""
    hosts = {place for place in places.split(",") if place.startswith("host")}
    variables = {"HVDCPP_MPI_LIBRARY": library("mpich"), "HOROVOD_START_TIMEOUT": TIME_LIMIT, **variables}
    scheduler = [sys.executable, "-m", "support.scheduler", places]
    return [*(on_hosts(len(hosts)) if hosts else []), *env(**variables), *scheduler]
