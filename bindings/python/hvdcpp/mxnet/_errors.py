"""Gives hvdcpp's errors the type that MXNet programs catch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from mxnet.base import MXNetError

from hvdcpp._core import HorovodInternalError


class CollectiveError(MXNetError, HorovodInternalError):
    """A collective failed: ranks disagreed, or one of them is gone."""


class ArgumentError(MXNetError, ValueError):
    """A collective refused its arguments."""


@contextlib.contextmanager
def mxnet_errors() -> Iterator[None]:
    try:
        yield
    except MXNetError:
        raise
    except HorovodInternalError as error:
        raise CollectiveError(*error.args) from None
    except ValueError as error:
        raise ArgumentError(*error.args) from None
