"""hvdrun for a job whose slots are a scheduler's tasks. It needs neither mpirun nor ssh.

Each `task` connects and offers its slot, and starts an agent there for every start of the ranks.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hvdcpp._elastic.protocol import notice_silence_while_sending
from hvdcpp._ipc import Channel
from hvdcpp._launcher.agent.protocol import Link, StartRank
from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.base.loop import keep_threads_small, start_thread
from hvdcpp._launcher.base.server import Server
from hvdcpp._launcher.call.caller import WORKER_ARGUMENTS, end_with
from hvdcpp._launcher.call.meeting import Site, job_variables, rank_variables
from hvdcpp._launcher.call.task import Offer, StartAgent
from hvdcpp._launcher.command_line.flags import DEFAULT_GRACE_SECONDS
from hvdcpp._launcher.elastic.attempt import Attempt
from hvdcpp._launcher.elastic.commit_store import CommitStore
from hvdcpp._launcher.elastic.restarter import TimeLimit
from hvdcpp._launcher.elastic.settings import Settings
from hvdcpp._launcher.elastic.supervisor import BaseSupervisor
from hvdcpp._launcher.starters.rendezvous import Listener
from hvdcpp._launcher.supervision.job import Job
from hvdcpp._launcher.supervision.logs import FILE_NAMES, Output
from hvdcpp._launcher.supervision.spec import JobSpec
from hvdcpp._launcher.supervision.verdict import History, Verdict
from hvdcpp._machine import allow_open_files

# Tasks take a moment to start, so only after this long is the user told that some are missing.
_PATIENCE_SECONDS = 20


class Request(NamedTuple):
    """What the caller asks for. It comes in a file, to keep secrets off the command line."""

    secret: str
    is_elastic: bool
    start_size: int
    min_size: int
    max_size: int
    reset_limit: int | None
    start_seconds: float
    elastic_seconds: float
    interfaces: Sequence[str]
    python: str | None  # By default a rank runs the Python of its task.
    as_horovod: bool
    shows_time: bool


class _Task(NamedTuple):
    channel: Channel
    offer: Offer
    site: Site
    hvdrun_address: str  # Where it has reached hvdrun.


class _Spec(JobSpec):
    """`tasks` has the task of each rank."""

    def __init__(
        self, hosts: Sequence[Host], tasks: Sequence[_Task], request: Request, variables: Mapping[str, str]
    ) -> None:
        first = tasks[0]
        # A task beside hvdrun has come over loopback. Other hosts reach it where they have reached hvdrun.
        addresses = [first.offer.address, *(task.hvdrun_address for task in tasks)]
        address = next((each for each in addresses if not each.startswith("127.")), first.offer.address)
        meeting = job_variables(hosts[0].name, address, first.site, request.interfaces, len(hosts) > 1)
        super().__init__(
            [], hosts, meeting | dict(variables), DEFAULT_GRACE_SECONDS, Output(request.shows_time)
        )
        self._tasks = tasks
        self._python = request.python
        self._places = rank_variables(self.slots)

    def tag(self, rank: int, kind: int) -> str:
        return f"[{rank}]<{FILE_NAMES[kind]}>:"  # As in Horovod.

    def start_message(self, rank: int, relays_stdin: bool) -> StartRank:
        start, offer = super().start_message(rank, relays_stdin), self._tasks[rank].offer
        variables = start.variables | self._places[rank]
        del variables["HVDCPP_JOB_ID"]  # With it, ranks on several hosts would count on mpirun.
        command = [self._python or offer.python, *WORKER_ARGUMENTS]
        return start._replace(command=command, directory=offer.directory, variables=variables, stdin="empty")


class _Starter:
    """Has each task start an agent."""

    relays_stdin = False

    def __init__(self, tasks: Sequence[_Task], request: Request, address: str) -> None:
        self._tasks = tasks
        self._request = request
        self._listener = Listener(address, len(tasks), request.secret)

    def start(self, job: Job) -> None:
        request, nonce = self._request, os.urandom(16).hex()
        self._listener.start(functools.partial(job.loop.post, job.attach))
        for rank, task in enumerate(self._tasks):
            start = StartAgent(rank, self._listener.port, nonce, request.as_horovod)
            task.channel.send_frame(0, json.dumps(start).encode())
        job.loop.call_later(request.start_seconds, self._check_started, job)

    def finish(self) -> None:
        self._listener.close()

    def explain(self, history: History) -> Verdict | None:
        return None

    def _check_started(self, job: Job) -> None:
        if slots := job.unstarted_slots():
            hosts, seconds = (
                ", ".join(dict.fromkeys(slot.host for slot in slots)),
                self._request.start_seconds,
            )
            job.abort(Verdict(1, f"ranks on {hosts} had not started after {seconds:g} s; see start_timeout"))


class _Attempt(Attempt):
    def _start_message(self, rank: int) -> StartRank:
        return super()._start_message(rank)._replace(carries_commits=self._is_elastic)

    def attach(self, number: int, link: Link) -> None:
        if link.commits and not self._is_elastic:  # Nothing would ever resume from the commits.
            link.commits.socket.close()
            link = link._replace(commits=None)
        super().attach(number, link)

    def lose_task(self, rank: int) -> None:
        """End the ranks, since the scheduler will give that task's cores to something else."""
        cause = "its task was killed, or its host went down"
        self.abort(Verdict(1, f"{self._history.name(rank)} is gone: {cause}"))


