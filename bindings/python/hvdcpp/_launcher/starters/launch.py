"""Everything before mpirun runs: finds it, checks the hosts, and settles its command line."""

from __future__ import annotations

import collections
import os
import socket
from collections.abc import Mapping, Sequence

from hvdcpp._helpers import helper_command
from hvdcpp._launcher.command_line.options import Options
from hvdcpp._launcher.errors import LaunchError, UsageError
from hvdcpp._launcher.network import interface_addresses
from hvdcpp._launcher.starters.handshake import SECRET_VARIABLE
from hvdcpp._launcher.starters.listener import Listener
from hvdcpp._launcher.starters.mpirun import Launch, Mpirun, find_mpirun
from hvdcpp._launcher.starters.preflight import Preflight
from hvdcpp._launcher.starters.probe import Facts, Question, gather_facts
from hvdcpp._launcher.starters.ssh import Ssh
from hvdcpp._launcher.starters.starter import MpiStarter
from hvdcpp._launcher.supervision.plan import Host, working_directory

_FORWARDED_NAMES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "MKL_NUM_THREADS")
_FORWARDED_PREFIXES = ("HOROVOD_", "HVDCPP_", "NCCL_", "CUDA_", "OMP_", "FI_", "UCX_")
_LOOPBACK = "127.0.0.1"


def forwarded_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name in _FORWARDED_NAMES or name.startswith(_FORWARDED_PREFIXES)
    }


def prepare(options: Options, hosts: Sequence[Host], local_name: str | None) -> MpiStarter:
    """`local_name` is the one among `hosts` that means this host. Raises LaunchError."""
    mpirun = _require_mpirun()
    ssh = Ssh(options.ssh_port, options.ssh_identity_file)
    remote = [host.name for host in hosts if host.name != local_name]
    listener = Listener("" if remote else _LOOPBACK, size=sum(host.slots for host in hosts))

    facts = {local_name: gather_facts(Question((), (), 0))} if local_name else {}
    if remote:
        paths = {mpirun.path: f"MPI ({mpirun.description})", working_directory(): "the working directory"}
        preflight = Preflight(
            ssh, _own_addresses(options.interfaces), listener.port, paths, options.interfaces
        )
        try:
            facts |= preflight.check(remote)
        except LaunchError:
            listener.close()  # An elastic job goes on, and tries again.
            raise
    _refuse_aliases(facts)

    addresses = list(dict.fromkeys(host.hvdrun_address for host in facts.values() if host.hvdrun_address))
    where = [str(listener.port), *(addresses or [_LOOPBACK])]
    environment = {**os.environ, **options.variables(), **ssh.variables(), SECRET_VARIABLE: listener.secret}
    wording = mpirun.word(
        Launch(
            program=helper_command("starters.joining", mpirun.rank_variable, *where),
            extra_arguments=options.mpi_arguments,
            hosts=hosts,
            own_address=addresses[0] if addresses else None,
            variable_names=[name for name in (SECRET_VARIABLE, "LD_LIBRARY_PATH") if name in environment],
            ssh_options=ssh.options(),
            interfaces=options.interfaces if remote else (),
            is_oversubscribed=_is_oversubscribed(hosts, facts),
        )
    )
    command = [mpirun.path, *wording.arguments]
    return MpiStarter(command, {**wording.variables, **environment}, listener, options.start_seconds())


def _require_mpirun() -> Mpirun:
    try:
        return find_mpirun()
    except LaunchError as error:
        raise LaunchError(f"host {socket.gethostname()} lacks the MPI that this job needs: {error}") from None


def _own_addresses(interfaces: Sequence[str]) -> list[str]:
    addresses = interface_addresses()
    if not interfaces:
        return [address for address in addresses.values() if not address.startswith("127.")] or [_LOOPBACK]
    if chosen := [addresses[name] for name in interfaces if name in addresses]:
        return chosen
    wanted, present = " or ".join(interfaces), ", ".join(addresses)
    raise UsageError(f"host {socket.gethostname()} has no interface {wanted}; it has {present}")


def _refuse_aliases(facts: Mapping[str, Facts]) -> None:
    names: dict[tuple[str, int], str] = {}
    for name, host in facts.items():
        first = names.setdefault((host.kernel, host.network), name)
        if first != name:
            raise UsageError(f"{first} and {name} are the same host; list it once, with all its slots")


def _is_oversubscribed(hosts: Sequence[Host], facts: Mapping[str, Facts]) -> bool:
    ranks: collections.Counter[str] = collections.Counter()
    for host in hosts:
        ranks[facts[host.name].kernel] += host.slots
    return any(ranks[host.kernel] > host.cores for host in facts.values())
