"""`ElasticSampler`."""

from __future__ import annotations

import array
import operator
import random
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

from torch.utils.data import Sampler

from hvdcpp import _core
from hvdcpp._elastic import generators

__all__ = ["ElasticSampler"]


class ElasticSampler(Sampler[int]):
    """Divides an epoch's samples among the ranks, and after a restart divides only those that are left.

    Put it in a `TorchState`, and call `record_batch` after each step. So that all ranks get equally many,
    up to `size - 1` samples are repeated at the end of an epoch.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        # Users pickle samplers, so the names of the private attributes are part of a stored format.
        self._shuffled = array.array("q")
        self._shuffled_for: tuple[int, int] | None = None
        self._has_just_resumed = self._is_in_loop = False
        self._generators_to_reinstate: dict[str, Any] = {}
        self.reset()

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        # This is a generator, so it runs only after a DataLoader has drawn its seed.
        generators.restore(self._generators_to_reinstate)
        self._has_just_resumed, self._generators_to_reinstate = False, {}
        self._is_in_loop = True
        try:
            yield from self._own_indices
        finally:
            self._is_in_loop = False

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Count one batch of every rank as done. After a `reset` or a restart, its samples are left out."""
        if operator.index(batch_size) < 0:
            raise ValueError(f"record_batch: batch_size is {batch_size}. Pass the size of this rank's batch.")
        self.processed_num = min(len(self.dataset), self.processed_num + int(batch_size) * self.num_replicas)

    def set_epoch(self, epoch: int) -> None:
        """Start an epoch, with a new order. If a restart has just resumed that epoch, it does nothing."""
        if self._has_just_resumed and epoch == self.epoch:
            return
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def state_dict(self) -> dict[str, int]:
        """Return the epoch and the progress within it."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Continue from the result of `state_dict`."""
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self._has_just_resumed, self._generators_to_reinstate = False, {}
        self.reset()

    def reset(self) -> None:
        """Divide the samples that are left among the job's present ranks."""
        self.rank, self.num_replicas = _core.rank(), _core.size()
        self._divide(after=self.processed_num)

    def _divide(self, after: int) -> None:
        """Divide the samples as a `reset` did when `after` were done, and leave out those done since."""
        self._dealt_after, self._is_in_loop = after, False
        remaining = self._order()[after:]
        first = self.processed_num - after
        self.num_samples = max(0, -(-(len(remaining) - first) // self.num_replicas))
        self.total_size = self.num_samples * self.num_replicas
        positions = range(first + self.rank, first + self.total_size, self.num_replicas)
        self._own_indices = [remaining[position % len(remaining)] for position in positions]

    def _order(self) -> Sequence[int]:
        if not self.shuffle:
            return range(len(self.dataset))
        key = len(self.dataset), int(self.seed + self.epoch)
        if key != self._shuffled_for:
            self._shuffled, self._shuffled_for = array.array("q", range(key[0])), key
            random.Random(key[1]).shuffle(self._shuffled)
        return self._shuffled

    def _position(self) -> dict[str, Any]:
        """What a restart needs beside the `state_dict`, to go on as if there had been none."""
        has_begun = self._is_in_loop or self.processed_num > self._dealt_after
        is_under_way = has_begun or bool(self._generators_to_reinstate)
        return {"size": self.num_replicas, "dealt_after": self._dealt_after, "is_under_way": is_under_way}

    def _resume(self, position: Mapping[str, Any]) -> None:
        self._has_just_resumed = True
        if position["is_under_way"]:
            # A DataLoader draws a seed when a loop begins. This loop began before the commit, so `__iter__`
            # undoes the second draw.
            self._generators_to_reinstate = generators.capture()
        if position["size"] == self.num_replicas and position["dealt_after"] <= self.processed_num:
            self._divide(after=position["dealt_after"])  # So that the same samples pad the last step.
