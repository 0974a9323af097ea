"""Runs a training loop data-parallel and in plain PyTorch on the data of all ranks, and compares the two."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping

import pytest
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import hvdcpp.torch as hvd
from support.devices import DEVICE
from support.job import Job, with_parameters
from support.tensors import all_ranks, digest

FEATURES = 5

Forward = Callable[[Tensor], Tensor]

# With one bucket, nothing is sent before backward ends; with tiny ones, nearly everything is.
with_both_bucket_sizes = pytest.mark.parametrize(
    "environment", [{}, {"HOROVOD_FUSION_THRESHOLD": "64"}], ids=["default-buckets", "tiny-buckets"]
)
with_average_and_sum = pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])


def network(hidden: int = 7) -> nn.Sequential:
    """Takes and gives `FEATURES` columns, so that networks can be chained."""
    return nn.Sequential(nn.Linear(FEATURES, hidden), nn.Softsign(), nn.Linear(hidden, FEATURES))


def momentum_sgd(parameters: Iterable[Tensor]) -> Optimizer:
    """Momentum and decay move a weight whose gradient is zero, but not one whose gradient is None."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.8, weight_decay=0.05)


def batch(rank: int, index: int, rows: int = 3) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(100 * index + rank)
    inputs, targets = torch.randn(2, rows, FEATURES, generator=generator, device="cpu").to(DEVICE)
    return inputs, targets - rank


def batch_loss(forward: Forward, rank: int, index: int) -> Tensor:
    inputs, targets = batch(rank, index)
    return (forward(inputs) - targets).square().mean()


def gradients(model: nn.Module) -> dict[str, Tensor | None]:
    return {
        name: None if parameter.grad is None else parameter.grad.detach().to_dense().clone()
        for name, parameter in model.named_parameters()
    }


class Run:
    """One side of a comparison. It holds the data of `ranks`: all in the plain run, one in the other."""

    def __init__(self, distributed: bool, ranks: list[int]) -> None:
        self.distributed = distributed
        self.ranks = ranks
        self._divisor = len(ranks)

    def wrap(self, optimizer: Optimizer, model: nn.Module, **options: object) -> Optimizer:
        if options.get("op") == hvd.Sum:
            self._divisor = 1
        if not self.distributed:
            return optimizer
        return hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)

    def sgd(self, model: nn.Module, **options: object) -> Optimizer:
        return self.wrap(momentum_sgd(model.parameters()), model, **options)

    def combine(self, losses: Iterable[Tensor]) -> Tensor:
        """The loss to which some of `ranks` contribute these; the others count as zero."""
        return sum(losses) / self._divisor

    def loss(self, forward: Forward, index: int) -> Tensor:
        return self.combine(batch_loss(forward, rank, index) for rank in self.ranks)

    def backward(self, forward: Forward, index: int, only: Iterable[int] | None = None) -> None:
        """One backward pass on batch `index`. Ranks outside `only` run none."""
        ranks = self.ranks if only is None else [rank for rank in only if rank in self.ranks]
        if ranks:
            self.combine(batch_loss(forward, rank, index) for rank in ranks).backward()

    def backward_each(self, forward_of: Callable[[int], Forward], index: int) -> None:
        """One backward pass on batch `index`, through a graph that depends on the rank."""
        self.combine(batch_loss(forward_of(rank), rank, index) for rank in self.ranks).backward()

    def uneven_steps(self, batches_of: Callable[[int], int]) -> Iterator[tuple[int, list[int]]]:
        """Each step, with those of `ranks` that still have data for it."""
        for step in range(max(map(batches_of, self.ranks))):
            yield step, [rank for rank in self.ranks if step < batches_of(rank)]

    def train(self, forward: Forward, optimizer: Optimizer, steps: Iterable[int] = range(4)) -> None:
        for step in steps:
            optimizer.zero_grad()
            self.backward(forward, step)
            optimizer.step()

    def no_sync(self, optimizer: Optimizer) -> contextlib.AbstractContextManager:
        return optimizer.no_sync() if self.distributed else contextlib.nullcontext()

    def synchronize(self, optimizer: Optimizer) -> None:
        if self.distributed:
            optimizer.synchronize()

    def broadcast(self, model: nn.Module, optimizer: Optimizer | None = None, root: int = 0) -> None:
        """Spoil the weights on all ranks but the root, then restore them from there."""
        if not self.distributed:
            return
        if root not in self.ranks:
            for tensor in model.state_dict().values():
                tensor.fill_(7)
        hvd.broadcast_parameters(model.state_dict(), root_rank=root)
        if optimizer is not None:
            hvd.broadcast_optimizer_state(optimizer, root_rank=root)

    def join(self, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        """Wait for the rank with the most data, and take its state."""
        if self.distributed:
            self.broadcast(model, optimizer, root=hvd.join())


def compare_with_one_process(loop: Callable[..., object], **arguments: object) -> str:
    """Demand the same result of both runs of `loop`, and return a digest of the data-parallel one."""
    torch.manual_seed(0)
    expected = loop(Run(distributed=False, ranks=all_ranks()), **arguments)
    torch.manual_seed(0)
    actual = loop(Run(distributed=True, ranks=[hvd.rank()]), **arguments)
    tensors = list(_tensors_in(actual))
    assert tensors, "the loop returned nothing to compare"
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)
    return digest(tensors)


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


def matches_one_process(loop: Callable[..., object]) -> Callable[..., None]:
    """Make a test of `loop(run, ...)`, for both bucket sizes.

    What it returns must be close to the result in plain PyTorch, and have the same bits on all ranks.
    """

    @functools.wraps(loop)
    def test(job: Job, environment: Mapping[str, str], **arguments: object) -> None:
        digests = job.run(compare_with_one_process, {"loop": loop, **arguments}, environment)
        assert len(set(digests)) == 1, f"the ranks ended with different bits: {digests}"

    _run, *parameters = inspect.signature(loop).parameters
    return with_both_bucket_sizes(with_parameters(test, ["job", "environment", *parameters]))
