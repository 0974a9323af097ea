"""One start of the actors of an elastic job."""

from __future__ import annotations

import contextlib
import functools
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray

from hvdcpp._elastic.protocol import notice_silence
from hvdcpp._launcher.base.loop import Loop, start_thread
from hvdcpp._launcher.base.server import Server
from hvdcpp._launcher.call.invitation import Invitation, listen
from hvdcpp._launcher.command_line.flags import DEFAULT_GRACE_SECONDS
from hvdcpp._launcher.elastic.commit_store import CommitStore, Receiver
from hvdcpp._launcher.supervision.verdict import Verdict
from hvdcpp.ray._ranks import Failure, Ranks, kill


class Attempt:
    """Calls `fn` on the ranks, and then kills them. `hosts` has the discovered name of each rank's host."""

    def __init__(
        self,
        ranks: Ranks,
        hosts: Sequence[str],
        fn: Callable[[Any], Any],
        loop: Loop,
        store: CommitStore,
        restarts: int,
    ) -> None:
        self.left_for_other_hosts = False
        self.results: list[Any] = []
        self._ranks = ranks
        self._hosts = hosts
        self._fn = fn
        self._loop = loop
        self._store = store
        self._restarts = restarts
        self._is_remote = ranks.locations[0].node_id != ray.get_runtime_context().get_node_id()
        self._receiver: Receiver | None = None
        self._expects_commits = False
        self._hosts_have_changed = False
        self._has_ended = False
        self._failure: Failure | None = None
        self._error: Exception | None = None  # One of the driver's own.

    def watch(self) -> Verdict:
        listener, invitation = listen(spans_hosts=self._is_remote)
        with contextlib.ExitStack() as cleanup:
            server = Server(listener, invitation.secret)
            cleanup.callback(server.close)
            server.start(functools.partial(self._loop.post, self._attach))
            cleanup.callback(self._close_receiver)
            try:
                start_thread(self._call_ranks, invitation)
                self._loop.run_until(lambda: self._has_ended)
            finally:
                kill(self._ranks.actors)
            killed_at, receiver = time.monotonic(), self._receiver
            if receiver:
                self._loop.run_until(
                    lambda: not (self._expects_commits and receiver.may_still_receive(killed_at))
                )
        if self._error:
            raise self._error
        if self._failure:
            return Verdict(1, self._failure.summary(), [str(self._failure.error).encode(errors="replace")])
        return Verdict(0)

    def announce_hosts(self, have_changed: bool) -> None:
        if self._receiver and have_changed != self._hosts_have_changed:
            self._hosts_have_changed = have_changed
            self._receiver.announce_hosts(have_changed)

    def host_to_blame(self) -> str | None:
        if self._failure is None or self._failure.is_consequence():
            return None
        return self._hosts[self._failure.rank]

    def _call_ranks(self, invitation: Invitation) -> None:
        """Runs on a thread, so that the loop can follow the hosts meanwhile."""
        try:
            self._failure = self._prepare(invitation) or self._execute()
        except Exception as error:
            self._error = error
        self._loop.post(self._end)

    def _prepare(self, invitation: Invitation) -> Failure | None:
        ranks = self._ranks
        return (
            ranks.prepare()
            or ranks.collect([ranks.actors[0].start_uploader.remote(invitation)])[1]
            or ranks.start_executables()
        )

    def _execute(self) -> Failure | None:
        shared = ray.put(self._fn)
        calls = [actor.execute_elastic.remote(shared) for actor in self._ranks.actors]
        self.results, failure = self._ranks.collect(calls)
        if self.left_for_other_hosts:  # All ranks get the grace period for their `finally` blocks.
            ray.wait(calls, num_returns=len(calls))
        elif failure is None:
            self._ranks.leave()
        return failure

    def _end(self) -> None:
        self._has_ended = True

    def _attach(self, uploader: socket.socket, _rank: int, _purpose: int) -> None:
        if self._has_ended or self._receiver:
            uploader.close()
            return
        notice_silence(uploader)
        self._uploader = uploader
        self._expects_commits = True
        self._receiver = Receiver(
            self._store,
            uploader,
            self._restarts,
            self._is_remote,
            on_last_offer=self._on_last_offer,
            on_end=functools.partial(self._loop.post, self._on_last_commit),
        )

    def _on_last_offer(self) -> None:
        """Runs on the receiver's thread, before any rank leaves."""
        self.left_for_other_hosts = True
        self._loop.post(self._loop.call_later, DEFAULT_GRACE_SECONDS, self._end)

    def _on_last_commit(self) -> None:
        self._expects_commits = False

    def _close_receiver(self) -> None:
        if self._receiver:
            self._receiver.close()
            self._uploader.close()
