"""C++ programs, built against the installed package, as the ranks of real jobs."""

import json
import re
import sys

import pytest
import torch

from cpp.building import PROGRAMS, ROOT, compile_by_hand, lines_with, may_build, pi_on, run
from hvdcpp.torch._digests import digests
from mpi.commands import either_abi, mpirun
from support import mpi
from support.emulation import WITH_EMULATION
from support.setups import mpi_alone, shared_memory, two_hosts

pytestmark = may_build

HVDRUN = shared_memory(3).launcher


def plain_mpirun(kind, ranks):
    return mpirun(kind, ranks)[:-1]  # Without the interpreter.


def mpi_flags(kind):
    prefix = mpi.prefix(kind)
    return ["-isystem", prefix / "include", "-L", prefix / "lib", f"-Wl,-rpath,{prefix / 'lib'}", "-lmpi"]


def test_the_plain_example_runs_under_hvdrun_and_alone(built):
    assert lines_with("rank ", run(*HVDRUN, built.examples / "allreduce")) == pi_on(3)
    assert run(built.examples / "allreduce").splitlines() == pi_on(1)


@either_abi
def test_the_plain_example_runs_under_mpirun(built, kind):
    output = run(*plain_mpirun(kind, 3), built.examples / "allreduce", environment={"OMP_NUM_THREADS": "1"})
    assert lines_with("rank ", output) == pi_on(3)


def test_the_libtorch_example_learns_the_digits(built):
    (accuracy,) = re.findall(r"test accuracy (.*)% on 3 ranks", run(*HVDRUN, built.examples / "digits"))
    assert float(accuracy) > 95


@pytest.mark.parametrize(
    ("program", "setup", "cases"),
    [
        ("plain_tests", shared_memory(3), "*"),
        ("plain_tests", mpi_alone("openmpi", 3), "Collectives.*:Messages.*:Groups.*"),
        ("torch_tests", shared_memory(3), "-OnGpu.*"),
        ("torch_tests", mpi_alone("mpich", 3), "Training.*"),
    ],
    ids=str,
)
def test_the_googletest_suites(built, program, setup, cases):
    flags = [f"--gtest_filter={cases}", "--gtest_brief=1"]
    output = run(*setup.launcher, built.tests / program, *flags, environment=setup.environment)
    assert len(re.findall(r"PASSED  \] [1-9]\d+ tests", output)) == 3


def test_the_libtorch_suites_on_emulated_gpus(built):
    flags = ["--gtest_filter=-Int8.*:Digest.*", "--gtest_brief=1"]
    output = run(*shared_memory(3).launcher, WITH_EMULATION, built.tests / "torch_tests", *flags)
    assert len(re.findall(r"PASSED  \] [1-9]\d+ tests", output)) == 3
    assert "through host memory" not in output


@pytest.mark.root
def test_int8_compression_between_hosts(built):
    setup = two_hosts("openmpi", 2, 1)
    output = run(
        *setup.launcher, built.tests / "torch_tests", "--gtest_filter=Int8.*", environment=setup.environment
    )
    assert output.count("PASSED  ] 4 tests") == 3


def test_both_adapters_compute_the_same_digest_of_a_weight(built, tmp_path):
    report = tmp_path / "report.json"
    run(built.tests / "torch_tests", "--gtest_filter=Digest.HasOneSum*", f"--gtest_output=json:{report}")
    (recorded,) = json.loads(report.read_text())["testsuites"][0]["testsuite"]
    weight = (torch.arange((1 << 22) + 8) % 251 - 100) / 8
    for dtype in ("float32", "float64", "float16", "bfloat16", "complex64"):
        assert json.loads(recorded[dtype]) == digests([weight.to(getattr(torch, dtype))])[0].tolist()


PYTHON_RANK = """
import torch, hvdcpp.torch as hvd
pair = hvd.ProcessSet([0, 1])
hvd.init(process_sets=[pair])
own = torch.ones(1)
results = [hvd.allreduce(own), hvd.allreduce(own + 1, name="pair", op=hvd.Sum, process_set=pair)]
results += [hvd.broadcast(own * 7, 1), hvd.allgather(own)[-1]]
print("Python", *(f"{result.item():g}" for result in results))
"""


def test_cpp_and_python_ranks_share_a_job(built):
    choose = 'if [ "$HOROVOD_RANK" = 1 ]; then exec "$1" -c "$2"; else exec "$3"; fi'
    output = run(
        *HVDRUN, "sh", "-c", choose, "sh", sys.executable, PYTHON_RANK, built.tests / "beside_python"
    )
    assert lines_with("C++ ", output) == ["C++ 1 3 7 2"] * 2
    assert lines_with("Python ", output) == ["Python 1 3 7 2"]


@either_abi
def test_an_application_hands_in_its_own_communicator(kind, tmp_path):
    program = tmp_path / "application"
    compile_by_hand(PROGRAMS / "own_communicator.cpp", program, *mpi_flags(kind))
    output = run(*plain_mpirun(kind, 3), program, environment={"OMP_NUM_THREADS": "1"})
    assert sorted(re.findall(r"\d is .*", output)) == [
        "0 is 0 of 2: 2 2",
        "1 is 0 of 1: 1 1",
        "2 is 1 of 2: 2 2",
    ]


@pytest.mark.slow
def test_the_benchmark_races_mpi_at_the_sizes_and_offsets_that_it_is_given(tmp_path):
    program = tmp_path / "bench_allreduce"
    compile_by_hand(ROOT / "tools" / "bench_allreduce.cpp", program, *mpi_flags("openmpi"))
    output = run(*plain_mpirun("openmpi", 2), program, "4", "1048576-16")
    rows = [line.split() for line in output.splitlines() if line.endswith("OK")]
    assert [row[:2] for row in rows] == [["4", "16"], ["1048576", "-16"]]
    assert "'6' is not a size" in run(program, "6", fails=True)
