"""How an agent and hvdrun prove to each other that they know the job's secret, without sending it."""

from __future__ import annotations

import hmac
import os
import socket
import struct

from hvdcpp._ipc import receive_exactly

SECRET_VARIABLE = "HVDCPP_CONTROL_SECRET"
CONTROL, STREAMS, COMMITS = range(3)  # The purpose of a connection: which field of a `Link` it fills.
TIMEOUT_SECONDS = 10

_NONCE_BYTES = 16
_PROOF_BYTES = 32
_IDENTITY = struct.Struct("!IB")  # rank, purpose


def greet(connection: socket.socket, secret: str, rank: int, purpose: int) -> None:
    """The side that has connected. Raises OSError if the other side does not know the secret."""
    connection.settimeout(TIMEOUT_SECONDS)
    greeting = _IDENTITY.pack(rank, purpose) + os.urandom(_NONCE_BYTES)
    connection.sendall(greeting)
    transcript = greeting + receive_exactly(connection, _NONCE_BYTES)
    connection.sendall(_proof(secret, b"agent", transcript))
    _expect(connection, _proof(secret, b"hvdrun", transcript))
    _configure(connection)


def admit(connection: socket.socket, secret: str) -> tuple[int, int]:
    """The side that listens. Returns the peer's rank and the connection's purpose, or raises OSError."""
    connection.settimeout(TIMEOUT_SECONDS)
    greeting = receive_exactly(connection, _IDENTITY.size + _NONCE_BYTES)
    challenge = os.urandom(_NONCE_BYTES)
    connection.sendall(challenge)
    _expect(connection, _proof(secret, b"agent", greeting + challenge))
    connection.sendall(_proof(secret, b"hvdrun", greeting + challenge))
    _configure(connection)
    rank, purpose = _IDENTITY.unpack_from(greeting)
    return rank, purpose


def _proof(secret: str, speaker: bytes, transcript: bytes) -> bytes:
    return hmac.digest(secret.encode(), speaker + transcript, "sha256")


def _expect(connection: socket.socket, proof: bytes) -> None:
    if not hmac.compare_digest(receive_exactly(connection, _PROOF_BYTES), proof):
        raise ConnectionError("the other side does not know the job's secret")


def _configure(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A host that loses power closes nothing. After half an hour of silence, both sides give up.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 29)
