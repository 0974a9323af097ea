"""Evaluation that gives the same figure on any number of ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sized

import torch
from torch import Tensor
from torch.utils.data import Sampler

from hvdcpp._core import ProcessSet, global_process_set, id_of, rank
from hvdcpp.torch._collectives import Sum, allreduce_


class EvaluationSampler(Sampler[int]):
    """Divides a test set among the ranks, in order, so that exactly one rank gets each sample.

    Unlike `DistributedSampler`, it neither repeats nor drops samples. Ranks may therefore differ by one
    sample, and some may have none, so the loop over it must not call a collective. Use `WeightedAverage` to
    combine the results afterwards.
    """

    def __init__(self, dataset: Sized, process_set: ProcessSet = global_process_set) -> None:
        if not isinstance(dataset, Sized):
            raise ValueError(
                f"EvaluationSampler needs a dataset with a length, not {type(dataset).__name__}. "
                "Split a stream by rank yourself."
            )
        self.dataset = dataset
        self.process_set = process_set

    def _indices(self) -> range:
        # Asked anew each time, since the job may have started again with other ranks.
        id_of(self.process_set)
        members = self.process_set.ranks
        if rank() not in members:
            return range(0)
        return range(members.index(rank()), len(self.dataset), len(members))

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices())

    def __len__(self) -> int:
        return len(self._indices())


def _as_numbers(what: str, numbers: Tensor | float) -> Tensor:
    if isinstance(numbers, Tensor) and numbers.is_complex():
        raise ValueError(f"WeightedAverage: {what} must be real, not {numbers.dtype}.")
    device = numbers.device if isinstance(numbers, Tensor) else "cpu"
    try:
        return torch.as_tensor(numbers, dtype=torch.float64, device=device).detach()
    except (TypeError, ValueError):
        raise ValueError(
            f"WeightedAverage: {what} must be a number or a tensor, not {type(numbers).__name__}."
        ) from None


class WeightedAverage:
    """The mean of a metric over all ranks' samples, summed in float64.

    Each rank calls `update` for each batch that it has, and then all call `compute`.
    """

    def __init__(self, name: str | None = None, process_set: ProcessSet = global_process_set) -> None:
        self.name = name
        self.process_set = process_set
        self.reset()

    def reset(self) -> None:
        """Forget this rank's values."""
        # They follow the values to their device, so that `update` does not wait for a GPU.
        self._total = self._weight = self._bad_weights = torch.zeros((), dtype=torch.float64, device="cpu")

    def update(self, values: Tensor | float, weight: Tensor | float = 1) -> None:
        """Add each element of `values` with `weight`, on this rank alone.

        There are three usual forms: `update(losses)` with a value for each sample,
        `update(mean_loss, batch_size)`, and `update(losses, mask)` with a mask of the same shape. A value of
        weight 0 is left out, even if it is NaN.
        """
        values, weights = _as_numbers("values", values), _as_numbers("weight", weight)
        if weights.dim() > 0 and weights.shape != values.shape:
            raise ValueError(
                f"WeightedAverage: weight has the shape {list(weights.shape)}, and values "
                f"{list(values.shape)}. Pass one weight, or one for each value."
            )
        if values.dim() > 0:
            weights = weights.to(values.device, non_blocking=values.is_cuda).expand_as(values)
        self._total = self._total + (values * weights).masked_fill(weights == 0, 0).sum()
        self._weight = self._weight + weights.sum()
        self._bad_weights = self._bad_weights + (~weights.isfinite() | (weights < 0)).sum()

    def compute(self) -> float:
        """The average over all members, or NaN if none had a value. Every member calls this."""
        own = [float(self._total), float(self._weight), float(self._bad_weights)]
        sums = torch.tensor(own, dtype=torch.float64, device="cpu")
        total, weight, bad = allreduce_(sums, name=self.name, op=Sum, process_set=self.process_set).tolist()
        if bad:
            raise ValueError(
                f"WeightedAverage: update() got {bad:.0f} weights that are negative or not finite, "
                f"{own[2]:.0f} of them on this rank. Pass counts of samples, or a mask."
            )
        return float(total / weight) if weight else math.nan
