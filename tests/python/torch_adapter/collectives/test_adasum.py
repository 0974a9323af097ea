"""Adasum, as an op and as an optimizer. tests/ops/cpu/adasum_test.cpp has the deeper trees."""

import contextlib
import copy
from unittest import mock

import pytest
import torch

import hvdcpp.torch as hvd
from hvdcpp._core.collectives import base
from support.devices import DEVICE
from support.job import on_ranks
from support.tensors import all_ranks, assert_runtime_works, digest
from support.training import Run, batch_loss, momentum_sgd, network

pytestmark = pytest.mark.every_backend


def adasum(tensors):
    """The definition, in float64."""
    level = [tensor.double() for tensor in tensors]
    if DEVICE == "cuda":  # With NCCL, each host is averaged first. No set-up has more than two.
        on_first = hvd.size() - hvd.local_size() if hvd.cross_rank() else hvd.local_size()
        level = [torch.stack(host).mean(0) for host in (level[:on_first], level[on_first:]) if host]
    while len(level) > 1:
        level = [pair(*level[i : i + 2]) if i + 1 < len(level) else level[i] for i in range(0, len(level), 2)]
    return level[0]


def pair(a, b):
    return sum(x * (1 - (a * b).sum() / (2 * x.square().sum()) if x.any() else 1) for x in (a, b))


@contextlib.contextmanager
def any_number_of_ranks():
    """The runtime takes an uneven tree, so every backend can be tried with the ranks that it has."""
    with mock.patch.object(base, "check_adasum"):
        yield


def related(shape, dtype=torch.float32):
    """A tensor for each rank, neither parallel nor orthogonal to the others."""
    common = torch.randn(shape)
    return [(common + torch.randn(shape)).to(dtype) for _ in all_ranks()]


def assert_same_bits_everywhere(tensors):
    assert len(set(hvd.allgather_object(digest(list(tensors))))) == 1


@on_ranks
def test_the_example_of_the_definition():
    inputs = [torch.tensor(values) for values in ([1.0, 0.0], [1.0, 1.0], [0.0, 0.0])[: hvd.size()]]
    assert pair(*inputs[:2]).tolist() == [1.25, 0.75]
    with any_number_of_ranks():
        result = hvd.allreduce(inputs[hvd.rank()], op=hvd.Adasum)
    torch.testing.assert_close(result, adasum(inputs).float())


