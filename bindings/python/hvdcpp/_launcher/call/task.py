"""Runs in a task of a scheduler such as Spark: offers its slot to hvdrun, and starts an agent when asked."""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

from hvdcpp._as_horovod import stand_in_variables
from hvdcpp._elastic.protocol import notice_silence_while_sending
from hvdcpp._helpers import helper_command
from hvdcpp._ipc import Channel
from hvdcpp._launcher.agent.protocol import channel_count
from hvdcpp._launcher.call.invitation import Invitation
from hvdcpp._launcher.call.meeting import JOB_SECRET_VARIABLE, reserve_site, without_foreign_variables

_SERVER_NAME = "the driver"


class Offer(NamedTuple):
    """The task's only message to hvdrun has this and its `Site`."""

    host: str
    address: str  # Its own, on the way to hvdrun.
    python: str
    directory: str


class StartAgent(NamedTuple):
    """From hvdrun, for each start of the ranks. It is not encrypted, so it holds no secret."""

    rank: int
    port: int  # Where hvdrun waits for the agent's link.
    nonce: str  # The ranks' secret follows from it and the invitation's, so it never crosses the network.
    as_horovod: bool


def offer_slot(invitation: Invitation, variables: Mapping[str, str]) -> None:
    """Returns when the job is over. The ranks in this slot get `variables`. Raises ConnectionError."""
    site, reservations = reserve_site()
    with contextlib.ExitStack() as cleanup:
        for reservation in reservations:
            cleanup.enter_context(reservation)
        hvdrun = Channel(cleanup.enter_context(invitation.accept(_SERVER_NAME)))
        notice_silence_while_sending(hvdrun.socket)
        invitation = invitation._replace(addresses=[hvdrun.socket.getpeername()[0]])
        offer = Offer(socket.gethostname(), hvdrun.socket.getsockname()[0], sys.executable, os.getcwd())
        hvdrun.send_frame(0, json.dumps([offer, site]).encode())
        while frame := hvdrun.receive_frame():
            start = StartAgent(*json.loads(frame[1]))
            _run_agent(invitation._replace(port=start.port), start, variables)


def _run_agent(invitation: Invitation, start: StartAgent, variables: Mapping[str, str]) -> None:
    """Connect a link to hvdrun, and hand it to an agent, which exits when hvdrun ends the link."""
    with contextlib.ExitStack() as link:
        try:
            purposes = range(channel_count(start.rank))
            sockets = [link.enter_context(invitation.accept(_SERVER_NAME, start.rank, p)) for p in purposes]
        except ConnectionError:
            return  # That start of the ranks is over already, or hvdrun will say that this one never came.
        fds = [connection.fileno() for connection in sockets]
        agent = subprocess.Popen(
            helper_command("agent.main", *map(str, fds)),
            env=_environment(invitation.secret, start, variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=fds,
            start_new_session=True,  # It must outlive the task, to clear up after the rank.
        )
    agent.wait()


def _environment(secret: str, start: StartAgent, variables: Mapping[str, str]) -> dict[str, str]:
    environment = without_foreign_variables({**os.environ, **variables})
    # The scheduler puts the files that it has shipped on the task's search path. The folders of this Python's
    # installation are left out, since the rank may run another.
    own = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    shipped = [entry for entry in sys.path if not entry.startswith(own)]
    search_path = [environment.get("PYTHONPATH"), *shipped]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    if start.as_horovod:
        environment |= stand_in_variables(environment)
    environment[JOB_SECRET_VARIABLE] = hmac.new(secret.encode(), start.nonce.encode(), "sha256").hexdigest()
    return environment
