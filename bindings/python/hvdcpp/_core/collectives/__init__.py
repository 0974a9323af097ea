"""Every collective in its blocking, asynchronous, in-place and grouped forms, for any kind of array.

Ranks match calls by `name`; unnamed calls match by their order within the process set. Leave the arrays of
an asynchronous call alone until `synchronize` returns. With `out`, a call writes its result there and returns
`out`, which must have the result's dtype and shape.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from hvdcpp._core.collectives.allreduce import Allreduce
from hvdcpp._core.collectives.base import Array, check_adasum, has_repeats
from hvdcpp._core.collectives.broadcast import Broadcast
from hvdcpp._core.collectives.gather import Gather
from hvdcpp._core.collectives.point_to_point import PointToPoint
from hvdcpp._core.collectives.reduce import Reduce
from hvdcpp._core.collectives.scatter import Scatter

__all__ = ["Collectives", "check_adasum", "has_repeats", "publish"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Collectives(
    Allreduce[Array], Reduce[Array], Broadcast[Array], Gather[Array], Scatter[Array], PointToPoint[Array]
):
    """An adapter subclasses this, defines the array functions of `Adapter`, and publishes the calls."""


def publish(method: _Function, module: str) -> _Function:
    """A method of an adapter's `Collectives` as a plain function, which is named as one of `module`.

    Unlike a bound method, that can take attributes, become a method of another class, and be pickled by name.
    """

    @functools.wraps(method)
    def function(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    function.__module__, function.__qualname__ = module, method.__name__
    vars(function)["__signature__"] = inspect.signature(method)
    return cast(_Function, function)
