"""The parent of one rank: runs it, reports on it and clears up after it.

The agent outlives its rank until hvdrun ends the control connection. That also happens when hvdrun
is killed, and the agent then kills all that the rank started.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sched
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Mapping

from hvdcpp._elastic.protocol import SOCKET_VARIABLE, notice_silence
from hvdcpp._ipc import REPORT_SOCKET_VARIABLE
from hvdcpp._launcher.agent.protocol import Channel, Exited, Link, Reported, Signal, StartFailed, StartRank
from hvdcpp._launcher.agent.python_watch import PythonWatch
from hvdcpp._launcher.agent.relay import OutputRelay, relay_input
from hvdcpp._launcher.agent.reports import ReportSocket
from hvdcpp._launcher.base import processes
from hvdcpp._launcher.base.loop import keep_threads_small
from hvdcpp._launcher.elastic.uploader import Uploader
from hvdcpp._limits import Limits
from hvdcpp._machine import THREAD_COUNT_VARIABLES, reserve_port, thread_count, usable_cores

# What a rank leaves running first gets a moment to end by itself: a `tee` flushes, and
# multiprocessing's tracker removes its files.
_TERMINATE_LEFTOVERS_SECONDS = 0.15
_KILL_LEFTOVERS_SECONDS = 0.5
_EXIT_DELAY_SECONDS = 0.3

# The rank's children do not get these. If a DataLoader's worker died of one, the rank would get an
# exception while it saves its checkpoint.
_SIGNALS_FOR_THE_RANK_ALONE = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# The agent survives these and does not pass them on. mpirun and batch systems send them to the whole process
# group, so the rank has got them too.
SIGNALS_TO_OUTLIVE = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def main(*fds: str) -> None:
    """Serve the hvdrun that started this process and passed it the sockets of a link."""
    sockets = [socket.socket(fileno=int(fd)) for fd in fds]
    for connection in sockets:
        connection.set_inheritable(False)
    serve(Link(*map(Channel, sockets)))


def serve(link: Link) -> None:
    start = link.control.receive()
    if not isinstance(start, StartRank):
        return
    keep_threads_small()
    if start.is_elastic:
        notice_silence(link.control.socket)
    uploader = Uploader(link.commits) if link.commits and start.carries_commits else None
    with processes.leaving_nothing_behind(), contextlib.ExitStack() as cleanup:
        signals = _listen_for_signals()
        reports = ReportSocket()
        sockets = {REPORT_SOCKET_VARIABLE: reports.name, SOCKET_VARIABLE: uploader.name if uploader else ""}
        try:
            if start.store_port:
                cleanup.enter_context(reserve_port(start.store_port))
            rank = _spawn(start, sockets)
        except OSError as error:
            link.control.send(_explain(error, start))
            link.streams.finish_sending()
            if uploader:
                uploader.finish()
            while link.control.receive() is not None:
                pass
        else:
            _Agent(link, rank, reports, signals, uploader).run(start.python_patience)


def _listen_for_signals() -> socket.socket:
    """A socket that receives a byte with the number of each signal."""
    reader, writer = socket.socketpair()
    reader.setblocking(False)
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, *SIGNALS_TO_OUTLIVE):
        signal.signal(number, lambda *_: None)
    # hvdrun blocks these for mpirun, and Hydra hands that on. The rank must get them.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS_TO_OUTLIVE)
    return reader


def _spawn(start: StartRank, sockets: Mapping[str, str]) -> subprocess.Popen[bytes]:
    environment = {**os.environ, **start.variables, **sockets}
    if not any(environment.get(name) for name in THREAD_COUNT_VARIABLES):
        share = usable_cores() // int(environment["HOROVOD_LOCAL_SIZE"])
        environment["OMP_NUM_THREADS"] = str(max(1, share))
    # hvdrun knows neither a login script's thread count, nor the CPUs that a batch system gave this agent.
    binds = len(start.cpus) >= max(1, thread_count(environment)) and os.sched_getaffinity(0) >= {*start.cpus}
    die_with_agent = processes.die_with_parent(signal.SIGKILL)

    def prepare() -> None:
        die_with_agent()
        if binds:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, start.cpus)

    return subprocess.Popen(
        start.command,
        cwd=start.directory,
        env=environment,
        stdin={"inherit": None, "relay": subprocess.PIPE, "empty": subprocess.DEVNULL}[start.stdin],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        close_fds=False,  # MPICH reaches its launcher through an inherited descriptor.
        preexec_fn=prepare,
    )


def _explain(error: OSError, start: StartRank) -> StartFailed:
    if error.errno in (errno.EADDRINUSE, errno.EACCES) and not error.filename:
        advice = "name another with --master-port, or leave that flag out"
        return StartFailed(f"port {start.store_port}: {error.strerror}; {advice}", exit_code=1)
    reason = f"{error.filename or start.command[0]}: {error.strerror}"
    return StartFailed(reason, exit_code=127 if isinstance(error, FileNotFoundError) else 126)


class _Agent:
    def __init__(
        self,
        link: Link,
        rank: subprocess.Popen[bytes],
        reports: ReportSocket,
        signals: socket.socket,
        uploader: Uploader | None,
    ) -> None:
        assert rank.stdout
        assert rank.stderr
        self._control = link.control
        self._rank = rank
        self._reports = reports
        self._signals = signals
        self._uploader = uploader
        self._output = OutputRelay(rank.stdout, rank.stderr, link.streams)
        if rank.stdin:
            relay_input(link.streams, rank.stdin)
        self._timers = sched.scheduler()
        self._python_watch = PythonWatch(self._timers, self._control.send)
        self._passed_on: set[int] = set()
        self._limits = Limits()
        self._was_signalled = False
        self._is_dismissed = False

    def run(self, python_patience: float | None) -> None:
        if python_patience:
            self._python_watch.start(python_patience)
        with selectors.DefaultSelector() as selector:
            selector.register(self._control.socket, selectors.EVENT_READ, self._handle_message)
            selector.register(self._reports.socket, selectors.EVENT_READ, self._forward_reports)
            selector.register(self._signals, selectors.EVENT_READ, self._reap)
            while not self._is_dismissed:
                for key, _ in selector.select(self._timers.run(blocking=False)):
                    key.data()
        if self._rank.returncode is None:
            # hvdrun is gone. mpirun may kill the other agents as soon as this one exits, so they get a
            # moment to clear up after their ranks.
            processes.kill_descendants()
            time.sleep(_EXIT_DELAY_SECONDS)
        elif self._uploader:
            self._uploader.finish()
            self._uploader.join()

    def _handle_message(self) -> None:
        message = self._control.receive()
        if not isinstance(message, Signal):
            self._is_dismissed = True
            return
        self._passed_on.add(message.number)
        if message.number == signal.SIGKILL:
            processes.kill_descendants()
        elif message.number not in _SIGNALS_FOR_THE_RANK_ALONE:
            self._signal_all(message.number)
        elif self._rank.returncode is None:
            processes.send_signal([self._rank.pid], message.number)
            if message.number == signal.SIGTERM:  # A stopped rank could not act on it.
                processes.send_signal([self._rank.pid], signal.SIGCONT)

    def _forward_reports(self) -> None:
        for report in self._reports.take():
            self._control.send(report)
            if report.event == "arrived":
                self._python_watch.stop()

    def _reap(self) -> None:
        self._note_signals()
        if self._rank.returncode is None:
            # A wrapper script may have set limits of its own. They can be read until the rank is reaped.
            with contextlib.suppress(OSError):
                self._limits = Limits.of(self._rank.pid)
        for pid, returncode in processes.reap_children():
            if pid == self._rank.pid:
                self._rank.returncode = returncode
                self._python_watch.stop()
                self._report_exit(returncode)
                self._end_leftovers()
        if not processes.has_children():
            self._finish_relaying()

    def _note_signals(self) -> None:
        with contextlib.suppress(BlockingIOError):
            numbers = self._signals.recv(4096)
            self._was_signalled |= signal.SIGTERM in numbers or signal.SIGINT in numbers

    def _report_exit(self, returncode: int) -> None:
        self._forward_reports()  # hvdrun must know whom the rank lost before it judges the exit.
        if self._limits != Limits():
            self._control.send(Reported("limits", list(self._limits)))
        if -returncode in self._passed_on:
            self._control.send(Exited(returncode, "hvdrun"))
        else:
            self._control.send(Exited(returncode, "others" if self._was_signalled else "itself"))

    def _end_leftovers(self) -> None:
        self._timers.enter(_TERMINATE_LEFTOVERS_SECONDS, 0, self._signal_all, (signal.SIGTERM,))
        self._timers.enter(_KILL_LEFTOVERS_SECONDS, 0, self._kill_leftovers)

    def _kill_leftovers(self) -> None:
        # If hvdrun is ending the job, it decides when to kill. The rank may have been a shell script
        # whose child still has a checkpoint to save.
        if self._passed_on & {signal.SIGTERM, signal.SIGINT}:
            return
        if processes.has_children():
            processes.kill_descendants()
        self._finish_relaying()

    def _finish_relaying(self) -> None:
        self._output.finish()
        if self._uploader:
            self._uploader.finish()

    def _signal_all(self, number: int) -> None:
        if processes.has_children():
            processes.send_signal(processes.descendants(), number)
