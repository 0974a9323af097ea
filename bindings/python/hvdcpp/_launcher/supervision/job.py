"""Watches the ranks of a job, and ends them all when one fails or a signal comes."""

from __future__ import annotations

import errno
import functools
import os
import signal
from collections.abc import Iterable
from typing import Callable, Protocol

from hvdcpp._launcher.agent.protocol import Exited, Link, Message, Reported, StartFailed, StartRank
from hvdcpp._launcher.agent.relay import send_input
from hvdcpp._launcher.base import processes
from hvdcpp._launcher.base.loop import Loop
from hvdcpp._launcher.base.writer import notify
from hvdcpp._launcher.supervision.console import Console, print_ending
from hvdcpp._launcher.supervision.hints import TORCHRUN_HINT
from hvdcpp._launcher.supervision.rank import Rank
from hvdcpp._launcher.supervision.spec import JobSpec, Slot
from hvdcpp._launcher.supervision.verdict import History, Vanished, Verdict, signal_name
from hvdcpp._limits import describe_error
from hvdcpp._settings import SETTINGS

# A job that must end is gone within two seconds. Survivors get a moment to raise their own errors,
# then SIGTERM, then SIGKILL; after that hvdrun waits only briefly for their last output.
_TERMINATE_SECONDS = 0.3
_KILL_SECONDS = 1.0
_LAST_OUTPUT_SECONDS = 0.3

# The agent of a rank that has finished is kept for this long. Once it exits, mpirun aborts the job if the
# rank did not call MPI_Finalize. The delay lets the other ranks give their better explanation first.
_DISMISS_SECONDS = 1.0

Usage = tuple[int, list[int]]  # A rank, and the figures that it reported.


class Starter(Protocol):
    """A way to bring up one agent for each rank."""

    relays_stdin: bool

    def start(self, job: Job) -> None:
        """See to it that `job.attach` is called for each rank, or else `job.abort`."""

    def finish(self) -> None:
        """Wait briefly for the dismissed agents to go. Called even if `start` raised."""

    def explain(self, history: History) -> Verdict | None:
        """The cause of a failure, where it lies with the starter rather than with a rank."""


