"""Divides a training set among the ranks."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any, cast

from torch.utils import data

from hvdcpp._core import ProcessSet, global_process_set, id_of
from hvdcpp._core.session import session_for_query


class DistributedSampler(data.DistributedSampler[int]):
    """Divides a training set among the ranks. It is torch's `DistributedSampler`, with the ranks filled in.

    `num_replicas` and `rank` default to the size of `process_set` and this rank's place in it. All ranks get
    equally many samples, so a few are repeated, or left out with `drop_last`. Call `set_epoch` before each
    epoch to get a new order, and pass the same `seed` on every rank.
    """

    def __init__(
        self,
        dataset: Sized | data.Dataset[Any],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if not isinstance(dataset, Sized):
            raise ValueError(
                f"DistributedSampler needs a dataset with a length, not {type(dataset).__name__}. "
                "Split a stream by rank yourself."
            )
        if isinstance(num_replicas, (bool, ProcessSet)):
            raise ValueError(
                f"DistributedSampler: num_replicas is {num_replicas!r}. Pass the options by name."
            )
        if num_replicas is None or rank is None:
            session_for_query()  # It raises before `init`.
            id_of(process_set)
            num_replicas = process_set.size() if num_replicas is None else num_replicas
            rank = process_set.rank() if rank is None else rank
        super().__init__(cast("data.Dataset[Any]", dataset), num_replicas, rank, shuffle, seed, drop_last)
