"""What the flags of torchrun come to. No job starts."""

import sys

import pytest

from hvdcpp._launcher.command_line.options import parse_options
from hvdcpp._machine import usable_cores
from launcher.harness import only_line, run_here


def parse(line):
    return parse_options(["--as-torchrun", *line.split()])


@pytest.mark.parametrize(
    ("flags", "size", "hosts"),
    [
        ("", 1, []),
        ("-np 3 --standalone --nnodes 1:1 --node_rank=0", 3, []),
        ("--nproc-per-node 3", 3, []),
        ("--nproc_per_node=3 -np 3", 3, []),
        ("--nproc 3 --nnode 1", 3, []),
        ("--nproc-per-node cpu", usable_cores(), []),
        ("--nproc-per-node 2 -H a,b:8", 4, [("a", 2), ("b", 2)]),
        ("--nproc-per-node 2 --nnodes 2 -H a,b,c", 4, [("a", 2), ("b", 2)]),
        ("--nnodes 1 -H a:3,b:2", None, [("a", 3)]),
    ],
)
def test_the_ranks_and_their_hosts(flags, size, hosts):
    options = parse(f"{flags} true")
    assert (options.size, list(options.hosts)) == (size, hosts)


def test_ranks_per_host_are_the_slots_of_discovered_hosts():
    assert parse("--host-discovery-script ls --nproc-per-node 4 true").elastic["slots_per_host"] == 4


@pytest.mark.parametrize("line", ["-np 2 -m a.b -np 3", "-m --nproc-per-node 2 a.b -np 3"])
def test_more_flags_may_follow_the_module_switch(line):
    options = parse(line)
    assert (options.size, options.command) == (2, [sys.executable, "-m", "a.b", "-np", "3"])


def test_a_script_needs_no_suffix():
    assert parse("/etc/passwd").command == [sys.executable, "/etc/passwd"]


def test_flags_without_effect_are_named_in_one_line():
    (notice,) = parse("--rdzv_backend=c10d --rdzv-endpoint localhost:0 -t 3 true").notices
    assert notice.endswith(": --rdzv_backend, --rdzv-endpoint, -t")


@pytest.mark.parametrize(
    ("line", "fragment"),
    [
        ("--nnodes 2 --nproc-per-node 2 true", "no hosts are listed; run hvdrun on one host only"),
        ("--nnodes 3 -H a,b true", "has only 2"),
        ("--nnodes 1:4 true", "use --host-discovery-script"),
        ("--nnodes 2 --host-discovery-script ls true", "count ranks with --min-np"),
        ("--node-rank 1 true", "list all with -H"),
        ("--nproc-per-node 0 true", "cpu, gpu or auto, got '0'"),
        ("--nproc-per-node 4 -np 2 true", "give one of them"),
        ("--nproc-per-node 4 -H a:2 true", "a has only 2 slots"),
        ("--master-port 70000 true", "from 0 to 65535"),
        ("--master-addr --standalone true", "expected a name"),
        ("--no-python -m a.b", "not both"),
        ("--max-restarts 1 --reset-limit 1 true", "not both"),
        ("--local_ranks_filter 0 true", "use grep"),
        ("-r 3 true", "--output-filename"),
        ("-m", "-m needs a value"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_out(line, fragment):
    done = run_here("--as-torchrun", *line.split())
    assert fragment in only_line(done)
    assert done.returncode == 2


@pytest.mark.parametrize("flag", ["--real-gloo", "--standalone", "--max_restarts=1", "--log-dir=logs"])
def test_they_need_as_torchrun(flag):
    assert "--as-torchrun" in only_line(run_here("-np", "2", flag, "true"))