class _TaskSupervisor(BaseSupervisor):
    def __init__(self, request: Request, listener: socket.socket) -> None:
        settings = Settings(
            is_elastic=request.is_elastic,
            hosts=(),
            start_size=request.start_size,
            min_size=request.min_size,
            timeout_seconds=request.elastic_seconds,
            notices=(),
            max_size=request.max_size,
            reset_limit=request.reset_limit,
        )
        super().__init__(settings)
        self._request = request
        self._listener = listener
        self._tasks: dict[str, list[_Task]] = collections.defaultdict(list)  # By host.
        self._host_names: dict[tuple[str, str], str] = {}
        self._ranked: list[_Task] = []  # Those of the last attempt, by rank.

    def run(self) -> int:
        """A task that comes too late fails, and the caller then sends SIGINT. The verdict must survive it."""
        signal.signal(signal.SIGINT, lambda number, _frame: self._loop.post(self._on_signal, number))
        exit_code = super().run()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Python removes handlers as it exits.
        return exit_code

    def _time_for_slots(self) -> TimeLimit:
        if self._restarts.count:
            return super()._time_for_slots()
        return TimeLimit(self._request.start_seconds, "start_timeout")

    def _look_for_hosts(self, cleanup: contextlib.ExitStack) -> None:
        server = Server(self._listener, self._request.secret)
        cleanup.callback(server.close)
        server.start(self._follow_task)
        self._loop.call_later(_PATIENCE_SECONDS, setattr, self, "_knows_hosts", True)

    def _follow_task(self, connection: socket.socket, _rank: int, _purpose: int) -> None:
        """Runs on a thread of its own, for as long as the task lives."""
        channel = Channel(connection)
        with contextlib.suppress(OSError):
            notice_silence_while_sending(connection)
            hvdrun_address = connection.getsockname()[0]
            if frame := channel.receive_frame():
                offer, site = json.loads(frame[1])
                task = _Task(channel, Offer(*offer), Site(*site), hvdrun_address)
                self._loop.post(self._add, task)
                channel.receive_frame()
                self._loop.post(self._remove, task)

    def _host_of(self, task: _Task) -> str:
        """Containers may have the same host name. A later one is then named with its address too."""
        name, address = task.offer.host, task.offer.address
        if (name, address) not in self._host_names:
            is_taken = name in self._host_names.values()
            self._host_names[name, address] = f"{name}/{address}" if is_taken else name
        return self._host_names[name, address]

    def _add(self, task: _Task) -> None:
        self._tasks[self._host_of(task)].append(task)
        self._offer_hosts()
        self._knows_hosts |= self._available_slots() >= self._needed_slots()

    def _remove(self, task: _Task) -> None:
        self._tasks[self._host_of(task)].remove(task)
        if isinstance(self._attempt, _Attempt) and task in self._ranked:
            self._attempt.lose_task(self._ranked.index(task))
        task.channel.socket.close()
        self._offer_hosts()

    def _offer_hosts(self) -> None:
        self._pool.offer([Host(name, len(tasks)) for name, tasks in self._tasks.items() if tasks])

    def _create_attempt(
        self, hosts: Sequence[Host], variables: Mapping[str, str], store: CommitStore
    ) -> Attempt:
        self._ranked = [task for name, slots in hosts for task in self._tasks[name][:slots]]
        spec = _Spec(hosts, self._ranked, self._request, variables)
        starter = _Starter(self._ranked, self._request, self._listener.getsockname()[0])
        return _Attempt(spec, starter, self._loop, store, self._restarts.count, self._request.is_elastic)


def main(caller_pid: str, request_fd: str, listener_fd: str) -> None:
    """The caller's child process. Tasks connect to the listening socket that it has inherited."""
    with open(int(request_fd), "rb") as file:
        request = Request(*json.load(file))
    keep_threads_small()
    allow_open_files(2 * request.max_size)
    start_thread(end_with, int(caller_pid))
    sys.exit(_TaskSupervisor(request, socket.socket(fileno=int(listener_fd))).run())
