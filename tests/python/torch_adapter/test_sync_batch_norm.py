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


@pytest.mark.parametrize("affine", [True, False])
@on_ranks
def test_second_and_third_derivatives_are_those_of_the_joined_batch(affine):
    def derivatives(norm, inputs, targets):
        inputs = inputs.clone().requires_grad_()
        results = []
        loss = (norm(inputs).tanh() * targets).sum()
        for _ in range(3):
            slope, *of_weights = torch.autograd.grad(loss, [inputs, *norm.parameters()], create_graph=True)
            results.append((slope, of_weights))
            loss = (slope - targets).square().sum()
        return results

    for extent, rows in [((), uneven_rows()), ((2, 3), [3 * rank for rank in all_ranks()])]:
        plain, synced = norms(extent, affine=affine)
        joined = torch.randn(2, sum(rows), CHANNELS, *extent, dtype=torch.float64)
        actual = derivatives(synced, *joined.split(rows, dim=1)[hvd.rank()])
        # BatchNorm's own third derivative is not reliable, so the reference is its formula.
        for (slope, of_weights), expected in zip(actual, derivatives(ByFormula(plain), *joined)):
            torch.testing.assert_close(slope, expected[0].split(rows)[hvd.rank()])
            torch.testing.assert_close([hvd.allreduce(part, op=hvd.Sum) for part in of_weights], expected[1])


class ByFormula(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, inputs):
        rows = inputs.movedim(1, -1)
        variance, mean = torch.var_mean(rows.flatten(0, -2), dim=0, correction=0)
        rows = (rows - mean) / (variance + self.norm.eps).sqrt()
        return (rows * self.norm.weight + self.norm.bias if self.norm.affine else rows).movedim(-1, 1)


@matches_one_process
def test_training_with_a_gradient_penalty(run):
    norm = hvd.SyncBatchNorm if run.distributed else nn.BatchNorm1d
    model = nn.Sequential(network(), norm(FEATURES), network()).double()
    optimizer = run.sgd(model)
    for step in range(3):
        inputs = torch.cat([batch(rank, step)[0] for rank in run.ranks]).double().requires_grad_()
        outputs = model(inputs)
        (slope,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
        optimizer.zero_grad()
        (outputs.square().mean() + slope.square().mean() / 100).backward(inputs=list(model.parameters()))
        optimizer.step()
    return model.state_dict()


@on_ranks
def test_only_the_members_of_a_process_set_join_their_batches():
    members = [0, 2] if hvd.size() > 2 else [0]
    process_set = hvd.add_process_set(members)
    synced = hvd.SyncBatchNorm(CHANNELS, process_set=process_set)
    # A checkpoint holds the set as the rank that saved it knew it, and under an id that may be outdated.
    loaded = hvd.broadcast_object(synced).to(synced.weight.device)
    hvd.remove_process_set(process_set)
    with pytest.raises(ValueError, match="not registered"):
        synced(torch.ones(2, CHANNELS))
    hvd.add_process_set([1])
    hvd.add_process_set(process_set)

    batches, incoming = torch.randn(2, hvd.size(), 4, CHANNELS)
    partners = members if hvd.rank() in members else [hvd.rank()]
    joined = batches[partners].requires_grad_()
    expected = nn.BatchNorm1d(CHANNELS)(joined.flatten(0, 1)).view_as(joined)
    expected.backward(incoming[partners])
    position = partners.index(hvd.rank())
    for layer in (synced, loaded):
        own = batches[hvd.rank()].requires_grad_()
        actual = layer(own)
        actual.backward(incoming[hvd.rank()])
        torch.testing.assert_close((actual, own.grad), (expected[position], joined.grad[position]))


def test_it_is_made_on_a_device_and_with_a_dtype():
    layer = hvd.SyncBatchNorm(CHANNELS, device="meta", dtype=torch.float64)
    assert {(t.device.type, t.dtype) for t in (layer.weight, layer.running_var)} == {("meta", torch.float64)}
    with pytest.raises(ValueError, match="add_process_set"):
        hvd.SyncBatchNorm(CHANNELS, process_set=[0, 1])


def test_it_can_be_traced_for_evaluation():
    model, inputs = nn.Sequential(hvd.SyncBatchNorm(CHANNELS)).eval(), torch.randn(4, CHANNELS)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(inputs), model(inputs))
