import os
import re
import subprocess
import sys

import pytest

from hvdcpp import __version__
from hvdcpp._launcher.check_build import format_rows
from hvdcpp._machine import cgroup_quotas, usable_cores
from launcher.harness import only_line, run_here, sorted_lines
from support import mpi


@pytest.mark.parametrize(
    ("arguments", "exit_code", "fragment"),
    [
        ("-np 2", 2, "nothing to run"),
        ("true", 2, "number of ranks"),
        ("-np", 2, "-np needs a value"),
        ("-np 0 true", 2, "-np: expected a whole number"),
        ("-np 2 --verbos true", 2, "did you mean --verbose?"),
        ("-np 2 --fusion-threshold-mb -1 true", 2, "got '-1'"),
        ("-np 2 --backend gloo true", 2, "auto, shm, mpi"),
        ("-np 2 --mpi --backend shm true", 2, "contradicts"),
        ("-np 2 -x 1=2 true", 2, "NAME=VALUE"),
        ("-np 5 -H a:2,b:2 true", 2, "too few slots: -np asks for 5, and the hosts have 4 (a:2, b:2)"),
        ("-np 2 --hostfile absent true", 2, "cannot read 'absent'"),
        ("--nproc-per-node 2 true", 2, "is a flag of torchrun; give the number of ranks with -np N"),
        ("--nproc_per_node=2 true", 2, "--nproc_per_node is a flag of torchrun"),
        ("-np 2 --master-port 29500 true", 2, "torchrun; leave it out"),
        ("-np 2 --stdin-rank 2 true", 2, "there is no rank 2; the last one is rank 1"),
        ("-np 2 -m", 2, "-m needs a value"),
        ("-m -np 2 train", 2, "after all other flags, got '-np'"),
        ("-m train -np 2", 2, "number of ranks before the command"),
        ("-np 2 -m src/train.py", 2, "is a path"),
        ("-np 2 absent.py", 127, "no such file: 'absent.py'"),
        ("-np 2 absent", 127, "not found on PATH: 'absent'"),
        ("-np 2 /etc/passwd", 126, "not a command"),
    ],
)
def test_bad_command_line_gets_one_line(arguments, exit_code, fragment):
    done = run_here(*arguments.split())
    assert fragment in only_line(done)
    assert done.returncode == exit_code


def test_a_refusal_is_the_exit_code_of_the_process(workspace):
    assert workspace.run("-np", "0", "true").returncode == 2


def test_an_agent_imports_little():
    probe = "import sys, hvdcpp._launcher.starters.placement; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True)
    assert "hvdcpp._launcher.agent.main" in loaded.stdout.split()
    assert not re.search(r"yaml|cloudpickle|numpy|torch|hvdcpp\._native|command_line", loaded.stdout)


def test_version_and_help(workspace):
    assert workspace.run("-v").stdout == f"{__version__}\n"
    assert "--hostfile FILE" in run_here("--help").stdout


def test_script_runs_under_the_same_interpreter_with_its_own_arguments(workspace):
    script = workspace.script("print(sys.executable, sys.argv[1:])")
    done = workspace.run("-n", "1", script, "-np", "a 'b' $c", "--")
    assert sorted_lines(done) == [f"[0] {sys.executable} {['-np', 'a ' + repr('b') + ' $c', '--']}"]


def test_a_module_runs_as_under_python_with_its_own_arguments(workspace):
    workspace.script("print(sys.executable, __name__, __spec__.name, *sys.argv[1:])")
    done = workspace.run("-np", "1", "-m", "rank", "-np", "--", "-m")
    assert sorted_lines(done) == [f"[0] {sys.executable} __main__ rank -np -- -m"]


def test_ranks_learn_their_place_and_the_flags(workspace):
    flags = "-np=2 --start-timeout 7 --fusion-threshold-mb 0.5 --cache-capacity 0 -x A=b=c --backend shm"
    lines = sorted_lines(workspace.run(*flags.split(), "env"))
    expected = "RANK=1 SIZE=2 LOCAL_RANK=1 LOCAL_SIZE=2 CROSS_RANK=0 CROSS_SIZE=1 START_TIMEOUT=7 "
    expected += "FUSION_THRESHOLD=524288 CACHE_CAPACITY=0"
    assert {f"[1] HOROVOD_{setting}" for setting in expected.split()} <= set(lines)
    assert {"[1] A=b=c", "[1] PYTHONUNBUFFERED=1", "[1] HVDCPP_BACKEND=shm"} <= set(lines)


def test_job_id_is_common_to_a_job_and_new_for_each(workspace):
    jobs = [sorted_lines(workspace.run("-np", "2", "printenv", "HVDCPP_JOB_ID")) for _ in range(2)]
    first, second = ({line.split()[1] for line in lines} for lines in jobs)
    assert len(first) == len(second) == 1
    assert first != second


@pytest.mark.parametrize(
    ("size", "preset", "expected"),
    [
        (1, {}, usable_cores()),
        (3, {}, max(1, usable_cores() // 3)),
        (2, {"OMP_NUM_THREADS": "5"}, 5),
        (2, {"MKL_NUM_THREADS": "5"}, None),
    ],
)
def test_thread_count_is_a_share_of_the_cores_unless_set(workspace, size, preset, expected):
    clean = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    script = workspace.script("print(os.environ.get('OMP_NUM_THREADS'))")
    done = workspace.run("-np", str(size), script, env={**clean, **preset})
    assert sorted_lines(done)[0] == f"[0] {expected}"


def test_quotas_of_all_enclosing_cgroups_count(tmp_path):
    files = {
        "membership": "2:cpu,cpuacct:/old\n1:memory:/other\n0::/pod/job\n",
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/old/cpu.cfs_quota_us": "400000",
        "cpu/old/cpu.cfs_period_us": "100000",
        "pod/cpu.max": "250000 100000",
        "pod/job/cpu.max": "max 100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(cgroup_quotas(tmp_path / "membership", tmp_path)) == [2.5, 4]


def test_check_build_names_torch_and_the_mpi_launcher(workspace):
    report = workspace.run("--check-build", env=mpi.environment("openmpi")).stdout
    assert "[X] PyTorch" in report
    assert "pip install 'jax>=0.7.2'" in report
    assert "[X] MPI launcher" in report
    assert str(mpi.prefix("openmpi") / "bin" / "mpirun") in report


def test_check_build_aligns_its_rows():
    rows = [("MPI", False, "not found\ninstall it"), ("shared", True, "built in")]
    assert format_rows(rows) == "[ ] MPI     not found\n            install it\n[X] shared  built in"
