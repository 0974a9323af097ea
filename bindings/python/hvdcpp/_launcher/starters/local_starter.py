"""Starts the agents of a job that runs on this host alone."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import time

from hvdcpp._helpers import helper_command
from hvdcpp._launcher.agent.protocol import Channel, Link, channel_count
from hvdcpp._launcher.base.errors import LaunchError
from hvdcpp._launcher.supervision.job import Job
from hvdcpp._launcher.supervision.verdict import History, Verdict
from hvdcpp._limits import describe_error

_EXIT_SECONDS = 0.3


class LocalStarter:
    relays_stdin = False

    def __init__(self) -> None:
        self._agents: list[subprocess.Popen[bytes]] = []

    def start(self, job: Job) -> None:
        for slot in job.unstarted_slots():
            try:
                link = self._start_agent(slot.rank)
            except OSError as error:
                raise LaunchError(
                    f"cannot start rank {slot.rank}: {describe_error(error)}; see `ulimit -a`"
                ) from None
            job.attach(slot.rank, link)

    def finish(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        with contextlib.suppress(subprocess.TimeoutExpired):
            for agent in self._agents:
                agent.wait(deadline - time.monotonic())

    def explain(self, history: History) -> Verdict | None:
        return None

    def _start_agent(self, rank: int) -> Link:
        own_ends, agent_ends = zip(*(socket.socketpair() for _ in range(channel_count(rank))))
        with contextlib.ExitStack() as closing:
            for end in agent_ends:
                closing.enter_context(end).set_inheritable(True)
            agent = subprocess.Popen(
                helper_command("agent.main", *(str(end.fileno()) for end in agent_ends)),
                close_fds=False,  # The command may name one of hvdrun's, as in `<(...)`.
                start_new_session=True,  # Signals from the terminal go to hvdrun alone.
            )
        self._agents.append(agent)
        return Link(*map(Channel, own_ends))
