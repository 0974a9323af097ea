"""hvdrun's main program for a job that outlives its ranks."""

from __future__ import annotations

import contextlib
import functools
import signal
import time
from collections.abc import Mapping, Sequence

from hvdcpp._launcher.base.errors import LaunchError
from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.base.writer import notify
from hvdcpp._launcher.command_line.options import Options
from hvdcpp._launcher.elastic.attempt import Attempt
from hvdcpp._launcher.elastic.commit_store import CommitStore
from hvdcpp._launcher.elastic.discovery import Discovery, Result
from hvdcpp._launcher.elastic.restarter import Ended, Restarter
from hvdcpp._launcher.elastic.settings import Settings, settings_from
from hvdcpp._launcher.elastic.state_directory import StateDirectory
from hvdcpp._launcher.starters.builder import JobBuilder
from hvdcpp._launcher.starters.preflight import BadHostsError
from hvdcpp._launcher.starters.ssh import Ssh
from hvdcpp._launcher.supervision.console import print_ending
from hvdcpp._launcher.supervision.job import Usage, signals_to_handle
from hvdcpp._launcher.supervision.verdict import Verdict, signal_name

_HARMLESS_SIGNALS = (signal.SIGTSTP, signal.SIGUSR1, signal.SIGUSR2)


class BaseSupervisor(Restarter[Attempt]):
    """Runs ranks under agents. It takes over this process's signals, children and output."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, notify)
        self._usages: list[Usage] = []
        self._time_table = b""

    def run(self) -> int:
        """Run the job to its end, and return hvdrun's exit code. Raises LaunchError."""
        for notice in self._settings.notices:
            notify(notice)
        with self._loop.handling(signals_to_handle(), self._on_signal), contextlib.ExitStack() as cleanup:
            store = self._open_store(cleanup)
            self._look_for_hosts(cleanup)
            try:
                verdict = self._run_attempts(store)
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

    def _look_for_hosts(self, cleanup: contextlib.ExitStack) -> None:
        """Start whatever offers hosts to the pool while the job runs."""

    def _watch(self, attempt: Attempt) -> Verdict:
        verdict = attempt.watch()
        self._usages += attempt.usages
        self._time_table = attempt.time_table(self._usages)
        return verdict

    def _may_restart(self, attempt: Attempt) -> bool:
        return super()._may_restart(attempt) and not attempt.lost_its_output

    def _on_signal(self, number: int) -> None:
        if number not in _HARMLESS_SIGNALS and not self._ending:
            verb = "interrupted" if number in (signal.SIGINT, signal.SIGQUIT) else "terminated"
            self._ending = Verdict(128 + number, f"{verb} by {signal_name(number)}")
        if self._attempt:
            self._attempt.on_signal(number)
        elif number == signal.SIGTSTP:
            signal.raise_signal(signal.SIGSTOP)


class Supervisor(BaseSupervisor):
    """Runs the job of a command line, on the hosts that it lists or that its discovery script prints."""

    def __init__(self, options: Options, jobs: JobBuilder) -> None:
        super().__init__(settings_from(options))
        self._ssh = Ssh(options.ssh_port, options.ssh_identity_file)
        self._jobs = jobs

    def _spell(self, argument: str) -> str:
        return f"--{argument.replace('_', '-')}"

    def _look_for_hosts(self, cleanup: contextlib.ExitStack) -> None:
        if script := self._settings.discovery_script:
            on_result = functools.partial(self._loop.post, self._on_discovery)
            cleanup.callback(Discovery(script, self._settings.slots_per_host, self._ssh, on_result).close)

    def _create_attempt(
        self, hosts: Sequence[Host], variables: Mapping[str, str], store: CommitStore
    ) -> Attempt | None:
        restarts = self._restarts.count
        try:
            spec, starter = self._jobs.prepare(hosts, variables, restarts)
        except BadHostsError as error:
            self._set_aside(error)
            return None
        return Attempt(spec, starter, self._loop, store, restarts, self._settings.is_elastic)

    def _set_aside(self, error: BadHostsError) -> None:
        """Leave out the hosts that failed their check."""
        self._loop.run_pending()  # Ctrl-C ends the checks too, and is no fault of the hosts.
        if self._ending:
            raise Ended(self._ending)
        now = time.monotonic()
        for host in error.problems:
            self._pool.mark_down(host, now)
        is_short = self._available_slots() < self._needed_slots()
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
