"""The ABIs that are declared by hand, against the real headers."""

import importlib.util
import os
import subprocess
from pathlib import Path

import pytest

from support import mpi

HERE = Path(__file__).resolve().parent


def compiler_says(source, include, *flags):
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-I", HERE.parents[2], "-isystem", include]
    done = subprocess.run([*compiler, HERE / source, *flags], capture_output=True, text=True)
    return done.returncode, done.stderr


# Intel MPI's wheel has no header.
@pytest.mark.parametrize("kind", ["openmpi", "openmpi4", "mpich", "standard"])
def test_mpi(kind, tmp_path):
    kind, flags = ("mpich", ["-DMPI_ABI", "-lmpi_abi"]) if kind == "standard" else (kind, ["-lmpi"])
    libraries, program = mpi.prefix(kind) / "lib", tmp_path / "check"
    linking = ["-o", program, "-L", libraries, f"-Wl,-rpath,{libraries}", *flags, "-ldl"]
    assert compiler_says("mpi_declarations.cc", mpi.prefix(kind) / "include", *linking) == (0, "")
    assert subprocess.run([program]).returncode == 0


def test_dlpack():
    include = Path(importlib.util.find_spec("torch").origin).with_name("include")
    assert compiler_says("dlpack_declarations.cc", include, "-fsyntax-only") == (0, "")
