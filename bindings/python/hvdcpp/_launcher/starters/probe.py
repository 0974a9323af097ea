"""The preflight's program on each host: reads a question from stdin, and prints the host's facts."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hvdcpp import __version__
from hvdcpp._launcher.cores import usable_cores
from hvdcpp._launcher.network import interface_addresses
from hvdcpp._launcher.supervision.loop import start_thread

# Login scripts print too, so the answers are marked. Every version must write VERSION_MARK alike.
VERSION_MARK = "hvdcpp-version:"
FACTS_MARK = "hvdcpp-facts:"

_CONNECT_SECONDS = 2


class Question(NamedTuple):
    paths: Sequence[str]
    addresses: Sequence[str]
    port: int


class Facts(NamedTuple):
    kernel: str  # Equal on containers that share a machine, and so its cores.
    network: int  # Equal, with `kernel`, on two names of one host.
    cores: int
    interfaces: Sequence[str]
    missing_paths: Sequence[str]
    hvdrun_address: str | None


def main() -> None:
    print(f"\n{VERSION_MARK}{__version__}", flush=True)
    print(FACTS_MARK + json.dumps(gather_facts(Question(*json.load(sys.stdin)))))


def gather_facts(question: Question) -> Facts:
    return Facts(
        kernel=Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        network=os.stat("/proc/self/ns/net").st_ino,
        cores=usable_cores(),
        interfaces=list(interface_addresses()),
        missing_paths=[path for path in question.paths if not os.path.exists(path)],
        hvdrun_address=_first_to_answer(question.addresses, question.port),
    )


def _first_to_answer(addresses: Sequence[str], port: int) -> str | None:
    answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def knock(address: str) -> None:
        answer = None
        with contextlib.suppress(OSError), socket.create_connection((address, port), _CONNECT_SECONDS):
            answer = address
        answers.put(answer)

    for address in addresses:
        start_thread(knock, address)
    return next(filter(None, (answers.get() for _ in addresses)), None)
