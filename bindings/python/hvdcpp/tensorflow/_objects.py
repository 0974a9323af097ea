"""Collectives on Python objects. They run at once, in a graph too, so they need no session."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from hvdcpp._core import ProcessSet, global_process_set, objects


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's `obj`. What the other ranks pass is ignored."""
    return objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """`broadcast_object` as a function of the object alone."""
    return functools.partial(broadcast_object, root_rank=root_rank, name=name, process_set=process_set)


def allgather_object(
    obj: Any, session: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return every member's `obj`, in rank order."""
    return objects.gather_objects(obj, name, process_set)
