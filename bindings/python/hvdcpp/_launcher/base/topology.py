"""A host's NUMA nodes, cores and hardware threads, and their division among its ranks."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from hvdcpp._machine import read_text, usable_cores

# As in the kernel, a CPU is a hardware thread. These are lists, so that they can travel as JSON.
Cpus = list[int]
Node = list[Cpus]  # Its cores.
Topology = list[Node]


def bindable_topology() -> Topology:
    """What this process may run on. Empty under a cgroup quota, since others then use the same cores."""
    allowed = os.sched_getaffinity(0)
    return read_topology(Path("/sys/devices/system"), allowed) if usable_cores() == len(allowed) else []


def read_topology(system: Path, allowed: set[int]) -> Topology:
    """The allowed CPUs. Empty if the cores are of several kinds: a rank on slow ones would hold up all."""
    node_of = {
        cpu: int(node.name.removeprefix("node"))
        for node in system.glob("node/node[0-9]*")
        for cpu in parse_cpu_list(read_text(node / "cpulist"))
    }
    nodes: dict[int, dict[int, Cpus]] = {}
    kinds = set()
    for cpu in sorted(allowed):
        folder = system / f"cpu/cpu{cpu}"
        siblings = parse_cpu_list(read_text(folder / "topology/thread_siblings_list")) or [cpu]
        kinds.add((len(siblings), read_text(folder / "cpu_capacity")))
        nodes.setdefault(node_of.get(cpu, 0), {}).setdefault(siblings[0], []).append(cpu)
    return [list(nodes[node].values()) for node in sorted(nodes)] if len(kinds) == 1 else []


def parse_cpu_list(text: str) -> Cpus:
    """The kernel's form, such as `0-3,8`. Empty if the text is anything else."""
    ranges = [item.split("-") for item in text.split(",")]
    if not all(number.isdecimal() for ends in ranges for number in ends):
        return []
    return [cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)]


def format_cpu_list(cpus: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(cpus)), key=lambda item: item[1] - item[0])
    lists = [[cpu for _, cpu in run] for _, run in runs]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in lists)


def divide_cpus(topology: Topology, ranks: int, threads: int = 1) -> list[Cpus]:
    """The CPUs of each rank. Empty unless there are several ranks, and each gets a core and `threads` CPUs.

    The ranks get all of the CPUs, in nearly equal shares. So several jobs on one host spread over all of it.
    """
    cores = [core for node in topology for core in node]
    if not 1 < ranks <= len(cores):
        return []
    cpus = [cpu for core in cores for cpu in core]
    # This is also the thread count that the agent gives a rank by default.
    least = max(threads, len(cpus) // ranks)
    for shares in (_by_node(topology, ranks), _split(cores, ranks), _split([[cpu] for cpu in cpus], ranks)):
        if sum(map(len, shares)) == len(cpus) and min(map(len, shares)) >= least:
            return [sorted(share) for share in shares]
    return []


def _by_node(topology: Topology, ranks: int) -> list[Cpus]:
    """A rank gets whole nodes, or whole cores of one node."""
    if ranks <= len(topology):
        return _split([list(itertools.chain(*node)) for node in topology], ranks)
    counts = [0] * len(topology)
    for _ in range(ranks):
        roomiest = max(range(len(topology)), key=lambda node: len(topology[node]) / (counts[node] + 1))
        counts[roomiest] += 1
    return [share for node, count in zip(topology, counts) for share in _split(node, count)]


def _split(units: Sequence[Cpus], count: int) -> list[Cpus]:
    """`count` runs of neighbouring units."""
    ends = [len(units) * (index + 1) // count for index in range(count)]
    return [list(itertools.chain(*units[start:end])) for start, end in zip([0, *ends], ends)]
