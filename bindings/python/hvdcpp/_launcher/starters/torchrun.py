"""The variables of torchrun that are the same on all ranks. `Slot` has those that give a rank's place."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from hvdcpp._launcher.base.errors import UsageError
from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.command_line.options import Options
from hvdcpp._machine import Endpoint

_RUN_ID = os.urandom(16).hex()  # As under torchrun, it outlasts restarts.


def store_endpoint(options: Options, hosts: Sequence[Host], free: Endpoint) -> Endpoint:
    """Where rank 0 serves torch's store. `free` is on its host, and holds unless flags say otherwise."""
    address = options.torchrun.get("master_addr", free.address)
    if len(hosts) > 1 and re.fullmatch(r"localhost|127\.[0-9.]+|::1", address):
        raise UsageError(
            f"--master-addr: the other hosts cannot reach rank 0 at {address}; leave the flag out"
        )
    return Endpoint(address, options.torchrun.get("master_port") or free.port)


def common_variables(options: Options, store: Endpoint, restarts: int) -> dict[str, str]:
    torchrun = options.torchrun
    nccl_errors = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    return {
        "MASTER_ADDR": store.address,
        "MASTER_PORT": str(store.port),
        "ROLE_NAME": torchrun.get("role", "default"),
        "TORCHELASTIC_RUN_ID": torchrun.get("run_id", _RUN_ID),
        "TORCHELASTIC_RESTART_COUNT": str(restarts),
        "TORCHELASTIC_MAX_RESTARTS": str(torchrun.get("max_restarts", options.elastic.get("reset_limit", 0))),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        nccl_errors: os.environ.get(nccl_errors, "1"),
    }
