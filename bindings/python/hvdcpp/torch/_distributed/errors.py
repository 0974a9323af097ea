"""The backend's own errors, and the user's line in those of the runtime."""

from __future__ import annotations


class InvalidCallError(ValueError, RuntimeError):
    """Bad arguments. hvdcpp raises ValueError for them and Gloo RuntimeError, so this is both."""


def at_line(error: Exception, rank: int, line: str) -> Exception:
    """A copy of the error that says where this rank made the call. `line` may be empty."""
    kind = InvalidCallError if isinstance(error, ValueError) else type(error)
    return kind(f"{error}\nRank {rank} made this call at {line}." if line else str(error))
