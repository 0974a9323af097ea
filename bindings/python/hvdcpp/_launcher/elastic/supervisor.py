"""Starts the ranks again and again, until the job is done or must stop."""

from __future__ import annotations

import contextlib
import functools
import math
import signal
import time
from collections.abc import Sequence
from typing import Callable

from hvdcpp._launcher.base.errors import LaunchError
from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.base.loop import Loop
from hvdcpp._launcher.base.writer import notify
from hvdcpp._launcher.command_line.options import Options
from hvdcpp._launcher.elastic.attempt import Attempt
from hvdcpp._launcher.elastic.commit_store import CommitStore
from hvdcpp._launcher.elastic.discovery import Discovery, Result
from hvdcpp._launcher.elastic.policy import HostPool, Restarts
from hvdcpp._launcher.elastic.settings import settings_from
from hvdcpp._launcher.elastic.state_directory import StateDirectory
from hvdcpp._launcher.starters.builder import JobBuilder
from hvdcpp._launcher.starters.preflight import BadHostsError
from hvdcpp._launcher.starters.ssh import Ssh
from hvdcpp._launcher.supervision.console import print_ending
from hvdcpp._launcher.supervision.job import Usage, signals_to_handle
from hvdcpp._launcher.supervision.verdict import Verdict, signal_name

_REVIEW_SECONDS = 0.5
_REPEAT_SECONDS = 300
_HARMLESS_SIGNALS = (signal.SIGTSTP, signal.SIGUSR1, signal.SIGUSR2)