class Job:
    """Methods run on the main thread; other threads reach them through `loop.post`."""

    # How long after a failure the survivors get SIGTERM, and all ranks SIGKILL.
    _failure_seconds = (_TERMINATE_SECONDS, _KILL_SECONDS)

    def __init__(self, spec: JobSpec, starter: Starter, loop: Loop | None = None) -> None:
        self.loop = loop or Loop()
        self.console = Console(
            on_error=functools.partial(self.loop.post, self._on_output_error),
            on_hangup=functools.partial(self.loop.post, self._on_hangup),
            output=spec.output,
        )
        self._spec = spec
        self._starter = starter
        self._ranks = [Rank(slot.rank, spec.tag, self.console) for slot in spec.slots]
        self._history = History([slot.host for slot in spec.slots], spec.stdin_rank)
        self._running: set[Rank] = set()
        self._printing: set[Rank] = set()
        self._signalled: set[tuple[Rank, int]] = set()
        self._unattached = len(self._ranks)
        self._verdict: Verdict | None = None
        self._is_interrupted = False  # A signal has told hvdrun to end.
        self._is_in_grace_period = False
        self._has_killed = False
        self._has_given_up = False
        self.is_stopping = False
        self.usages: list[Usage] = []

    def run(self) -> int:
        """Run the job to its end, and return hvdrun's exit code."""
        with self.loop.handling(signals_to_handle(), self.on_signal):
            verdict = self.watch()
        last_lines = self.time_table(self.usages) + verdict.render()
        print_ending(last_lines, verdict.exit_code == 0, self._is_interrupted)
        return verdict.exit_code

    def watch(self) -> Verdict:
        """Start the ranks, and wait until nothing is left of them."""
        with processes.leaving_nothing_behind(), self.loop.raising_memory_errors():
            try:
                self._starter.start(self)
                self.loop.run_until(self._is_over)
            finally:
                self.is_stopping = True
                for rank in self._ranks:
                    rank.dismiss()
                self._starter.finish()
                self._close_links()
                self.console.close()
        if self._verdict:
            return self._verdict
        verdict, unjoined = self._judge(), self._spec.unjoined
        notice = unjoined and unjoined.at_end(len(self._ranks), has_failed=verdict.exit_code != 0)
        if notice and not verdict.summary.endswith(TORCHRUN_HINT):
            notify(notice)
        return verdict

    def time_table(self, usages: Iterable[Usage]) -> bytes:
        """What `--report` prints, if it was asked for."""
        try:
            if not SETTINGS["report"].read({**os.environ, **self._start_message(0).variables}):
                return b""
        except ValueError:
            return b""  # Each rank's init() has refused that value already.
        from hvdcpp._launcher.supervision.time_report import TimeReport

        report = TimeReport()
        for rank, numbers in usages:
            report.add(rank, numbers)
        return report.render().encode()

    def attach(self, number: int, link: Link) -> None:
        """Start a rank through the agent at the other end of `link`."""
        rank = self._ranks[number]
        if self.is_stopping or rank.is_attached:
            link.control.finish_sending()
            return
        self._unattached -= 1
        self._running.add(rank)
        self._printing.add(rank)
        start = self._start_message(number)
        link.control.send(start)
        if start.stdin == "relay":
            send_input(link.streams)
        rank.attach(
            link,
            on_message=functools.partial(self.loop.post, self._on_message, rank),
            on_output_end=functools.partial(self.loop.post, self._on_output_end, rank),
        )

    def unstarted_slots(self) -> list[Slot]:
        return [slot for slot in self._spec.slots if not self._ranks[slot.rank].is_attached]

    def abort(self, verdict: Verdict) -> None:
        if not self.is_stopping:
            self._verdict = verdict
            self._stop(signal.SIGTERM, kill_after=_KILL_SECONDS)

    def _start_message(self, rank: int) -> StartRank:
        return self._spec.start_message(rank, self._starter.relays_stdin)

    def _close_links(self) -> None:
        for rank in self._ranks:
            rank.close()

    def _is_over(self) -> bool:
        awaits_agents = self._unattached > 0 and not self.is_stopping
        return self._has_given_up or not (awaits_agents or self._running or self._printing)

    def _judge(self) -> Verdict:
        if not self._history.has_failed():
            return Verdict(0)
        tails = [rank.stderr_tail() for rank in self._ranks]
        return self._starter.explain(self._history) or self._history.judge(tails)

    def _on_message(self, rank: Rank, message: Message | None) -> None:
        if isinstance(message, Reported) and message.event == "usage":
            self.usages.append((rank.number, message.numbers))
        elif isinstance(message, Reported):
            self._history.note_report(rank.number, message)
            self._notice_unjoined(rank, message.event)
            if message.event == "stalled":  # The rank must be able to print its error, and exit.
                self.console.drop_when_blocked()
        elif rank in self._running:
            self._running.remove(rank)
            ending = message if isinstance(message, (Exited, StartFailed)) else Vanished()
            self._history.note_ending(rank.number, ending)
        if self._history.has_failed() and not self.is_stopping:
            self._stop_after_failure()

    def _notice_unjoined(self, rank: Rank, event: str) -> None:
        if unjoined := self._spec.unjoined:
            unjoined.note(rank.number, event)
            if not self.is_stopping and (notice := unjoined.while_running(len(self._ranks))):
                notify(notice)

    def _on_output_end(self, rank: Rank) -> None:
        self._printing.remove(rank)
        self.loop.call_later(_DISMISS_SECONDS, self._dismiss_unless_stopping, rank)

    def _dismiss_unless_stopping(self, rank: Rank) -> None:
        if not self.is_stopping:
            rank.dismiss()

    def _on_output_error(self, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            self.abort(Verdict(128 + signal.SIGPIPE))
        else:
            # If stderr is the same file, the exit code is all that can name the cause.
            exit_code = 128 + signal.SIGXFSZ if error.errno == errno.EFBIG else 1
            self.abort(Verdict(exit_code, f"cannot write the job's output: {describe_error(error)}"))

    def _on_hangup(self) -> None:
        """A write has found the terminal closed. Its SIGHUP may come later, or never."""
        self._terminate(signal.SIGHUP)

    def on_signal(self, number: int) -> None:
        if number == signal.SIGTSTP:
            self._suspend()
        elif number in (signal.SIGUSR1, signal.SIGUSR2):
            _send_signal(self._ranks, number)
        elif number in (signal.SIGINT, signal.SIGQUIT):
            self._interrupt(number)
        else:
            self._terminate(number)

    def _interrupt(self, number: int) -> None:
        self._is_interrupted = True
        if self.is_stopping:
            self.console.drop_when_blocked()
            self._kill()
        else:
            self._verdict = Verdict(128 + number, f"interrupted by {signal_name(number)}")
            self._stop(signal.SIGINT, kill_after=_KILL_SECONDS)

    def _terminate(self, number: int) -> None:
        """Give the ranks the grace period, even if the job has just begun to end for another reason.

        That reason may be an effect of the same event, which reached a rank or the output's reader first.
        """
        was_interrupted, self._is_interrupted = self._is_interrupted, True
        if was_interrupted or self._has_killed:
            return
        if self._verdict or not self._history.has_failed() or self._history.was_terminated():
            self._verdict = Verdict(128 + number, f"terminated by {signal_name(number)}")
        self._is_in_grace_period = True
        self._begin_to_stop()
        self._signal_ranks(self._ranks, signal.SIGTERM)
        self.loop.call_later(self._spec.grace_seconds, self._kill)

    def _suspend(self) -> None:
        _send_signal(self._ranks, signal.SIGSTOP)
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)  # Returns after `fg`.
        signal.signal(signal.SIGTSTP, handler)
        _send_signal(self._ranks, signal.SIGCONT)

    def _stop_after_failure(self) -> None:
        self._begin_to_stop()
        # The culprit may still be printing its traceback, and its own exit code is wanted.
        culprit = self._history.culprit()
        survivors = [rank for rank in self._ranks if rank.number != culprit]
        terminate_after, kill_after = self._failure_seconds
        self._schedule(terminate_after, self._signal_ranks, survivors, signal.SIGTERM)
        if self._history.has_stalled():  # That culprit is stopped or hangs, and has nothing to print.
            self._schedule(terminate_after, _send_signal, [self._ranks[culprit]], signal.SIGKILL)
        self._schedule(kill_after, self._kill)

    def _stop(self, number: int, kill_after: float) -> None:
        self._begin_to_stop()
        self._signal_ranks(self._ranks, number)
        self._schedule(kill_after, self._kill)

    def _begin_to_stop(self) -> None:
        self.is_stopping = True
        self.console.drop_when_blocked()

    def _schedule(self, seconds: float, step: Callable[..., None], *arguments: object) -> None:
        """Take a step of a quick ending later, unless the grace period has begun by then."""

        def take() -> None:
            if not self._is_in_grace_period:
                step(*arguments)

        self.loop.call_later(seconds, take)

    def _signal_ranks(self, ranks: Iterable[Rank], number: int) -> None:
        """Send a signal that ends the job. Each rank gets it once, since its handler may be saving."""
        fresh = [rank for rank in ranks if (rank, number) not in self._signalled]
        self._signalled.update((rank, number) for rank in fresh)
        _send_signal(fresh, number)

    def _kill(self) -> None:
        self._has_killed = True
        _send_signal(self._ranks, signal.SIGKILL)
        self.loop.call_later(_LAST_OUTPUT_SECONDS, self._give_up)

    def _give_up(self) -> None:
        """Stop waiting for hosts that no longer answer, but not for a slow reader of the output."""
        if self._is_worth_waiting():
            self.loop.call_later(_LAST_OUTPUT_SECONDS, self._give_up)
        else:
            self._has_given_up = True

    def _is_worth_waiting(self) -> bool:
        return self.console.has_written_within(_LAST_OUTPUT_SECONDS) and not self._is_interrupted


def _send_signal(ranks: Iterable[Rank], number: int) -> None:
    for rank in ranks:
        rank.send_signal(number)


def signals_to_handle() -> list[int]:
    numbers = [signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGTSTP, signal.SIGUSR1, signal.SIGUSR2]
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [*numbers] if is_under_nohup else [*numbers, signal.SIGHUP]
