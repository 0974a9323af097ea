"""Finds mpirun, and writes the command line for its flavor: Open MPI 4, Open MPI 5, MPICH or Intel MPI."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Callable, NamedTuple

from hvdcpp._helpers import PACKAGE_DIRECTORY
from hvdcpp._launcher.base.errors import LaunchError
from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.starters.shield import shielded

_HOW_TO_INSTALL = "install an MPI (`pip install mpich`, or `apt install openmpi-bin`)"
_VERSION_SECONDS = 5


class MpirunRequest(NamedTuple):
    """What to ask of mpirun, whatever its flavor."""

    program: Sequence[str]
    extra_arguments: Sequence[str]
    hosts: Sequence[Host]
    own_address: str | None  # Where the other hosts reach this one; None if there are none.
    environment: Mapping[str, str]  # That of mpirun.
    variable_names: Sequence[str]  # What `program` needs of the environment.
    ssh_options: Sequence[str]
    interfaces: Sequence[str]
    is_oversubscribed: bool


class Invocation(NamedTuple):
    """A request in the terms of one flavor: mpirun's arguments, and variables for its environment."""

    arguments: list[str]
    variables: dict[str, str]


class Mpirun(NamedTuple):
    path: str
    description: str
    rank_variable: str
    translate: Callable[[MpirunRequest], Invocation]


def find_mpirun() -> Mpirun:
    """The launcher on PATH, or else that of a wheel: beside this interpreter, or in hvdcpp's own prefix."""
    in_prefix = os.path.normpath(f"{PACKAGE_DIRECTORY}/../../../../bin")
    for directories in (None, os.path.dirname(sys.executable), in_prefix):
        for name in ("mpirun", "mpiexec"):
            if path := shutil.which(name, path=directories):
                path = os.path.abspath(path)
                return identify(path, _version_output(path))
    raise LaunchError(f"no mpirun or mpiexec on PATH; {_HOW_TO_INSTALL}")


def identify(path: str, version_output: str) -> Mpirun:
    if match := re.search(r"\((?:Open MPI|OpenRTE)\) ((\d+)\S*)", version_output):
        translate = _open_mpi_5 if int(match[2]) >= 5 else _open_mpi_4
        return Mpirun(path, f"Open MPI {match[1]}", "OMPI_COMM_WORLD_RANK", translate)
    if match := re.search(r"Intel\(R\) MPI.*?Version:?\s+(\S+)", version_output, re.DOTALL):
        # Its mpirun is a script that adds a batch system's hosts, and keeps no signal blocked.
        folder = os.path.dirname(os.path.realpath(path))
        path = shutil.which("mpiexec.hydra", path=folder) or path
        return Mpirun(path, f"Intel MPI {match[1]}", "PMI_RANK", functools.partial(_intel, folder))
    if match := re.search(r"HYDRA.*?Version:?\s+(\S+)", version_output, re.DOTALL):
        return Mpirun(path, f"MPICH's Hydra {match[1]}", "PMI_RANK", _mpich)
    said = version_output.strip().partition("\n")[0]
    raise LaunchError(
        f"{path} is neither Open MPI's launcher nor Hydra (its --version says {said!r}); "
        f"start the script with it directly, or {_HOW_TO_INSTALL}"
    )


