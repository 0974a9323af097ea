"""SyncBatchNorm on CUDA tensors, against BatchNorm in one process and in float64.

The reference runs on the CPU. On CUDA, torch's BatchNorm has no gradient for a bias without a weight.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional

import hvdcpp.torch as hvd
from support.job import on_ranks

CHANNELS = 3
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
LAYOUTS = {
    "rows": ((), lambda batch: batch),
    "transposed": ((4,), lambda batch: batch.mT.contiguous().mT),
    "images": ((2, 5), lambda batch: batch),
    "channels-last": ((2, 5), lambda batch: batch.contiguous(memory_format=torch.channels_last)),
    "channels-last-3d": ((2, 2, 3), lambda batch: batch.contiguous(memory_format=torch.channels_last_3d)),
}


def compare(layer, dtype, rows, extent=(), arrange=lambda batch: batch):
    """Rank r holds `rows[r]` rows of the batch."""

    def assert_close(actual, expected):
        tolerance = max(TOLERANCES[dtype], TOLERANCES[actual.dtype])
        torch.testing.assert_close(actual.double().cpu(), expected, rtol=tolerance, atol=tolerance)

    def mine(tensor):
        return tensor.detach().split(rows)[hvd.rank()]

    state = {name: tensor.double().cpu() for name, tensor in layer.state_dict().items()}
    weights = [state[name].requires_grad_() for name, _ in layer.named_parameters()]
    joined, incoming = (1 + 2 * torch.randn(2, sum(rows), CHANNELS, *extent, device="cpu")).to(dtype).double()
    own, own_incoming = (mine(tensor).to(dtype).cuda() for tensor in (joined, incoming))
    own = arrange(own).requires_grad_()
    names = "running_mean", "running_var", "weight", "bias"
    expected = functional.batch_norm(joined.requires_grad_(), *map(state.get, names), True, 0.1, layer.eps)
    actual = layer(own)
    assert actual.dtype == dtype
    assert_close(actual, mine(expected))
    for name in state.keys() & names[:2]:
        assert_close(getattr(layer, name), state[name])

    of_batch, *of_weights = torch.autograd.grad(actual, [own, *layer.parameters()], own_incoming)
    assert_close(of_batch, mine(torch.autograd.grad(expected, joined, incoming, retain_graph=True)[0]))
    if weights:
        local = torch.autograd.grad(expected.split(rows)[hvd.rank()], weights, mine(incoming))
        assert_close(torch.stack(of_weights), torch.stack(local))


def layer_of(dtype=torch.float32, **options):
    layer = hvd.SyncBatchNorm(CHANNELS, **options)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 2.0)
    return layer.to(dtype)


def uneven(first):
    return [first, *range(5, 4 + hvd.size())]


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks
def test_layouts_with_an_uneven_or_empty_batch(layout):
    for first in (2, 0):
        compare(layer_of(), torch.float32, uneven(first), *LAYOUTS[layout])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@on_ranks
def test_sixteen_bits_with_weights_and_statistics_of_either_width_or_none(dtype):
    for layout in ("images", "channels-last"):
        for layer in (layer_of(), layer_of(dtype), layer_of(affine=False, track_running_stats=False)):
            compare(layer, dtype, uneven(1), *LAYOUTS[layout])


@on_ranks
def test_more_values_than_float16_can_count():
    compare(layer_of(torch.float16, affine=False), torch.float16, uneven(1), (14000,))


@on_ranks
def test_a_bias_without_a_weight():
    layer = layer_of()
    layer.weight = None
    compare(layer, torch.float32, uneven(2))


@on_ranks
def test_ranks_in_join_count_as_empty():
    if hvd.rank() == hvd.size() - 1:
        compare(layer_of(), torch.float32, [0] * hvd.rank() + [6])
    hvd.join()


@on_ranks
def test_a_batch_with_other_channels_is_an_error():
    with pytest.raises(RuntimeError, match="must match"):
        layer_of()(torch.ones(4, CHANNELS + 1))


@on_ranks
def test_one_value_over_all_ranks_is_an_error():
    with pytest.raises(ValueError, match="more than 1 value"):
        layer_of()(torch.ones(int(hvd.rank() == 0), CHANNELS))


@pytest.mark.parametrize("momentum", [0.1, None])
@on_ranks
def test_the_host_does_not_wait_and_the_kernels_are_the_fused_ones(momentum):
    layer, batch = layer_of(momentum=momentum), torch.randn(4, CHANNELS, 5).half().requires_grad_()
    layer(batch).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autograd.profiler.profile() as profile:
            layer(batch).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    called = {event.name.removeprefix("aten::batch_norm_") for event in profile.function_events}
    assert called >= {"stats", "elemt", "backward_reduce", "backward_elemt"}
    assert ("gather_stats_with_counts" in called) == (momentum is not None)
