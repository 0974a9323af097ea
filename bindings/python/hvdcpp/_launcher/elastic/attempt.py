"""One start of the ranks, in a job whose commits hvdrun keeps."""

from __future__ import annotations

import functools
import signal
import socket
import time

from hvdcpp._elastic.protocol import notice_silence
from hvdcpp._launcher.agent.protocol import Link, Message, Reported, StartRank
from hvdcpp._launcher.base.loop import Loop
from hvdcpp._launcher.elastic.commit_store import CommitStore, Receiver
from hvdcpp._launcher.supervision.job import Job, Starter
from hvdcpp._launcher.supervision.rank import Rank
from hvdcpp._launcher.supervision.spec import JobSpec

# How long after a failure the other ranks get SIGTERM, and all ranks SIGKILL. Both times are short, since
# the ranks have nothing to save and training should go on within a second.
_ELASTIC_FAILURE_SECONDS = (0.0, 0.4)


class Attempt(Job):
    """A job that is over only when rank 0's commits have reached the store, or never can."""

    def __init__(
        self, spec: JobSpec, starter: Starter, loop: Loop, store: CommitStore, restarts: int, is_elastic: bool
    ) -> None:
        super().__init__(spec, starter, loop)
        self.left_for_other_hosts = False
        self.lost_its_output = False
        self._store = store
        self._restarts = restarts
        self._is_elastic = is_elastic
        self._receiver: Receiver | None = None
        self._expects_commits = False
        self._killed_at = 0.0
        self._hosts_have_changed = False
        self._remote_ranks: set[int] = set()
        if is_elastic:
            self._failure_seconds = _ELASTIC_FAILURE_SECONDS

    def announce_hosts(self, have_changed: bool) -> None:
        """Tell rank 0 whether the hosts have changed. If they have, the ranks leave at their next commit."""
        if self._receiver and have_changed != self._hosts_have_changed:
            self._hosts_have_changed = have_changed
            self._receiver.announce_hosts(have_changed)

    def host_to_blame(self) -> str | None:
        if self._verdict is not None or not self._history.has_failed():
            return None
        culprit = self._history.culprit()
        # mpirun ends the other ranks when it loses a host, and the lost one cannot be hvdrun's own.
        if self._history.was_ended_from_outside() and culprit not in self._remote_ranks:
            return None
        return self._spec.slots[culprit].host

    def attach(self, number: int, link: Link) -> None:
        is_wanted = not self.is_stopping and not self._ranks[number].is_attached
        super().attach(number, link)
        if not is_wanted:
            return
        if _is_remote(link.control.socket):
            self._remote_ranks.add(number)
        if self._is_elastic:
            for channel in link.channels():
                notice_silence(channel.socket)
        if link.commits:
            self._expects_commits = True
            self._receiver = Receiver(
                self._store,
                link.commits.socket,
                self._restarts,
                is_remote=number in self._remote_ranks,
                on_last_offer=functools.partial(self.loop.post, self._let_ranks_leave),
                on_end=functools.partial(self.loop.post, self._on_last_commit),
            )

    def _start_message(self, rank: int) -> StartRank:
        return super()._start_message(rank)._replace(carries_commits=True, is_elastic=self._is_elastic)

    def _on_message(self, rank: Rank, message: Message | None) -> None:
        if self._is_elastic and isinstance(message, Reported) and message.event == "raised":
            self._history.note_exception(rank.number)
        super()._on_message(rank, message)

    def _let_ranks_leave(self) -> None:
        if not self.is_stopping:
            self.is_stopping = self.left_for_other_hosts = True
            self._schedule(self._spec.grace_seconds, self._stop, signal.SIGTERM, self._failure_seconds[1])

    def _on_last_commit(self) -> None:
        self._expects_commits = False

    def _on_output_error(self, error: OSError) -> None:
        self.lost_its_output = True
        super()._on_output_error(error)

    def _on_hangup(self) -> None:
        self.lost_its_output = True
        super()._on_hangup()

    def _is_over(self) -> bool:
        return super()._is_over() and (self._has_given_up or not self._expects_commits)

    def _is_worth_waiting(self) -> bool:
        self._killed_at = self._killed_at or time.monotonic()
        if self._expects_commits and self._receiver and self._receiver.may_still_receive(self._killed_at):
            return True
        return super()._is_worth_waiting()

    def _close_links(self) -> None:
        if self._receiver:
            self._receiver.close()
        super()._close_links()


def _is_remote(connection: socket.socket) -> bool:
    try:
        return (
            connection.family != socket.AF_UNIX and connection.getpeername()[0] != connection.getsockname()[0]
        )
    except OSError:
        return True