@on_ranks
def test_each_tensor_is_combined_alone_whatever_travels_with_it():
    shapes = [(), (0, 3), (1,), (17,), (33, 7), (1_100_000,), (5,)]
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    cases = [related(shape) for shape in shapes] + [related((9, 11), dtype) for dtype in dtypes]
    cases.append([tensor.t()[::2] for tensor in related((6, 8))])
    with any_number_of_ranks():
        together = hvd.grouped_allreduce([case[hvd.rank()] for case in cases], op=hvd.Adasum)
        alone = [hvd.allreduce_(case[hvd.rank()].clone(), op=hvd.Adasum) for case in cases]
    for case, result in zip(cases, together):
        tolerance = max(8 * torch.finfo(result.dtype).eps, 1e-12)
        torch.testing.assert_close(result, adasum(case).to(result.dtype), rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(alone, list(together), rtol=0, atol=0)
    assert_same_bits_everywhere(together)


@on_ranks
def test_factors_apply_before_and_after_and_a_rank_in_join_adds_nothing():
    inputs = related((40,))
    if hvd.rank() != 0:
        with any_number_of_ranks():
            result = hvd.allreduce(inputs[hvd.rank()], op=hvd.Adasum, prescale_factor=0.5, postscale_factor=6)
        torch.testing.assert_close(result, 3 * adasum([torch.zeros(40), *inputs[1:]]).float())
    hvd.join()


@on_ranks
def test_what_adasum_is_not_defined_for_is_refused():
    subset = hvd.add_process_set([hvd.size() - 1])
    calls = [
        lambda **options: hvd.allreduce(torch.ones(1), op=hvd.Adasum, **options),
        lambda **options: hvd.DistributedOptimizer(
            momentum_sgd(network().parameters()), op=hvd.Adasum, **options
        ),
    ]
    for call in calls:
        with pytest.raises(NotImplementedError, match="non-global process sets"):
            call(process_set=subset)
        if hvd.size() == 3 and DEVICE == "cpu":
            with pytest.raises(NotImplementedError, match="non-power of 2 ranks"):
                call()
        elif DEVICE == "cuda" and not hvd.is_homogeneous():
            with pytest.raises(NotImplementedError, match="heterogeneous cluster"):
                call()
        else:
            call()
    with any_number_of_ranks(), pytest.raises(ValueError, match="Adasum is not defined for int64"):
        hvd.allreduce(torch.tensor([1]), op=hvd.Adasum)
    with pytest.raises(hvd.HorovodInternalError, match="only supports AVERAGE and SUM"):
        hvd.reducescatter(torch.ones(4), op=hvd.Adasum)
    assert_runtime_works()


def train_replicas(model, steps, loss_of):
    """What the ranks should do, in one process. `loss_of` gives None where a rank does not step."""
    replicas = [copy.deepcopy(model) for _ in all_ranks()]
    optimizers = [momentum_sgd(replica.parameters()) for replica in replicas]
    weights = copy.deepcopy(model.state_dict())
    for step in range(steps):
        for rank, (replica, optimizer) in enumerate(zip(replicas, optimizers)):
            replica.load_state_dict(weights)
            optimizer.zero_grad()
            if (loss := loss_of(replica, rank, step)) is not None:
                loss.backward()
                optimizer.step()
        for name, weight in weights.items():
            weight += adasum([replica.state_dict()[name] - weight for replica in replicas])
    return weights


@pytest.mark.parametrize("way", ["plain", "closure", "fp16"])
@on_ranks
def test_the_optimizer_combines_the_ranks_updates(way):
    model = torch.nn.ModuleList(network() for _ in range(3))

    def loss_of(model, rank, step):
        return batch_loss(model[1 if (rank, step) == (1, 1) else 0], rank, step)

    def closure():
        optimizer.zero_grad()
        loss_of(model, hvd.rank(), step).backward()
        optimizer.synchronize()

    expected = train_replicas(model, 4, loss_of)
    compression = hvd.Compression.fp16 if way == "fp16" else hvd.Compression.none
    with any_number_of_ranks():
        optimizer = Run(True, [hvd.rank()]).sgd(model, op=hvd.Adasum, compression=compression)
        for step in range(4):  # noqa: B007
            optimizer.step(closure if way == "closure" else closure())
    tolerance = 2e-3 if way == "fp16" else 1e-5
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), rtol=tolerance, atol=tolerance)
    assert_same_bits_everywhere(model.state_dict().values())
    with pytest.raises(AssertionError, match="Adasum"), optimizer.skip_synchronize():
        pass


@pytest.mark.parametrize("unscales", [False, True])
@on_ranks
def test_a_rank_that_overflows_adds_no_update(unscales):
    model, scaler = network(), torch.amp.GradScaler(DEVICE)
    expected = train_replicas(model, 3, lambda *at: None if at[1:] == (1, 1) else batch_loss(*at))
    with any_number_of_ranks():
        optimizer = Run(True, [hvd.rank()]).sgd(model, op=hvd.Adasum)
        for step in range(3):
            optimizer.zero_grad()
            loss = batch_loss(model, hvd.rank(), step) * (1e38 if (hvd.rank(), step) == (1, 1) else 1)
            scaler.scale(loss).backward()
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(model.state_dict(), expected)


@on_ranks
def test_the_optimizer_compares_the_replicas_too():
    torch.manual_seed(hvd.rank())
    model, run = network(), Run(True, [hvd.rank()])
    with any_number_of_ranks(), pytest.raises(hvd.HorovodInternalError, match="weights differ"):
        run.train(model, run.sgd(model, op=hvd.Adasum))
