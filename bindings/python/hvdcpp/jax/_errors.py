"""Errors that both `except jax.errors.JaxRuntimeError` and the `except` for other adapters catch."""

from __future__ import annotations

import re

from jax.errors import JaxRuntimeError

from hvdcpp._native import HorovodInternalError

# XLA keeps only a code and a text. native/graph/xla_handlers.cpp chooses both, and some
# versions of XLA put words of their own between them.
_OURS = re.compile(r"(INVALID_ARGUMENT|FAILED_PRECONDITION|UNKNOWN): (?:[\w ]+: )*?(hvdcpp[: ].*)", re.DOTALL)


class CollectiveError(JaxRuntimeError, HorovodInternalError):
    """Ranks disagreed or deadlocked, or one of them is gone."""


class ArgumentError(JaxRuntimeError, ValueError):
    """This rank's call was refused, and nothing was sent."""


def translate(error: Exception) -> Exception | None:
    """None unless one of hvdcpp's handlers has made the error."""
    found = _OURS.search(str(error))
    if found is None:
        return None
    return (ArgumentError if found[1] == "INVALID_ARGUMENT" else CollectiveError)(found[2])
