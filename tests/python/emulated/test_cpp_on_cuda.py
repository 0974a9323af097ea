"""The plain C++ API through the CUDA path, on the emulation."""

import importlib.util
from pathlib import Path

from cpp.building import PROGRAMS, compile_by_hand, lines_with, may_build, run
from support.emulation import FOLDER
from support.setups import shared_memory


@may_build
def test_results_follow_the_applications_stream_and_come_from_its_allocator(tmp_path):
    wheels = Path(importlib.util.find_spec("torch").origin).parents[1] / "nvidia"
    flags = ["-isystem", wheels / "cu13" / "include", FOLDER / "libcuda.so.1", f"-Wl,-rpath,{FOLDER}"]
    compile_by_hand(PROGRAMS / "on_emulated_gpu.cpp", tmp_path / "application", *flags)
    environment = {"HVDCPP_NCCL_LIBRARY": str(FOLDER / "libnccl.so.2")}
    output = run(*shared_memory(2).launcher, tmp_path / "application", environment=environment)
    assert lines_with("gpu ", output) == ["gpu 0: 3 20 3 20", "gpu 1: 3 20 3 20"]
    assert not lines_with("full: ", output)
    assert "the block is the application's" not in output

    output = run(*shared_memory(2).launcher, tmp_path / "application", "allocator", environment=environment)
    assert lines_with("gpu ", output) == ["gpu 0: 3 20 3 20", "gpu 1: 3 20 3 20"]
    assert output.count("There is no room for the result on rank 1.") == 2
    assert output.count("the block is the application's") == 2
