import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import all_ranks, assert_runtime_works
from support.training import FEATURES, batch, matches_one_process, network

CHANNELS = 3
PLAIN_NORMS = {0: nn.BatchNorm1d, 1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


def norms(extent=(), dtype=torch.float64, **options):
    plain = PLAIN_NORMS[len(extent)](CHANNELS, **options).to(dtype)
    for parameter in plain.parameters():
        nn.init.uniform_(parameter, 0.5, 2.0)
    synced = hvd.SyncBatchNorm(CHANNELS, **options).to(dtype)
    synced.load_state_dict(plain.state_dict())
    return plain, synced


def check_one_batch(plain, synced, rows, extent=(), memory_format=torch.contiguous_format):
    """Compare with BatchNorm on the joined batch, of which rank r holds `rows[r]` rows."""

    def my_part(tensor):
        return tensor.detach().split(rows)[hvd.rank()].clone(memory_format=memory_format)

    joined, incoming = 3 + 2 * torch.randn(2, sum(rows), CHANNELS, *extent, dtype=torch.float64)
    joined, local = joined.clone().requires_grad_(), my_part(joined).requires_grad_()
    expected, actual = plain(joined), synced(local)
    torch.testing.assert_close(actual, my_part(expected))
    torch.testing.assert_close(synced.state_dict(), plain.state_dict())

    synced.zero_grad()
    actual.backward(my_part(incoming))
    (input_gradient,) = torch.autograd.grad(expected, joined, incoming, retain_graph=True)
    torch.testing.assert_close(local.grad, my_part(input_gradient))
    if plain.affine:
        my_outputs = expected.split(rows)[hvd.rank()]
        local_gradients = torch.autograd.grad(my_outputs, [plain.weight, plain.bias], my_part(incoming))
        torch.testing.assert_close((synced.weight.grad, synced.bias.grad), local_gradients)


def uneven_rows():
    return [1 + 3 * rank for rank in all_ranks()]


def test_it_is_a_batch_norm():
    assert isinstance(hvd.SyncBatchNorm(CHANNELS), nn.modules.batchnorm._BatchNorm)


@on_ranks
def test_inputs_of_two_to_five_dimensions():
    for extent in [(), (4,), (2, 5), (2, 1, 3)]:
        check_one_batch(*norms(extent), uneven_rows(), extent)


@pytest.mark.parametrize(
    "options",
    [{"eps": 0.5, "momentum": 0.3}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}],
    ids=str,
)
@on_ranks
def test_options_mean_what_they_do_for_batch_norm(options):
    plain, synced = norms(**options)
    for _ in range(3):
        check_one_batch(plain, synced, uneven_rows())


@on_ranks
def test_every_rank_holds_one_value_for_each_channel():
    check_one_batch(*norms(), rows=[1] * hvd.size())


@on_ranks
def test_a_rank_holds_an_empty_batch():
    check_one_batch(*norms(), rows=[3 * rank for rank in all_ranks()])


@on_ranks
def test_channels_last_input():
    check_one_batch(*norms((2, 5)), uneven_rows(), (2, 5), torch.channels_last)


@on_ranks
def test_a_large_mean_does_not_swamp_the_variance():
    joined = 1000 + torch.randn(8 * hvd.size(), CHANNELS)
    expected = nn.BatchNorm1d(CHANNELS).double()(joined.double()).float().split(8)[hvd.rank()]
    actual = hvd.SyncBatchNorm(CHANNELS)(joined.split(8)[hvd.rank()])
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)


@on_ranks
def test_bfloat16_input_with_float32_weights():
    plain, synced = norms(dtype=torch.float32)
    joined = torch.randn(8 * hvd.size(), CHANNELS).bfloat16()
    actual = synced(joined.split(8)[hvd.rank()])
    torch.testing.assert_close(actual, plain(joined).split(8)[hvd.rank()], rtol=0.02, atol=0.02)
    torch.testing.assert_close(synced.running_var, plain.running_var, rtol=1e-3, atol=1e-3)


@on_ranks
def test_evaluation_does_not_communicate():
    plain, synced = norms()
    check_one_batch(plain, synced, uneven_rows())
    if hvd.rank() == 0:
        inputs = torch.randn(4, CHANNELS, dtype=torch.float64)
        torch.testing.assert_close(synced.eval()(inputs), plain.eval()(inputs))
    assert_runtime_works()


@on_ranks
def test_evaluation_without_running_statistics_uses_the_joined_batch():
    plain, synced = norms(track_running_stats=False)
    check_one_batch(plain.eval(), synced.eval(), uneven_rows())


@on_ranks
def test_input_needs_a_channel_dimension():
    with pytest.raises(ValueError, match="2"):
        hvd.SyncBatchNorm(CHANNELS)(torch.ones(CHANNELS))


@matches_one_process
def test_training_with_two_layers_and_uneven_batches(run):
    norm = hvd.SyncBatchNorm if run.distributed else nn.BatchNorm1d
    model = nn.Sequential(network(), norm(FEATURES), network(), norm(FEATURES)).double()
    optimizer = run.sgd(model)
    for step in range(4):
        batches = [batch(rank, step, rows=uneven_rows()[rank]) for rank in run.ranks]
        inputs, targets = (torch.cat(parts).double() for parts in zip(*batches))
        optimizer.zero_grad()
        run.combine([(model(inputs) - targets).square().sum() / 20]).backward()
        optimizer.step()
    return model.state_dict()