class _Ended(Exception):
    """The job is over."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Supervisor:
    def __init__(self, options: Options, jobs: JobBuilder) -> None:
        self._settings = settings_from(options)
        self._ssh = Ssh(options.ssh_port, options.ssh_identity_file)
        self._jobs = jobs
        self._loop = Loop()
        self._pool = HostPool(self._settings.max_size, self._settings.cooldown_range)
        self._pool.offer(self._settings.hosts)
        self._restarts = Restarts(self._settings.reset_limit, self._settings.max_restarts)
        self._attempt: Attempt | None = None
        self._hosts: Sequence[Host] = ()  # Those of the last attempt.
        self._knows_hosts = bool(self._settings.hosts)
        self._complained_at: dict[str, float] = {}
        self._usages: list[Usage] = []
        self._time_table = b""
        self._ending: Verdict | None = None

    def run(self) -> int:
        """Run the job to its end, and return hvdrun's exit code. Raises LaunchError."""
        for notice in self._settings.notices:
            notify(notice)
        with self._loop.handling(signals_to_handle(), self._on_signal), contextlib.ExitStack() as cleanup:
            store = self._open_store(cleanup)
            if script := self._settings.discovery_script:
                on_result = functools.partial(self._loop.post, self._on_discovery)
                cleanup.callback(Discovery(script, self._settings.slots_per_host, self._ssh, on_result).close)
            self._review_regularly()
            try:
                while True:
                    self._run_ranks(store)
            except _Ended as end:
                verdict = end.verdict
            except LaunchError as error:  # By now the output may be blocked, which `print_ending` allows for.
                verdict = Verdict(error.exit_code, str(error))
            if verdict.exit_code == 0 and self._settings.state_directory and not store.has_stored:
                notify(
                    "--state-dir holds nothing: the script called no state.commit() under @hvd.elastic.run"
                )
        print_ending(self._time_table + verdict.render(), verdict.exit_code == 0, self._ending is not None)
        return verdict.exit_code

    def _open_store(self, cleanup: contextlib.ExitStack) -> CommitStore:
        directory = None
        if self._settings.state_directory:
            directory = StateDirectory(self._settings.state_directory)
            cleanup.callback(directory.close)
        store = CommitStore(directory, notify)
        cleanup.callback(store.close)
        if store.commit:
            notify(f"resuming from {store.commit.origin}")
        return store

    def _run_ranks(self, store: CommitStore) -> None:
        store.begin_attempt()
        self._attempt = attempt = self._prepare_attempt(store)
        verdict = attempt.watch()
        self._usages += attempt.usages
        self._time_table = attempt.time_table(self._usages)
        self._attempt = None
        self._loop.run_pending()  # A signal may have come as the ranks ended.

        failure = None if attempt.left_for_other_hosts else verdict
        may_restart = self._settings.is_elastic or self._settings.max_restarts
        if failure and (failure.exit_code == 0 or attempt.lost_its_output or not may_restart):
            raise _Ended(failure)
        if self._ending:
            raise _Ended(self._ending)
        if refusal := self._restarts.request(failure, has_committed=store.has_progressed()):
            notify(refusal.reason)
            raise _Ended(refusal.verdict)
        notify(failure.summary if failure else "the hosts have changed")
        if failure and self._settings.is_elastic and (host := attempt.host_to_blame()):
            self._blacklist(host)

    def _blacklist(self, host: str) -> None:
        now = time.monotonic()
        seconds = self._pool.blacklist(host, now)
        if host not in dict(self._pool.choose(self._settings.min_size, now)):
            notify(f"host {host} is blacklisted" + ("" if seconds == math.inf else f" for {seconds:.0f} s"))

    def _prepare_attempt(self, store: CommitStore) -> Attempt:
        settings, restarts = self._settings, self._restarts.count
        needed = settings.min_size if restarts else settings.start_size
        deadline = time.monotonic() + settings.timeout_seconds
        variables = {"HOROVOD_ELASTIC": "1", "HVDCPP_RESTARTS": str(restarts)} if settings.is_elastic else {}
        while True:
            hosts = self._await_hosts(needed, deadline)
            try:
                spec, starter = self._jobs.prepare(hosts, variables, restarts)
            except BadHostsError as error:
                self._set_aside(error, needed)
                continue
            self._hosts = hosts
            self._pool.mark_in_use(hosts)
            if restarts:
                start = "the last commit" if store.commit else "the beginning"
                notify(f"restart {restarts}: from {start}, on {', '.join(f'{n}:{s}' for n, s in hosts)}")
            return Attempt(spec, starter, self._loop, store, restarts, settings.is_elastic)

    def _await_hosts(self, needed: int, deadline: float) -> list[Host]:
        def slots() -> int:
            return sum(host.slots for host in self._pool.choose(needed, time.monotonic()))

        def wait_until(is_done: Callable[[], bool]) -> None:
            self._loop.run_until(lambda: is_done() or bool(self._ending) or time.monotonic() > deadline)

        self._loop.run_pending()
        wait_until(lambda: self._knows_hosts)
        if slots() < needed and not self._ending and self._knows_hosts:
            self._complain(f"waiting for {needed} slots, of which {slots()} are there; see --elastic-timeout")
        wait_until(lambda: slots() >= needed)
        if self._ending:
            raise _Ended(self._ending)
        if slots() < needed:
            raise LaunchError(
                f"timed out after {self._settings.timeout_seconds:g} s of waiting for {needed} slots, of "
                f"which {slots()} are there; add hosts, ask for fewer ranks or raise --elastic-timeout"
            )
        return self._pool.choose(needed, time.monotonic())

    def _set_aside(self, error: BadHostsError, needed: int) -> None:
        """Leave out the hosts that failed their check."""
        self._loop.run_pending()  # Ctrl-C ends the checks too, and is no fault of the hosts.
        if self._ending:
            raise _Ended(self._ending)
        now = time.monotonic()
        for host in error.problems:
            self._pool.mark_down(host, now)
        is_short = sum(host.slots for host in self._pool.choose(needed, now)) < needed
        if is_short and self._settings.hosts and not self._hosts:
            raise error  # A fixed list that has never worked is a mistake, and waiting will not mend it.
        for host, problem in error.problems.items():
            self._complain(f"host {host} {problem}")

    def _on_discovery(self, result: Result) -> None:
        if result.failure and not self._knows_hosts:
            self._ending = self._ending or Verdict(1, f"the host discovery script {result.failure}")
            return
        self._knows_hosts = True
        keeps = "; the job keeps the hosts that it has"
        if result.failure:
            self._complain(f"the host discovery script {result.failure}{keeps}")
        elif result.unreachable and not result.hosts:
            name, reason = next(iter(result.unreachable.items()))
            self._complain(
                f"the host discovery script printed no host that answers ({name}: {reason}){keeps}"
            )
        else:
            for name, reason in result.unreachable.items():
                self._complain(f"discovered host {name} is left out until it answers: {reason}")
            self._pool.offer(result.hosts)
            self._review()

    def _complain(self, message: str) -> None:
        """Report a problem, but not again for a while, since the same one tends to come up each second."""
        now = time.monotonic()
        self._complained_at = {
            said: at for said, at in self._complained_at.items() if now < at + _REPEAT_SECONDS
        }
        if message not in self._complained_at:
            self._complained_at[message] = now
            notify(message)

    def _review_regularly(self) -> None:
        """Wakes the loop regularly, since no event marks the end of a cooldown or of a time limit."""
        self._review()
        self._loop.call_later(_REVIEW_SECONDS, self._review_regularly)

    def _review(self) -> None:
        """Tell the ranks whether the job should move to other hosts."""
        if self._attempt:
            wanted = self._pool.choose(self._settings.min_size, time.monotonic())
            self._attempt.announce_hosts(have_changed=dict(wanted) != dict(self._hosts))

    def _on_signal(self, number: int) -> None:
        if number not in _HARMLESS_SIGNALS and not self._ending:
            verb = "interrupted" if number in (signal.SIGINT, signal.SIGQUIT) else "terminated"
            self._ending = Verdict(128 + number, f"{verb} by {signal_name(number)}")
        if self._attempt:
            self._attempt.on_signal(number)
        elif number == signal.SIGTSTP:
            signal.raise_signal(signal.SIGSTOP)
