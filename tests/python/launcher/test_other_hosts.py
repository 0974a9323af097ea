"""Where ranks land, which variables they get there, and how long hvdrun waits for the hosts."""

import os
import shlex

import pytest

from hvdcpp._launcher.command_line.options import parse_options
from hvdcpp._launcher.starters.placement import Location, wrong_host
from hvdcpp._launcher.starters.start_limits import start_limits
from launcher.harness import last_line, only_line, sorted_lines
from launcher.test_cluster import AWKWARD, every_mpi, on_hosts, results
from support import mpi

TELL_THE_HOST = """
    import hvdcpp.numpy as hvd
    hvd.init()
    assert hvd.rank() == rank
    print(*hvd.allgather_object(socket.gethostname()), len(os.sched_getaffinity(0)))
"""


@pytest.mark.parametrize(
    ("flags", "hosts"),
    [
        ("-np 2 --mpi --no-bind", "host1 host1"),
        ("-H host1,host2", "host1 host2"),
        ("-H 10.77.0.2:2,localhost:1", "host2 host2 host1"),
    ],
    ids=["alone", "even", "uneven"],
)
@pytest.mark.root
def test_intel_mpi_puts_ranks_where_hvdrun_says_and_binds_none(workspace, flags, hosts):
    script = workspace.script(TELL_THE_HOST)
    done = workspace.run(*flags.split(), script, prefix=on_hosts(), env=mpi.environment("intel"))
    cores = len(os.sched_getaffinity(0))
    assert sorted_lines(done) == [f"[{rank}] {hosts} {cores}" for rank in range(len(hosts.split()))]
    assert done.stderr == ""


@pytest.mark.parametrize("kind", ["mpich", "intel"])
@pytest.mark.root
def test_a_rank_on_the_wrong_host_ends_the_job_before_it_runs(workspace, kind):
    # This launcher starts all ranks here, whatever host it is given.
    launcher = workspace.directory / "stay"
    launcher.write_text('#!/bin/sh\nwhile [ "$1" != host2 ]; do shift; done; shift; exec sh -c "$*"\n')
    launcher.chmod(0o755)
    flags = ["-H", "host1,host2", "--mpi-args", shlex.join(["-launcher-exec", str(launcher)])]
    script = workspace.script('Path(f"ran.{rank}").touch()')
    done = workspace.run(*flags, script, prefix=on_hosts(), env=mpi.environment(kind))
    assert done.returncode == 1
    assert "mpirun started rank 1 on host1, but hvdrun had placed it on host2." in last_line(done)
    assert not (workspace.directory / "ran.1").exists()


@pytest.mark.parametrize(
    ("actual", "verdict"),
    [
        (Location("kernel a", 1, "renamed"), None),
        (Location("kernel a", 2, "container"), None),
        (Location("guest", 1, "localhost"), None),
        (Location("kernel b", 1, "localhost"), "b.example.org"),
        (Location("kernel c", 1, "stranger"), "stranger"),
    ],
)
def test_only_evidence_of_another_host_counts(actual, verdict):
    known = {"a": Location("kernel a", 1, "localhost"), "b.example.org": Location("kernel b", 1, "localhost")}
    assert wrong_host(actual, known["a"], known) == verdict


@every_mpi
@pytest.mark.root
def test_all_variables_are_forwarded_but_the_hosts_own(workspace, kind):
    script = workspace.script("""
        import json
        names = ["HF_TOKEN", "odd name", "CUDA_VISIBLE_DEVICES", "SLURM_NODEID", "ZE_AFFINITY_MASK"]
        names.append("MASTER_PORT")
        meet()
        shown = subprocess.run("cat /proc/[0-9]*/cmdline", shell=True, capture_output=True).stdout
        assert b"starters.placement" in shown
        print(json.dumps([*map(os.getenv, names), b"hf_0123456789" in shown]))
    """)
    token = f"hf_0123456789 {AWKWARD} \udcff"
    own = {"CUDA_VISIBLE_DEVICES": "3", "SLURM_NODEID": "0", "ZE_AFFINITY_MASK": "1"}
    environment = {**mpi.environment(kind), **own, "HF_TOKEN": token, "MASTER_PORT": "1"}
    flags = ["-H", "host1,host2", "-x", "ZE_AFFINITY_MASK", "--as-torchrun", "--master-port", "2345"]
    # A shell would drop a variable with such a name.
    done = workspace.run(*flags, script, prefix=[*on_hosts(), "env", "odd name=x"], env=environment)
    assert results(done) == [
        [token, "x", "3", "0", "1", "2345", False],
        [token, "x", None, None, "1", "2345", False],
    ]


@pytest.mark.parametrize(("kind", "argument"), [("openmpi", "-x A=b"), ("mpich", "-genv A b")])
def test_a_variable_in_mpi_args_beats_the_environment(workspace, kind, argument):
    flags = ["-np", "1", "--mpi", "--mpi-args", argument]
    done = workspace.run(*flags, "printenv", "A", env={**mpi.environment(kind), "A": "a"})
    assert sorted_lines(done) == ["[0] b"]


@pytest.mark.parametrize("argument", ["-genvlist A", "-genvnone -genv A a"])
def test_a_list_of_variables_in_mpi_args_leaves_hvdrun_its_own(workspace, argument):
    flags = ["-np", "1", "--mpi", "--mpi-args", argument]
    done = workspace.run(*flags, "printenv", "A", env={**mpi.environment("mpich"), "A": "a"})
    assert sorted_lines(done) == ["[0] a"]


def test_the_limits_grow_with_the_hosts_unless_the_user_sets_one(monkeypatch):
    monkeypatch.delenv("HOROVOD_START_TIMEOUT", raising=False)
    default = parse_options(["-np", "1", "true"])
    assert [start_limits(default, hosts) for hosts in (1, 65, 5000)] == [(8, 30), (40, 94), (600, 600)]
    assert start_limits(parse_options(["-np", "1", "--start-timeout", "30", "true"]), 65) == (30, 30)
    assert start_limits(parse_options(["-np", "1", "--start-timeout", "1e9", "true"]), 2) == (86400, 1e9)


@pytest.mark.root
def test_the_start_timeout_covers_the_preflight(workspace):
    ssh = workspace.directory / "ssh"
    ssh.write_text("#!/bin/sh\nexec sleep 100\n")
    ssh.chmod(0o755)
    path = f"PATH={workspace.directory}{os.pathsep}{mpi.environment('mpich')['PATH']}"
    flags = ["-H", "host1,host2", "--start-timeout", "0.5"]
    done = workspace.run(*flags, "true", prefix=[*on_hosts(), "env", path])
    assert "host host2 is unreachable: no answer over ssh within 0.5 s; see --start-timeout" in only_line(
        done
    )
