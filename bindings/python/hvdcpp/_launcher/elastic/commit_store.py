"""In hvdrun: holds the last commit while ranks come and go, and writes it to the state directory."""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
import time
from typing import Callable

from hvdcpp._elastic.memory import are_equal
from hvdcpp._elastic.protocol import HostsChanged, Note, Offer, Received, Resume, Stored, Wire
from hvdcpp._launcher.elastic.state_directory import Commit, Store
from hvdcpp._launcher.supervision.loop import start_thread

_STALLED_SECONDS = 2


class Keeper:
    """`report` may be called on any thread."""

    def __init__(self, store: Store | None, report: Callable[[str], None]) -> None:
        self.commit = store.load(report) if store else None
        self.has_stored = self.commit is not None  # Whether the store has been given any commit.
        self._has_news = False
        self._place: tuple[int, int] | None = None  # The number of the last offer, and its counters.
        self._place_before: tuple[int, int] | None = None
        self._store = store
        self._report = report
        self._changed = threading.Condition()
        self._unwritten: tuple[memoryview, Callable[[str], None]] | None = None
        self._is_closing = False
        self._error = ""
        self._writer = start_thread(self._write_commits, store) if store else None

    def begin_attempt(self) -> None:
        self._has_news, self._place_before = False, self._place

    def has_progressed(self) -> bool:
        """False too if the attempt only did the last one's work again: as many commits, to the same place."""
        return self._has_news and self._place != self._place_before

    def keep(self, offer: Offer, body: memoryview, on_stored: Callable[[str], None]) -> None:
        """`on_stored` gets an error or "", unless a newer commit overtakes this one before the disk."""
        if not (offer.is_baseline or self._has_news):
            self._has_news = self.commit is None or not are_equal(self.commit.body, body)
        self._place = offer.number, offer.counters
        self.commit = Commit(body, "the last commit")
        if offer.is_baseline or self._store is None:
            on_stored("")
            return
        self.has_stored = True
        with self._changed:
            self._unwritten = body, on_stored
            self._changed.notify()

    def close(self) -> None:
        """Wait until the last commit is on disk."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        if self._writer:
            self._writer.join()
        if self._error:
            self._report(f"the last commit is not on disk ({self._error}); the earlier ones there are whole")

    def _write_commits(self, store: Store) -> None:
        while self._write_next(store):
            pass

    def _write_next(self, store: Store) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._unwritten or self._is_closing)
            unwritten, self._unwritten = self._unwritten, None
        if unwritten is None:
            return False
        body, on_stored = unwritten
        previous_error = self._error
        try:
            store.write(body)
            self._error = ""
        except OSError as error:
            self._error = f"cannot write to {store.directory}: {error.strerror}"
        if self._error and self._error != previous_error:
            self._report(f"{self._error}; training goes on, and each new commit tries again")
        elif previous_error and not self._error:
            self._report(f"commits reach {store.directory} again")
        on_stored(self._error)
        return True


class Receiver:
    """The keeper's end of one connection to a courier. The callbacks run on another thread."""

    def __init__(
        self,
        keeper: Keeper,
        connection: socket.socket,
        restarts: int,
        is_far: bool,
        on_last_offer: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        self._keeper = keeper
        self._wire = Wire(connection)
        self._notes: queue.SimpleQueue[Note | None] = queue.SimpleQueue()
        self._heard_at = 0.0
        body, origin = keeper.commit or (memoryview(b""), "")
        start_thread(self._send_notes, Resume(len(body), origin, restarts, is_far), [body])
        self._reader = start_thread(self._receive_offers, on_last_offer, on_end)

    def announce_hosts(self, have_changed: bool) -> None:
        self._notes.put(HostsChanged(have_changed))

    def is_receiving(self) -> bool:
        return time.monotonic() < self._heard_at + _STALLED_SECONDS

    def close(self) -> None:
        """Afterwards no commit of this connection reaches the keeper."""
        self._wire.shut(socket.SHUT_RDWR)
        self._reader.join()
        self._notes.put(None)

    def _send_notes(self, resume: Resume, pieces: list[memoryview]) -> None:
        self._wire.send(resume, [pieces.pop()])  # Popped, so that this thread does not keep it alive.
        while note := self._notes.get():
            self._wire.send(note)

    def _receive_offers(self, on_last_offer: Callable[[], None], on_end: Callable[[], None]) -> None:
        with contextlib.suppress(OSError):
            while isinstance(offer := self._wire.receive(), Offer):
                self._accept(offer, on_last_offer)
        self._heard_at = 0.0
        on_end()

    def _accept(self, offer: Offer, on_last_offer: Callable[[], None]) -> None:
        self._note_progress()
        body = self._wire.receive_bytes(offer.length, self._note_progress)
        if offer.is_last:
            on_last_offer()
        self._keeper.keep(offer, body, lambda error: self._notes.put(Stored(offer.number, error)))
        self._notes.put(Received(offer.number))

    def _note_progress(self) -> None:
        self._heard_at = time.monotonic()
