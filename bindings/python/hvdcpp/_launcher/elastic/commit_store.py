"""Runs in hvdrun: holds the last commit while ranks come and go, and writes it to the state directory."""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
import time
from typing import Callable

from hvdcpp._elastic.memory import allocate, are_equal
from hvdcpp._elastic.protocol import (
    SILENCE_SECONDS,
    CommitChannel,
    HostsChanged,
    Message,
    Offer,
    Received,
    Resume,
    Stored,
)
from hvdcpp._launcher.base.loop import start_thread
from hvdcpp._launcher.elastic.state_directory import Commit, StateDirectory
from hvdcpp._limits import describe_error

_STALLED_SECONDS = 2


class CommitStore:
    """Holds the last commit in memory. A thread of its own writes commits to `directory`, if there is one.

    `report` may be called on any thread.
    """

    def __init__(self, directory: StateDirectory | None, report: Callable[[str], None]) -> None:
        self.commit = directory.load(report) if directory else None
        self.has_stored = self.commit is not None  # Whether any commit has gone to the directory.
        self._has_new_bytes = False  # Whether this attempt has committed other bytes than it resumed from.
        # How far this attempt and the one before it got: the number of their last offer, and its counters.
        self._progress: tuple[int, int] | None = None
        self._progress_before: tuple[int, int] | None = None
        self._directory = directory
        self.report = report
        self._changed = threading.Condition()
        self._unwritten: tuple[memoryview, Callable[[str], None]] | None = None
        self._is_closing = False
        self._error = ""
        self._has_dropped = False  # Whether there was no memory for the newest commit.
        self._writer = start_thread(self._write_commits, directory) if directory else None

    def begin_attempt(self) -> None:
        self._has_new_bytes, self._progress_before = False, self._progress

    def has_progressed(self) -> bool:
        """Whether this attempt made a new commit.

        One that ended with as many commits and the same counters as the attempt before only repeated it.
        """
        return self._has_new_bytes and self._progress != self._progress_before

    def put(self, offer: Offer, body: memoryview, on_stored: Callable[[str], None]) -> None:
        """Make this the last commit.

        Once it is written, `on_stored` gets "" or the reason for a failure. It is not called if a newer
        commit takes this one's place before the writing begins.
        """
        if not (offer.is_baseline or self._has_new_bytes):
            self._has_new_bytes = self.commit is None or not are_equal(self.commit.body, body)
        self._has_dropped = False
        self._progress = offer.number, offer.counters
        self.commit = Commit(body, "the last commit")
        if offer.is_baseline or self._directory is None:
            on_stored("")
            return
        self.has_stored = True
        with self._changed:
            self._unwritten = body, on_stored
            self._changed.notify()

    def drop(self, reason: str) -> str:
        """There is no memory for the newest commit. Returns the error for the rank."""
        if not self._has_dropped:
            self.report(f"{reason}; training goes on, but a restart would go back to an earlier commit")
        self._has_dropped = True
        return f"hvdrun {reason}"

    def close(self) -> None:
        """Wait until the last commit is on disk."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        if self._writer:
            self._writer.join()
        if self._has_dropped and self._directory:
            self.report("the last commit is not on disk, since hvdrun had no memory for it")
        elif self._error:
            self.report(f"the last commit is not on disk ({self._error}); the earlier ones there are whole")

    def _write_commits(self, directory: StateDirectory) -> None:
        while self._write_next(directory):
            pass

    def _write_next(self, directory: StateDirectory) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._unwritten or self._is_closing)
            unwritten, self._unwritten = self._unwritten, None
        if unwritten is None:
            return False
        body, on_stored = unwritten
        previous_error = self._error
        try:
            directory.write(body)
            self._error = ""
        except OSError as error:
            self._error = f"cannot write to {directory.path}: {describe_error(error)}"
        if self._error and self._error != previous_error:
            self.report(f"{self._error}; training goes on, and each new commit tries again")
        elif previous_error and not self._error:
            self.report(f"commits reach {directory.path} again")
        on_stored(self._error)
        return True


class Receiver:
    """hvdrun's end of the connection to one attempt's uploader. The callbacks run on another thread."""

    def __init__(
        self,
        store: CommitStore,
        connection: socket.socket,
        restarts: int,
        is_remote: bool,
        on_last_offer: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        self._store = store
        self._uploader = CommitChannel(connection)
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._heard_at = 0.0
        self._is_in_commit = False
        body, origin = store.commit or (memoryview(b""), "")
        start_thread(self._send_messages, Resume(len(body), origin, restarts, is_remote), [body])
        self._reader = start_thread(self._receive_offers, on_last_offer, on_end)

    def announce_hosts(self, have_changed: bool) -> None:
        self._outbox.put(HostsChanged(have_changed))

    def may_still_receive(self, since: float) -> bool:
        """Whether a commit may yet arrive from ranks that were ended at that time."""
        patience = SILENCE_SECONDS if self._is_in_commit else _STALLED_SECONDS
        return time.monotonic() < max(since, self._heard_at) + patience

    def close(self) -> None:
        """Afterwards no commit of this connection reaches the store."""
        self._uploader.shut(socket.SHUT_RDWR)
        self._reader.join()
        self._outbox.put(None)

    def _send_messages(self, resume: Resume, pieces: list[memoryview]) -> None:
        # The list lives as long as this thread, and must not keep the old commit's memory alive.
        self._uploader.send(resume, [pieces.pop()])
        while message := self._outbox.get():
            self._uploader.send(message)

    def _receive_offers(self, on_last_offer: Callable[[], None], on_end: Callable[[], None]) -> None:
        with contextlib.suppress(OSError):
            while isinstance(offer := self._uploader.receive(), Offer):
                self._mark_activity()
                self._is_in_commit = True
                self._accept(offer, on_last_offer)
                self._mark_activity()
                self._is_in_commit = False
        if self._is_in_commit:
            self._store.report("a commit was lost on its way from rank 0's host; the one before it stays")
        self._uploader.shut(socket.SHUT_RDWR)
        on_end()

    def _accept(self, offer: Offer, on_last_offer: Callable[[], None]) -> None:
        def on_stored(error: str) -> None:
            self._outbox.put(Stored(offer.number, error))

        length = sum(offer.piece_lengths)
        try:
            body = allocate(length)
        except OSError as error:
            for _ in self._uploader.receive_chunks(length):
                self._mark_activity()
            on_stored(self._store.drop(str(error.strerror)))
        else:
            self._store.put(offer, self._uploader.receive_into(body, self._mark_activity), on_stored)
        if offer.is_last:
            on_last_offer()
        self._outbox.put(Received(offer.number))

    def _mark_activity(self) -> None:
        self._heard_at = time.monotonic()
