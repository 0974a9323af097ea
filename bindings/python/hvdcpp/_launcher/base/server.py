"""Accepts TCP connections, and admits only those that know a secret."""

from __future__ import annotations

import contextlib
import errno
import socket
import threading
import time
from typing import Callable

from hvdcpp._launcher.base import handshake
from hvdcpp._launcher.base.loop import start_thread

# Each connection holds a thread and a descriptor during its handshake. Beyond this many, the oldest is closed
# once it has had its time. Until then the others wait, so a large job's own connections are not turned away.
_MOST_HANDSHAKES = 256
_LEAST_HANDSHAKE_SECONDS = 2

Serve = Callable[[socket.socket, int, int], None]  # It gets a connection, the peer's rank and the purpose.


class Server:
    def __init__(self, listener: socket.socket, secret: str) -> None:
        self._listener = listener
        self._secret = secret
        self._changed = threading.Condition()
        self._handshakes: dict[socket.socket, float] = {}  # When each began, oldest first.

    def start(self, serve: Serve) -> None:
        """Call `serve` on a new thread with each admitted connection, which it must close."""
        start_thread(self._accept, serve)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake `accept`.

    def _accept(self, serve: Serve) -> None:
        with self._listener:
            while True:
                try:
                    peer = self._listener.accept()[0]
                except OSError as error:
                    if error.errno == errno.EINVAL:  # `close` has been called.
                        return
                    time.sleep(0.1)  # No descriptor is free until some silent connections time out.
                else:
                    self._await_turn(peer)
                    start_thread(self._admit, peer, serve)

    def _await_turn(self, peer: socket.socket) -> None:
        with self._changed:
            if len(self._handshakes) == _MOST_HANDSHAKES:
                oldest, began = next(iter(self._handshakes.items()))
                seconds = began + _LEAST_HANDSHAKE_SECONDS - time.monotonic()
                if not self._changed.wait_for(lambda: len(self._handshakes) < _MOST_HANDSHAKES, seconds):
                    del self._handshakes[oldest]
                    with contextlib.suppress(OSError):
                        oldest.shutdown(socket.SHUT_RDWR)
            self._handshakes[peer] = time.monotonic()

    def _admit(self, peer: socket.socket, serve: Serve) -> None:
        identity = None
        with contextlib.suppress(OSError):
            identity = handshake.admit(peer, self._secret)
        with self._changed:
            is_open = self._handshakes.pop(peer, None) is not None
            self._changed.notify()
        if identity and is_open:
            serve(peer, *identity)
        else:
            peer.close()
