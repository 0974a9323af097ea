"""Carries the error of a commit that failed on one rank to the others, so that all of them raise."""

from __future__ import annotations

import builtins
import json

from hvdcpp._elastic import peers
from hvdcpp._elastic.layout import Bytes

# It stands in the place of a packed value, which starts with a small number.
_MARK = b"FAILURE:"
_RANK_ATTRIBUTE = "_hvdcpp_failed_rank"


def describe(error: Exception) -> bytearray:
    kinds = [kind.__name__ for kind in type(error).__mro__]
    return bytearray(_MARK + json.dumps([peers.rank(), kinds, str(error)]).encode())


def is_description(data: Bytes) -> bool:
    return bytes(data[: len(_MARK)]) == _MARK


def rebuild(description: Bytes) -> Exception:
    """The error has the same built-in class where it can, so that one `except` catches it on every rank."""
    rank, kinds, text = json.loads(bytes(description[len(_MARK) :]))
    builtin = next(getattr(builtins, kind) for kind in kinds if hasattr(builtins, kind))
    if builtin is Exception or not issubclass(builtin, Exception) or issubclass(builtin, UnicodeError):
        builtin = RuntimeError
    message = f"the commit failed on rank {rank}, so the one before it stays: {kinds[0]}: {text}"
    try:
        error: Exception = builtin(message)
    except TypeError:  # An ExceptionGroup needs more arguments.
        error = RuntimeError(message)
    setattr(error, _RANK_ATTRIBUTE, rank)
    return error


def rank_behind(error: BaseException) -> int | None:
    """The rank whose failure `rebuild` has made this error from."""
    return getattr(error, _RANK_ATTRIBUTE, None)
