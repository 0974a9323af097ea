"""How hvdrun divides a host's CPUs among its ranks: on made-up topologies, and on this machine."""

import itertools
import json
import os
import sys

import pytest

from hvdcpp._launcher.agent.main import _spawn
from hvdcpp._launcher.agent.protocol import StartRank
from hvdcpp._launcher.base import topology
from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.base.topology import bindable_topology, divide_cpus, format_cpu_list, read_topology
from hvdcpp._launcher.command_line.options import parse_options
from hvdcpp._launcher.starters.binding import bind_ranks
from hvdcpp._launcher.starters.mpi_starter import _unshared_topologies
from hvdcpp._launcher.starters.preflight import ProbeRequest, inspect_host
from launcher.harness import sorted_lines
from support import mpi


def machine(*cores_of_nodes, threads=1):
    """Numbered as on x86: the first threads of all cores, and then their siblings."""
    total, numbers = sum(cores_of_nodes), itertools.count()
    return [
        [list(range(next(numbers), total * threads, total)) for _ in range(cores)] for cores in cores_of_nodes
    ]


def write_sysfs(folder, nodes):
    for number, node in enumerate(nodes):
        files = {f"node/node{number}/cpulist": itertools.chain(*node)}
        files |= {f"cpu/cpu{cpu}/topology/thread_siblings_list": core for core in node for cpu in core}
        for name, cpus in files.items():
            (folder / name).parent.mkdir(parents=True)
            (folder / name).write_text(f"{format_cpu_list(cpus)}\n")


@pytest.fixture(autouse=True)
def _no_thread_counts(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("nodes", "ranks", "expected"),
    [
        (machine(8, 8, threads=2), 4, "0-3,16-19 4-7,20-23 8-11,24-27 12-15,28-31"),
        (machine(2, 2, 2, 2), 2, "0-3 4-7"),
        (machine(6, 2), 4, "0-1 2-3 4-5 6-7"),
        (machine(4, 4), 6, "0 1 2-3 4 5 6-7"),
        (machine(3, 3), 3, "0-1 2-3 4-5"),  # By nodes, two ranks would have half of the third's cores.
        (machine(7, 1), 2, "0-3 4-7"),
        (machine(4, threads=2), 3, "0,4 1,5 2-3,6-7"),
        (machine(3, threads=2), 2, "0-1,3 2,4-5"),  # Whole cores would not hold a rank's three threads.
        (machine(8), 1, ""),
        (machine(2, threads=2), 3, ""),
        ([], 2, ""),
    ],
)
def test_ranks_get_nodes_or_whole_cores_where_that_is_fair(nodes, ranks, expected):
    assert " ".join(map(format_cpu_list, divide_cpus(nodes, ranks))) == expected


def test_every_cpu_has_one_rank_and_every_rank_its_default_threads():
    shapes = [(5,), (4, 4), (16, 16), (1, 9), (6, 2, 3), (3, 3, 3, 3)]
    for shape, threads in itertools.product(shapes, (1, 2, 4)):
        count = sum(shape) * threads
        for ranks in range(2, sum(shape) + 1):
            shares = divide_cpus(machine(*shape, threads=threads), ranks)
            assert len(shares) == ranks
            assert sorted(itertools.chain(*shares)) == list(range(count))
            assert min(map(len, shares)) >= count // ranks


def test_the_topology_is_read_within_the_affinity_mask(tmp_path):
    nodes = machine(2, 0, *[1] * 10, threads=2)  # The second node has only memory.
    write_sysfs(tmp_path, nodes)
    assert read_topology(tmp_path, set(range(24))) == [node for node in nodes if node]
    assert read_topology(tmp_path, {1, 2, 13}) == [[[1, 13]], [[2]]]
    assert read_topology(tmp_path / "absent", {3, 5}) == [[[3], [5]]]


def test_cores_of_several_kinds_and_a_quota_leave_ranks_unbound(tmp_path, monkeypatch):
    write_sysfs(tmp_path, [[[0, 1], [2], [3], [4]]])
    for cpu, capacity in [(2, 1024), (3, 1024), (4, 400)]:
        (tmp_path / f"cpu/cpu{cpu}/cpu_capacity").write_text(f"{capacity}\n")
    assert read_topology(tmp_path, {2, 3}) == [[[2], [3]]]
    assert read_topology(tmp_path, {0, 1, 2}) == read_topology(tmp_path, {3, 4}) == []
    monkeypatch.setattr(topology, "usable_cores", lambda: len(os.sched_getaffinity(0)) - 1)
    assert bindable_topology() == []


