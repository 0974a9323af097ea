"""Runs libraries that train through torch.distributed, and checks that hvdcpp carries their traffic."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn

from hvdcpp import _native
from support import script
from support.job import Job, with_parameters
from support.setups import Setup, two_hosts

_SECONDS = 120  # The first test of a library imports it.


class _Torchrun(Setup):
    @property
    def launcher(self) -> list[str]:
        return [*script.torchrun(self.ranks), "--no-python"]


@dataclass(frozen=True)
class Launch:
    """How the ranks start, and the backend that the script names. None leaves the choice to the library."""

    setup: Setup
    backend: str | None

    def __str__(self) -> str:
        return f"{self.setup}-{self.backend or 'unedited'}"


_hosts = two_hosts("openmpi", 2, 2)
HOSTS = Setup(_hosts.name, _hosts.ranks, _hosts.prefix, [*_hosts.flags, "--as-torchrun"], _hosts.mpi_kind)
_BY_NAME = Launch(_Torchrun("torchrun-2", 2), "hvdcpp")
_UNEDITED = Launch(Setup("hvdrun-2", 2, flags=["--as-torchrun"]), None)
_ON_HOSTS = [Launch(HOSTS, "hvdcpp"), Launch(HOSTS, None)]

on_one_host = pytest.mark.parametrize("launch", [_BY_NAME, _UNEDITED], ids=str)
on_two_hosts = pytest.mark.parametrize("launch", _ON_HOSTS, ids=str)
everywhere = pytest.mark.parametrize("launch", [_BY_NAME, _UNEDITED, *_ON_HOSTS], ids=str)


def client(*kinds: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Make a test whose body runs on every rank, and must send these kinds of traffic through hvdcpp.

    The body takes the launch's `backend`, and starts torch.distributed or has its library do so.
    """

    def decorate(body: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(body)
        def test(launch: Launch, job_of: Callable[[Setup], Job], **arguments: object) -> None:
            call = {"body": body, "backend": launch.backend, "arguments": arguments}
            carried = job_of(launch.setup).run(_run, call, time_limit=_SECONDS)
            assert all(carried), "a rank sent nothing through hvdcpp"
            assert {getattr(_native, kind) for kind in kinds} <= set().union(*carried)

        own = [name for name in inspect.signature(body).parameters if name != "backend"]
        return with_parameters(test, ["launch", "job_of", *own])

    return decorate


def _run(body: Callable[..., None], backend: str | None, arguments: Mapping[str, object]) -> set[int]:
    torch.manual_seed(0)
    real_gloo = mock.patch.object(dist.ProcessGroupGloo, "__init__", side_effect=AssertionError("real Gloo"))
    with real_gloo, _recording() as kinds:
        body(backend=backend, **arguments)
        carried = set(kinds)
        assert dist.get_world_size() > 1
        assert dist.get_backend() == (backend or "gloo")
        dist.barrier()
        dist.destroy_process_group()
    return carried


@contextlib.contextmanager
def _recording() -> Iterator[set[int]]:
    """The kinds of all the calls that reach the runtime's groups."""
    kinds: set[int] = set()

    def recorded(method: Callable[..., object]) -> Callable[..., object]:
        def call(group: object, kind: int, *arguments: object) -> object:
            kinds.add(kind)
            return method(group, kind, *arguments)

        return call

    methods = {name: recorded(getattr(_native.Group, name)) for name in ("run", "start", "start_soon")}
    with mock.patch.multiple(_native.Group, **methods):
        yield kinds


def start(backend: str | None) -> tuple[int, int]:
    """The first line of a plain torch script. Returns the rank and the size."""
    dist.init_process_group(backend or "gloo")
    return dist.get_rank(), dist.get_world_size()


def network() -> nn.Sequential:
    """Its odd widths make uneven shards."""
    return nn.Sequential(nn.Linear(8, 15), nn.Tanh(), nn.Linear(15, 16), nn.Tanh(), nn.Linear(16, 3))


def batches(steps: int = 3) -> list[tuple[Tensor, Tensor]]:
    return [(torch.randn(16, 8), torch.randn(16, 3)) for _ in range(steps)]


def share(batch: tuple[Tensor, Tensor], group: dist.ProcessGroup | None = None) -> tuple[Tensor, Tensor]:
    """This rank's rows."""
    inputs, targets = (whole.chunk(dist.get_world_size(group))[dist.get_rank(group)] for whole in batch)
    return inputs, targets


def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def sgd(model: nn.Module) -> torch.optim.SGD:
    """Not Adam, which would hide a wrong scale of the gradients."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(
    model: nn.Module, data: list[tuple[Tensor, Tensor]], optimizer: torch.optim.Optimizer | None = None
) -> None:
    optimizer = optimizer or sgd(model)
    for batch in data:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()


def trained_alone(model: nn.Module, data: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    """The state that one process gives a copy of `model` on the whole batches."""
    model = copy.deepcopy(model)
    train(model, data)
    return dict(model.state_dict())


def whole_state(model: nn.Module) -> dict[str, Tensor]:
    """The state of a model whose parameters may be DTensors."""
    state = model.state_dict()
    return {key: part.full_tensor() if hasattr(part, "full_tensor") else part for key, part in state.items()}
