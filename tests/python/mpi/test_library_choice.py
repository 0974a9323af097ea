"""HVDCPP_MPI_LIBRARY, libraries that do not suit the launcher, and `hvdrun --check-build`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hvdcpp import _core as hvd
from mpi.commands import TIME_LIMIT, either_abi, env, every_mpi, fails, library, mpirun, succeeds
from mpi.rank import mapped_mpi_libraries, say, total
from support import mpi


def tell_the_library():
    hvd.init()
    say(total(1), *mapped_mpi_libraries())


def test_the_variable_overrides_the_launchers_library(tmp_path):
    copy = shutil.copytree(mpi.prefix("mpich") / "lib", tmp_path / "lib", copy_function=shutil.copy)
    command = mpirun("mpich", 2, HVDCPP_BACKEND="mpi", HVDCPP_MPI_LIBRARY=copy / "libmpi.so.12")
    assert succeeds(command, tell_the_library) == [f"2 {copy}/libmpi.so.12"] * 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("/no/such/libmpi.so", "cannot load HVDCPP_MPI_LIBRARY: /no/such/libmpi.so"),
        ("libm.so.6", "libm.so.6.* is no MPI library.*HVDCPP_MPI_LIBRARY"),
    ],
    ids=["missing", "other"],
)
def test_a_file_that_is_no_usable_mpi_is_named(name, message):
    command = mpirun("mpich", 2, HVDCPP_BACKEND="mpi", HVDCPP_MPI_LIBRARY=name)
    assert re.search(message, fails(command, tell_the_library))


@pytest.mark.parametrize(
    ("kind", "name", "other"), [("openmpi", "Open MPI", "mpich"), ("mpich", "MPICH", "openmpi")]
)
def test_the_wrong_kind_of_mpi_is_refused_before_it_starts(kind, name, other):
    output = fails(mpirun(kind, 2, HVDCPP_BACKEND="mpi", HVDCPP_MPI_LIBRARY=library(other)), tell_the_library)
    assert re.search(f"launcher of {name}, but the MPI library is .*{re.escape(library(other))}", output)


@either_abi
def test_a_world_that_differs_from_the_launchers_is_an_error(kind):
    step = env(
        SLURM_JOB_ID=1, SLURM_STEP_ID=0, SLURM_STEP_NUM_NODES=2, SLURM_STEP_NUM_TASKS=4, SLURM_PROCID=3
    )
    output = fails([*step, *env(HVDCPP_MPI_LIBRARY=library(kind)), sys.executable], tell_the_library)
    seen = f"{re.escape(library(kind))}.* sees it as rank 0 of 1"
    assert re.search(f"srun started this process as rank 3 of 4, but .*{seen}.*--mpi=", output)


def check_build(*folders, python=sys.executable, **variables):
    """The report's rows by name, with only these folders on PATH."""
    variables["PATH"] = os.pathsep.join(map(str, folders))
    variables.setdefault("PYTHONPATH", str(Path(hvd.__file__).parents[2]))
    report = subprocess.check_output(
        [python, "-m", "hvdcpp._launcher", "--check-build"],
        env=variables,
        text=True,
        timeout=TIME_LIMIT,
    )
    rows = re.findall(r"^\[(.)\] (.+?)  +(.*)", report, re.MULTILINE)
    return {name: (mark == "X", detail) for mark, name, detail in rows}


@every_mpi
def test_check_build_names_the_library_of_the_first_mpirun(kind):
    rows = check_build(*(mpi.prefix(each) / "bin" for each in (kind, *mpi.KINDS)))
    assert rows["MPI"][0]
    assert library(kind) in rows["MPI"][1]
    assert str(mpi.prefix(kind)) in rows["MPI launcher"][1]


def test_check_build_finds_the_mpi_beside_a_python_that_is_not_on_path(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").symlink_to(Path(sys.executable).resolve())
    (tmp_path / "bin" / "mpirun").symlink_to(mpi.prefix("mpich") / "bin" / "mpirun")
    rows = check_build(tmp_path, python=tmp_path / "bin" / "python")
    assert rows["MPI launcher"][0]
    assert library("mpich") in rows["MPI"][1]


def test_check_build_finds_the_mpi_of_the_prefix_that_hvdcpp_is_installed_in(tmp_path):
    """As after `pip install --user . mpich`: neither PATH nor the interpreter leads there."""
    prefix = tmp_path / "user"
    packages = prefix / "lib" / "python3.11" / "site-packages"
    packages.mkdir(parents=True)
    for name in ("hvdcpp", "packaging"):
        (packages / name).symlink_to(Path(hvd.__file__).parents[2] / name)
    (prefix / "bin").symlink_to(mpi.prefix("mpich") / "bin")
    for name in ("libmpi.so.12", "mpich"):
        (prefix / "lib" / name).symlink_to(mpi.prefix("mpich") / "lib" / name)
    (tmp_path / "python").symlink_to(Path(sys.executable).resolve())
    rows = check_build(tmp_path, python=tmp_path / "python", PYTHONPATH=str(packages))
    assert f"{prefix}/lib/libmpi.so.12" in rows["MPI"][1]
    assert f"{prefix}/bin/mpirun" in rows["MPI launcher"][1]


def test_check_build_says_how_to_get_a_missing_mpi(tmp_path):
    (tmp_path / "python").symlink_to(Path(sys.executable).resolve())
    # These come before any MPI that the system has, and cannot be loaded.
    for soname in ("libmpi.so.40", "libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12"):
        (tmp_path / soname).touch()
    rows = check_build(tmp_path, python=tmp_path / "python", LD_LIBRARY_PATH=str(tmp_path))
    assert rows["shared memory"][0]
    for name in ("MPI", "MPI launcher"):
        assert not rows[name][0]
        assert "pip install mpich" in rows[name][1]
    assert "libmpi.so.40" in rows["MPI"][1]