def planned(*words):
    hosts = [Host("a", 2), Host("b", 1), Host("c", 2), Host("unknown", 2)]
    topologies = {"a": machine(4), "b": machine(4), "c": machine(3, 3)}
    return list(map(format_cpu_list, bind_ranks(parse_options(["-np", "7", *words]), hosts, topologies)))


def test_each_host_is_divided_by_itself_if_the_threads_fit():
    assert planned("--mpi-args", "--tag-output", "true") == ["0-1", "2-3", "", "0-2", "3-5", "", ""]
    for variable in ("OMP_NUM_THREADS=3,1", "MKL_NUM_THREADS=3", "HVDCPP_REDUCE_THREADS=3"):
        assert planned("-x", variable, "true") == ["", "", "", "0-2", "3-5", "", ""]
    for command in (["env", "OMP_NUM_THREADS=3", "true"], ["sh", "-c", "export OMP_NUM_THREADS='3'; true"]):
        assert planned(*command) == ["", "", "", "0-2", "3-5", "", ""]


def test_the_users_own_choice_holds(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("params:\n  bind: false\n")
    for words in [
        ["--no-bind"],
        ["--config-file", str(config)],
        ["-x", "HVDCPP_BIND=0"],
        ["--binding-args", "--use-hwthread-cpus"],
        ["--mpi-args", "-bind-to none"],
        ["-x", "OMPI_MCA_hwloc_base_binding_policy=core"],
        ["/usr/bin/numactl", "--interleave=all"],
        ["sh", "-c", "cd work && numactl -C $LOCAL_RANK python train.py"],
        ["env", "GOMP_CPU_AFFINITY=0-3"],
    ]:
        assert not any(planned(*words, "true")), words
    assert any(planned("--config-file", str(config), "--bind", "true"))


def test_hosts_on_the_same_cpus_of_one_machine_stay_unbound():
    here = inspect_host(ProbeRequest((), (), 0))
    low, high = machine(2, 2)
    hosts = {"a": ("one", [low]), "b": ("one", [low]), "c": ("one", [high]), "d": ("two", [low])}
    found = {
        name: here._replace(location=here.location._replace(kernel=kernel), topology=nodes)
        for name, (kernel, nodes) in hosts.items()
    }
    assert _unshared_topologies(found) == {"c": [high], "d": [low]}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_an_agent_leaves_a_rank_unbound_whose_threads_would_not_fit(monkeypatch):
    allowed = sorted(os.sched_getaffinity(0))
    command = [sys.executable, "-c", "import os; print(sorted(os.sched_getaffinity(0)))"]
    start = StartRank(command, ".", {}, "empty", cpus=allowed[:1])
    for threads, expected in (("1", allowed[:1]), ("2", allowed)):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)  # As a login script on the agent's host might.
        assert json.loads(_spawn(start, {}).communicate()[0]) == expected


@pytest.mark.skipif(not divide_cpus(bindable_topology(), 2), reason="needs two cores of its own")
@pytest.mark.parametrize("flags", [[], ["--no-bind"], ["--mpi"]], ids=["local", "off", "mpirun"])
def test_ranks_run_on_their_cpus(workspace, flags):
    script = workspace.script("print([int(os.environ['OMP_NUM_THREADS']), sorted(os.sched_getaffinity(0))])")
    done = workspace.run("--verbose", "-np", "2", *flags, script, env=mpi.environment("mpich"))
    threads, (first, second) = zip(*(json.loads(line.partition(" ")[2]) for line in sorted_lines(done)))
    allowed = sorted(os.sched_getaffinity(0))
    assert threads == (len(allowed) // 2,) * 2
    if "--no-bind" in flags:
        assert first == second == allowed
        assert "binding rank" not in done.stderr
    else:
        assert sorted(first + second) == allowed
        assert f" {format_cpu_list(second)}\n" in done.stderr.partition("binding rank 1 to CPU")[2]
