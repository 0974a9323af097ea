"""Elastic training: a job that loses ranks or hosts goes on from its last commit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hvdcpp._core import broadcast_object, rank
from hvdcpp._elastic import state as _state
from hvdcpp._elastic.state import State, run

__all__ = ["ObjectState", "State", "run"]


class ObjectState(_state.ObjectState):
    """Keywords become attributes. Only they are saved, as deep copies, and `sync` takes rank 0's."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcast_object,
        get_rank: Callable[[], int] = rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank, **kwargs)
