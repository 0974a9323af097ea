"""How MPI is initialised: its thread level, Cray's variable and the standard ABI."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from mpi.commands import either_abi, fails, hvdrun, library, mpirun, succeeds
from mpi.rank import say, total
from support import mpi

# Cray's library cannot be had, so this stands in front of MPICH and does what its users report.
LIKE_CRAY = """
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
extern "C" int PMPI_Init_thread(int*, char***, int, int*);
extern "C" { int has_gpu_support; }
extern "C" int MPI_Init_thread(int* argc, char*** argv, int required, int* provided) {
  has_gpu_support = strcmp(getenv("MPICH_GPU_SUPPORT_ENABLED"), "1") == 0;
  if (has_gpu_support && !dlopen("libmpi_gtl_cuda.so.0", RTLD_NOW | RTLD_NOLOAD)) abort();
  return PMPI_Init_thread(argc, argv, required, provided);
}
"""


def tell_the_thread_level():
    before = hvd.mpi_threads_supported()
    hvd.init()
    after = hvd.mpi_threads_supported()
    from mpi4py import MPI

    say(total(1), before, after, MPI.Query_thread() == MPI.THREAD_SERIALIZED)


@either_abi
def test_threads_can_be_disabled(kind):
    command = hvdrun(kind, "-np", "2", "--mpi", "--mpi-threads-disable", MPI4PY_LIBMPI=library(kind))
    assert succeeds(command, tell_the_thread_level) == [f"[{rank}] 2 False False True" for rank in range(2)]


def start_mpi_without_threads():
    import mpi4py

    mpi4py.rc.thread_level = "serialized"
    from mpi4py import MPI  # noqa: F401

    tell_the_thread_level()


def test_an_applications_mpi_without_threads_needs_the_variable():
    variables = {"HVDCPP_BACKEND": "mpi", "MPI4PY_LIBMPI": library("mpich")}
    assert "HOROVOD_MPI_THREADS_DISABLE=1" in fails(
        mpirun("mpich", 2, **variables), start_mpi_without_threads
    )
    command = mpirun("mpich", 2, HOROVOD_MPI_THREADS_DISABLE=1, **variables)
    assert succeeds(command, start_mpi_without_threads) == ["2 False False True"] * 2


def compile_library(path, source, *flags):
    command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path]
    subprocess.run([*command, "-x", "c++", "-", "-x", "none", *flags], input=source.encode(), check=True)


def tell_the_gpu_support(gtl):
    import ctypes

    if gtl:
        ctypes.CDLL(gtl)
    hvd.init()
    process = ctypes.CDLL(None)
    process.getenv.restype = ctypes.c_char_p
    variable = process.getenv(b"MPICH_GPU_SUPPORT_ENABLED").decode()
    say(total(1), ctypes.c_int.in_dll(process, "has_gpu_support").value, variable)


def test_crays_gpu_support_is_off_unless_its_library_is_loaded(tmp_path):
    cray, gtl = tmp_path / "libmpi_cray.so.12", tmp_path / "libmpi_gtl_cuda.so.0"
    compile_library(cray, LIKE_CRAY, library("mpich"), f"-Wl,-rpath,{mpi.prefix('mpich') / 'lib'}")
    compile_library(gtl, "")
    command = mpirun("mpich", 2, HVDCPP_BACKEND="mpi", HVDCPP_MPI_LIBRARY=cray, MPICH_GPU_SUPPORT_ENABLED=1)
    assert succeeds(command, tell_the_gpu_support, None) == ["2 0 1"] * 2
    assert succeeds(command, tell_the_gpu_support, str(gtl)) == ["2 1 1"] * 2


def use_the_standard_abi(loaded_first):
    import ctypes

    if loaded_first:
        ctypes.CDLL(loaded_first)
    hvd.init(comm=[1, 0])
    ramp = np.arange(100_000, dtype="float32")
    np.testing.assert_array_equal(hvd.allreduce(ramp, op=hvd.Sum), 2 * ramp)
    mapped = {Path(word).name for word in Path("/proc/self/maps").read_text().split() if "/libmpi" in word}
    say(hvd.rank(), hvd.allgather(np.array([hvd.rank()])), hvd.mpi_threads_supported(), *mapped)


@pytest.mark.parametrize(("kind", "is_named"), [("mpich", True), ("mpich", False), ("intel", True)])
def test_the_standard_abi_is_used_if_it_is_named_or_loaded(kind, is_named):
    path = str(mpi.prefix(kind) / "lib" / "libmpi_abi.so.1")
    command = mpirun(kind, 2, HVDCPP_BACKEND="mpi", HVDCPP_MPI_LIBRARY=path if is_named else "")
    lines = succeeds(command, use_the_standard_abi, None if is_named else path)
    assert lines == [f"{rank} [0 1] True libmpi_abi.so.1" for rank in range(2)]
