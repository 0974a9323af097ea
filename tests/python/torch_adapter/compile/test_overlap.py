"""A compiled model hands over its gradients piece by piece, and trains as the eager one does."""

import copy
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hvdcpp.torch as hvd
from support.compiling import compiled, needs_ordered_operators, on_two_ranks
from support.job import on_ranks
from support.setups import SETUPS

pytestmark = [pytest.mark.slow]
# A weight has 1 MiB, which is enough for a piece.
WIDTH = 512


def layers(count=3):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(count)))


def batch(rows=2):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(hvd.rank()))


def wrapped(model, has_spare_core=True):
    """The tests must not depend on the number of this machine's cores."""
    session = SimpleNamespace(has_time_for_transfers=has_spare_core)
    with mock.patch("hvdcpp.torch._compile.overlap.session", return_value=session):
        return hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.0))


class CountingBackend:
    def __init__(self, before_backward=lambda piece: None):
        self.graphs = 0
        self._before_backward = before_backward

    def __call__(self, graph, inputs):
        from functorch.compile import make_boxed_func
        from torch._dynamo.backends.common import aot_autograd

        piece = self.graphs
        self.graphs += 1

        def compile_backward(backward, _):
            return make_boxed_func(lambda *args: (self._before_backward(piece), backward(*args))[1])

        backend = aot_autograd(
            fw_compiler=lambda forward, _: make_boxed_func(forward), bw_compiler=compile_backward
        )
        return backend(graph, inputs)


def averaged_gradients(model, inputs):
    twin = copy.deepcopy(model)
    twin.zero_grad()
    twin(inputs).sum().backward()
    return [None if p.grad is None else hvd.allreduce(p.grad) for p in twin.parameters()]


def check_step(forward, model, optimizer, inputs, **tolerance):
    expected = averaged_gradients(model, inputs)
    optimizer.zero_grad()
    forward(inputs).sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], expected, **tolerance)
    optimizer.step()


@pytest.mark.parametrize("job", SETUPS[-1:], ids=str, indirect=True)
@on_ranks
def test_the_last_layer_is_reduced_before_the_backward_of_the_first_begins():
    model, inputs, events = layers(5), batch(), []
    expected = averaged_gradients(model, inputs)[-2]

    def is_reduced():
        gradient = model[-1].weight.grad
        return gradient is not None and torch.allclose(gradient, expected, atol=1e-5)

    def before_backward(piece):
        if piece == 0 and is_steady:
            deadline = time.monotonic() + 10
            while not is_reduced() and time.monotonic() < deadline:
                time.sleep(0.01)
            events.append("reduced" if is_reduced() else "not reduced")
        events.append(piece)

    forward = compiled(model, backend=CountingBackend(before_backward), fullgraph=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.0))
    for is_steady in (False, False, True):  # noqa: B007
        events.clear()
        check_step(forward, model, optimizer, inputs)
    assert events == [4, 3, 2, 1, "reduced", 0]


@pytest.mark.skipif(torch.__version__ < "2.5", reason="its graphs do not take parameters as inputs")
@on_two_ranks
@on_ranks
def test_only_a_model_that_gains_is_cut():
    backend = CountingBackend()
    model, other = layers(), layers()
    forward = compiled(model, backend=backend)
    optimizer = wrapped(model, has_spare_core=False)
    check_step(forward, model, optimizer, batch())
    assert backend.graphs == 1

    optimizer = wrapped(model)
    check_step(forward, model, optimizer, batch())
    assert backend.graphs == 1 + 3

    # This one would otherwise share the pieces.
    backend._before_backward = mock.Mock()
    torch.compile(other, backend=backend)(batch()).sum().backward()
    assert backend._before_backward.call_count == 1


class Awkward(nn.Module):
    """Has tied weights, a write into a view, two modes, a checkpoint and a size that is used late."""

    def __init__(self):
        super().__init__()
        self.layers = layers(7)

    def forward(self, x):
        first, written, tied, half, other_half, kept, last = self.layers
        rows = x.shape[0]
        x = first(x).relu_()
        view = x.clone()
        left = view[:, :8]
        x = written(x)
        left.mul_(2)
        x = tied(x + view)
        with torch.no_grad():
            scale = tied(x).abs().mean()
        with torch.autocast("cpu"):
            x = other_half(half(x))
        x = checkpoint(kept, x.float() * scale, use_reentrant=False)
        return last(tied(x)).view(rows, -1)


@on_two_ranks
@on_ranks
def test_an_awkward_model_is_cut_only_where_that_is_safe():
    model, backend = Awkward(), CountingBackend()
    optimizer = wrapped(model)
    forward = compiled(model, backend=backend, fullgraph=True, dynamic=True)
    for rows in (2, 3):
        check_step(forward, model, optimizer, batch(rows), atol=1e-4, rtol=1e-3)
    assert backend.graphs == 7


@on_two_ranks
@on_ranks
def test_a_model_whose_pieces_do_not_compile_is_compiled_whole():
    def only_whole(graph, inputs):
        if not hasattr(graph, "compile_subgraph_reason") or "DDP" in graph.compile_subgraph_reason.reason:
            raise NotImplementedError("no pieces")
        return graph.forward

    model = layers()
    optimizer = wrapped(model)
    with pytest.warns(RuntimeWarning, match="could not compile this model in pieces.*no pieces"):
        check_step(compiled(model, backend=only_whole), model, optimizer, batch())


class WithCollectives(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, x):
        for layer in self.layers:
            x = hvd.allreduce(layer(x)).tanh()
        return x


@needs_ordered_operators
@on_two_ranks
@on_ranks
def test_a_model_that_calls_collectives_is_cut_too():
    model, backend = WithCollectives(), CountingBackend()
    optimizer = wrapped(model)
    check_step(compiled(model, backend=backend, fullgraph=True), model, optimizer, batch())
    assert backend.graphs == 3
