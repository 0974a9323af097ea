"""Decides which CPUs each rank of a job is bound to."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.base.topology import Cpus, Topology, divide_cpus
from hvdcpp._launcher.command_line.options import Options
from hvdcpp._machine import thread_count

# With any of these, the user has chosen where the ranks run, even if that is "anywhere".
_BINDING_COMMANDS = ("numactl", "taskset", "hwloc-bind", "likwid-pin")
_BINDING_ARGUMENT = re.compile(r"bind|map-by|cpu-?(set|list)|cpus-per|rankfile|I_MPI_PIN")
_BINDING_VARIABLE = re.compile(
    r"(OMPI|PRTE)_MCA_hwloc_.*(binding|cpu_)|HYDRA_BINDING|I_MPI_PIN|GOMP_CPU_AFFINITY"
)


def bind_ranks(options: Options, hosts: Sequence[Host], topologies: Mapping[str, Topology]) -> list[Cpus]:
    """The CPUs of each rank, in order; none for a rank that stays unbound, as on a host with no topology."""
    # The command may be `env NAME=value ...`, or hold a whole line for a shell.
    words = [word.strip("'\"") for text in options.command for word in re.split(r"[\s;&|()]+", text)]
    assigned = {
        name: value.strip("'\"") for name, _, value in (word.partition("=") for word in words) if value
    }
    variables = {**os.environ, **options.variables(), **assigned}
    is_wanted = options.value("bind") and not _is_bound_by_user(options, words, variables)
    threads = max(1, options.value("reduce_threads"), thread_count(variables))
    cpus: list[Cpus] = []
    for host in hosts:
        shares = divide_cpus(topologies.get(host.name, []), host.slots, threads) if is_wanted else []
        cpus += shares or [[] for _ in range(host.slots)]
    return cpus


def _is_bound_by_user(options: Options, words: Sequence[str], variables: Mapping[str, str]) -> bool:
    return (
        "--binding-args" in options.mpirun_flags
        or any(map(_BINDING_ARGUMENT.search, options.mpi_arguments))
        or any(value and _BINDING_VARIABLE.match(name) for name, value in variables.items())
        or any(os.path.basename(word) in _BINDING_COMMANDS for word in words)
    )
