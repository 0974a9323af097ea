"""Keeps a runtime alive for as long as `init` or a world of torch.distributed uses it."""

from __future__ import annotations

import multiprocessing.util

from hvdcpp import _native

# A runtime is listed once for each of its users.
_held: list[_native.Session] = []
_shared: _native.Session | None = None


def hold(session: _native.Session) -> None:
    """Adds a user, which keeps the runtime alive until it calls `release`."""
    _held.append(session)


def release(session: _native.Session) -> None:
    """Shuts the runtime down if this was its last user."""
    if session in _held:
        _held.remove(session)
    if session not in _held:
        session.shutdown()


def share(session: _native.Session) -> None:
    """Makes this the runtime that later users join, in place of starting their own."""
    global _shared
    _shared = session


def shared() -> _native.Session | None:
    """The runtime from `share`, unless it has ended or failed, or this process is a fork of its owner."""
    return _shared if _shared is not None and _shared.is_running else None


def shut_down_all() -> None:
    """Ends every runtime, whoever still uses it."""
    for session in list(_held):
        session.shutdown()


def shut_down_at_exit() -> None:
    """Has `shut_down_all` run at exit, even in a child of `multiprocessing`, which skips `atexit`."""
    multiprocessing.util.Finalize(None, shut_down_all, exitpriority=0)
