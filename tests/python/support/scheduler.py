"""Starts ranks as Kubeflow does, with four variables and nothing else. No rank's end affects another.

    python -m support.scheduler PLACE,PLACE,... COMMAND...

There is a place for each rank. It is the name of a test host, "here" for a plain process, "container" for one
with this host's name and network but its own memory and processes, or "nowhere" for a rank that never starts.
"""

import os
import shlex
import socket
import subprocess
import sys

_CONTAINER = ["unshare", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c"]
_OWN_MEMORY = 'mount -t tmpfs tmpfs /dev/shm && "$@"'
_PASSED_ON = ("PATH", "PYTHON", "OMP_", "MPIR_", "FI_", "UCX_", "HVDCPP_", "HOROVOD_")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def in_place(place, command):
    if place == "here":
        return command
    if place == "container":
        return [*_CONTAINER, _OWN_MEMORY, "sh", *command]
    return ["ssh", place, shlex.join(command)]


def main(places, command):
    common = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    common |= {
        "WORLD_SIZE": len(places),
        "MASTER_ADDR": places[0] if places[0].startswith("host") else "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    ranks = {}
    for rank, place in enumerate(places):
        if place != "nowhere":
            variables = [f"{name}={value}" for name, value in {**common, "RANK": rank}.items()]
            ranks[rank] = subprocess.Popen(in_place(place, ["env", *variables, *command]))
    codes = {rank: process.wait() for rank, process in ranks.items()}
    for rank, code in codes.items():
        if code != 0:
            print(f"scheduler: rank {rank} ended with {code}")
    return int(any(codes.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1].split(","), sys.argv[2:]))