def _version_output(path: str) -> str:
    try:
        return subprocess.run(
            [path, "--version"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_VERSION_SECONDS,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LaunchError(f"cannot run {path} ({error}); repair it, or {_HOW_TO_INSTALL}") from None


def _open_mpi(request: MpirunRequest, parameters: dict[str, str]) -> Invocation:
    """Parameters go in variables, which both --mpi-args and the user's own variables override."""
    # An -x holds only for its own section of the command line, so the user's are repeated in each too.
    extra = request.extra_arguments
    names = [*request.variable_names, *(name for flag, name in zip(extra, extra[1:]) if flag == "-x")]
    exports = [word for name in names for word in ("-x", name)]
    arguments = ["--allow-run-as-root", *extra]
    # One section for each host: given a single list, Open MPI 4 moves its own host to the front.
    for name, slots in request.hosts:
        arguments += ["-n", str(slots), "-H", f"{name}:{slots}", *exports, *request.program, ":"]
    if request.is_oversubscribed:
        parameters["OMPI_MCA_mpi_yield_when_idle"] = "1"
    if request.interfaces:
        parameters["OMPI_MCA_btl_tcp_if_include"] = ",".join(request.interfaces)
    return Invocation(arguments[:-1], parameters)


def _open_mpi_4(request: MpirunRequest) -> Invocation:
    parameters = {
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "OMPI_MCA_rmaps_base_mapping_policy": "slot:OVERSUBSCRIBE",
        "OMPI_MCA_orte_keep_fqdn_hostnames": "1",
        # The agents end the ranks. mpirun would sleep between signals to processes that are gone.
        "OMPI_MCA_odls_base_sigkill_timeout": "0",
        "OMPI_MCA_plm_rsh_args": " ".join(request.ssh_options),
        # The preflight has only shown that this host can log in to the others.
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
    }
    if request.interfaces:
        parameters["OMPI_MCA_oob_tcp_if_include"] = ",".join(request.interfaces)
    if request.own_address:
        parameters["OMPI_MCA_orte_launch_agent"] = shielded("orted", is_remote=True)
    return _open_mpi(request, parameters)


def _open_mpi_5(request: MpirunRequest) -> Invocation:
    parameters = {
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "PRTE_MCA_rmaps_default_mapping_policy": "slot:OVERSUBSCRIBE",
        "PRTE_MCA_prte_keep_fqdn_hostnames": "1",
        "PRTE_MCA_plm_ssh_args": " ".join(request.ssh_options),
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
    }
    if request.interfaces:
        parameters["PRTE_MCA_prte_if_include"] = ",".join(request.interfaces)
    # Open MPI 5 also takes the user's choice of these two under its older names.
    if request.own_address and "OMPI_MCA_orte_launch_agent" not in os.environ:
        parameters["PRTE_MCA_prte_launch_agent"] = shielded("prted", is_remote=True)
    if request.own_address and not os.environ.keys() & {"OMPI_MCA_plm_rsh_agent", "OMPI_MCA_plm_ssh_agent"}:
        # Its ssh runs for as long as the job does, and the job is aborted if that dies.
        parameters["PRTE_MCA_plm_ssh_agent"] = shielded("ssh -x", is_remote=False)
    return _open_mpi(request, parameters)


def _hydra_arguments(request: MpirunRequest, variables: Mapping[str, str]) -> list[str]:
    """What MPICH and Intel MPI have in common. Neither counts cores, and their proxies outlive signals."""
    arguments, names = [], [*request.variable_names, *variables]
    # Hydra takes only one list of variables, and the agents cannot do without theirs.
    words = iter(request.extra_arguments)
    for word in words:
        if re.fullmatch(r"--?g?envlist", word):
            names += filter(None, next(words, "").split(","))
        elif not re.fullmatch(r"--?g?envnone", word):
            arguments.append(word)
    arguments += ["-launcher", "ssh"]
    # Hydra would forward every variable, also those that are this host's own.
    if not any(re.fullmatch(r"--?g?envall", word) for word in arguments):
        own = [name for name in request.environment if re.fullmatch(r"(HYDRA|I_MPI)_\w+", name)]
        arguments += ["-genvlist", ",".join(dict.fromkeys([*names, *own]))]
    if request.interfaces:
        arguments += ["-iface", request.interfaces[0]]
    elif request.own_address:
        arguments += ["-localhost", request.own_address]
    return arguments


def _mpich(request: MpirunRequest) -> Invocation:
    variables = {"HYDRA_LAUNCHER_EXTRA_ARGS": " ".join(request.ssh_options)}
    hosts = ",".join(f"{name}:{slots}" for name, slots in request.hosts)
    size = sum(host.slots for host in request.hosts)
    placement = ["-hosts", hosts, "-n", str(size), *request.program]
    return Invocation([*_hydra_arguments(request, variables), *placement], variables)


def _intel(folder: str, request: MpirunRequest) -> Invocation:
    variables = {
        "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS": " ".join(request.ssh_options),
        # The preflight has only shown that this host can log in to the others.
        "I_MPI_HYDRA_BRANCH_COUNT": str(len(request.hosts) + 1),
        "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0",
    }
    if not any(name.startswith("I_MPI_PIN") for name in request.environment) and not any(
        re.search(r"bind|I_MPI_PIN", word) for word in request.extra_arguments
    ):
        variables["I_MPI_PIN"] = "0"
    # The wheel keeps libfabric's providers here, where its launcher does not look.
    if os.path.isdir(providers := os.path.normpath(f"{folder}/../lib/libfabric")):
        variables["FI_PROVIDER_PATH"] = providers
    # An -env would hold only for the first of the sections below.
    arguments = ["-genv" if word == "-env" else word for word in _hydra_arguments(request, variables)]
    # One section for each host: its -hosts takes no slots, and fills a host's cores before it uses the next.
    for name, slots in request.hosts:
        arguments += ["-n", str(slots), "-host", name, *request.program, ":"]
    return Invocation(arguments[:-1], variables)
