"""The GoogleTests of the LibTorch adapter, on CUDA tensors."""

import re
import sys
from pathlib import Path

import pytest
import torch

from cpp.building import PROGRAMS, may_build, package_folder, run
from support.setups import shared_memory

pytestmark = may_build

ON_ONE_GPU = (
    "import os, sys, support.gpus; support.gpus.hide_other_gpus(); os.execv(sys.argv[1], sys.argv[1:])"
)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    places = [f"-Dhvdcpp_DIR={package_folder()}", f"-DTorch_ROOT={Path(torch.__file__).parent}"]
    # Another compiler's warnings must not stop this build.
    run("cmake", "-S", PROGRAMS, "-B", folder, *places, "-DCMAKE_CXX_FLAGS=-w")
    run("cmake", "--build", folder, "--target", "torch_tests")
    return folder / "torch_tests"


@pytest.mark.parametrize("cases", ["OnGpu.*", "Training.*", "-OnGpu.*:Training.*:Int8.*:Digest.*"])
def test_the_googletest_suites(program, cases):
    flags = [f"--gtest_filter={cases}", "--gtest_brief=1"]
    output = run(*shared_memory(3).launcher, sys.executable, "-c", ON_ONE_GPU, program, *flags)
    assert len(re.findall(r"PASSED  \] [1-9]\d* test", output)) == 3
    assert "through host memory" not in output
