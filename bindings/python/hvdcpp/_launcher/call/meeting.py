"""The variables by which ranks meet when no mpirun starts them. Rank 0's runtime serves PMI to the others."""

from __future__ import annotations

import socket
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hvdcpp._elastic.protocol import SOCKET_VARIABLE
from hvdcpp._ipc import REPORT_SOCKET_VARIABLE
from hvdcpp._launcher.base.errors import LaunchError
from hvdcpp._launcher.supervision.spec import Slot
from hvdcpp._machine import LOOPBACK, interface_addresses, reserve_port
from hvdcpp._settings import SETTINGS

JOB_SECRET_VARIABLE = SETTINGS["job_secret"].variable
# A rank must not inherit these. They describe another job, whose launcher started the driver or the cluster.
FOREIGN_VARIABLES = (
    "HVDCPP_JOB_ID",
    "HVDCPP_RESTARTS",
    "HOROVOD_ELASTIC",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_USE_AGENT_STORE",
    JOB_SECRET_VARIABLE,
    REPORT_SOCKET_VARIABLE,
    SOCKET_VARIABLE,
)


class Site(NamedTuple):
    """What a host has for a rank, should it be rank 0."""

    interfaces: Mapping[str, str]  # Their addresses, by name.
    store_port: int  # For torch.distributed's store.
    pmi_port: int


def reserve_site() -> tuple[Site, list[socket.socket]]:
    """This host's site. Its ports stay free for as long as the sockets are open."""
    reservations = [reserve_port(0), reserve_port(0)]
    return Site(interface_addresses(), *(each.getsockname()[1] for each in reservations)), reservations


def without_foreign_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in FOREIGN_VARIABLES}


def interface_names(nics: str | Iterable[str] | None) -> list[str]:
    """Reads Horovod's `nics` argument."""
    if isinstance(nics, str):
        return [name.strip() for name in nics.split(",") if name.strip()]
    return sorted(nics) if isinstance(nics, (set, frozenset)) else list(nics or ())


def interface_variables(interfaces: Sequence[str]) -> dict[str, str]:
    """Keeps NCCL to these interfaces. MPI takes the one over which the ranks have met."""
    return {"NCCL_SOCKET_IFNAME": ",".join(interfaces)} if interfaces else {}


def job_variables(
    host: str, address: str, site: Site, interfaces: Sequence[str], spans_hosts: bool
) -> dict[str, str]:
    """Where the ranks meet. The first three arguments describe rank 0's host.

    With `interfaces`, they meet on the first of those that it has. Raises LaunchError if it has none.
    """
    addresses = [site.interfaces[name] for name in interfaces if name in site.interfaces]
    if interfaces and not addresses:
        wanted, present = " or ".join(interfaces), ", ".join(site.interfaces)
        raise LaunchError(f"nics: host {host} has no interface {wanted}; it has {present}")
    if spans_hosts and addresses:
        addresses = [each for each in addresses if each != LOOPBACK]
        if not addresses:
            raise LaunchError("nics: the ranks are on several hosts, so name an interface besides loopback")
    return {
        "MASTER_ADDR": addresses[0] if addresses else address,
        "MASTER_PORT": str(site.store_port),
        SETTINGS["pmi_port"].variable: str(site.pmi_port),
    }


def rank_variables(slots: Sequence[Slot]) -> list[dict[str, str]]:
    """The place of each rank, under Horovod's names and under torch's."""
    host_names = list(dict.fromkeys(slot.host for slot in slots))
    return [slot.variables() | slot.torchrun_variables(host_names) for slot in slots]
