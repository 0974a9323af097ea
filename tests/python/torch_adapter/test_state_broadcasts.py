"""Parameters, optimizer state and Python objects."""

import copy

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import all_ranks, assert_all_equal, assert_runtime_works, last_rank, mine, samples
from support.training import FEATURES, Run, batch, network


def model_of(rank):
    """Weights, running statistics and an integer buffer that all depend on the rank."""
    torch.manual_seed(rank)
    model = nn.Sequential(network(), nn.BatchNorm1d(FEATURES))
    for index in range(rank + 1):
        model(batch(rank, index)[0])
    return model


def assert_identical(actual, expected, path="state"):
    assert type(actual) is type(expected), path
    if isinstance(expected, torch.Tensor):
        assert_all_equal([actual], [expected], path)
    elif isinstance(expected, dict):
        assert set(actual) == set(expected), path
        for key, value in expected.items():
            assert_identical(actual[key], value, f"{path}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_identical(actual[index], value, f"{path}[{index}]")
    else:
        assert actual == expected, path


@on_ranks
def test_a_state_dict_is_overwritten_in_place():
    for root in all_ranks():
        model = model_of(hvd.rank())
        hvd.broadcast_parameters(model.state_dict(), root_rank=root)
        assert_identical(model.state_dict(), model_of(root).state_dict())


@on_ranks
def test_parameters_come_in_any_iterable():
    forms = {
        "generator of pairs": lambda model: model.named_parameters(),
        "list of pairs": lambda model: list(model.named_parameters()),
        "generator": lambda model: model.parameters(),
        "list": lambda model: list(model.parameters()),
        "tuple": lambda model: tuple(model.parameters()),
    }
    for form, select in forms.items():
        model = model_of(hvd.rank())
        hvd.broadcast_parameters(select(model), 1)
        assert_all_equal(list(model.parameters()), list(model_of(1).parameters()), form)


@on_ranks
def test_a_dict_is_matched_by_key_whatever_its_order():
    inputs = {key: samples([4], seed=ord(key)) for key in "abc"}
    tensors = {key: mine(inputs[key]) for key in sorted(inputs, reverse=hvd.rank() == 0)}
    hvd.broadcast_parameters(tensors, root_rank=0)
    assert_identical(tensors, {key: inputs[key][0] for key in inputs})


@on_ranks
def test_other_things_than_tensors_are_refused():
    for parameters in (3, None, [1.5]):
        with pytest.raises(ValueError, match=r"(?i)param"):
            hvd.broadcast_parameters(parameters, root_rank=0)
    assert_runtime_works()


@on_ranks
def test_models_that_differ_are_named_and_can_be_sent_again():
    model = network(hidden=7 if hvd.rank() == 0 else 8)
    with pytest.raises(hvd.HorovodInternalError, match=r"0\.(weight|bias)"):
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    model = model_of(hvd.rank())[0]
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    assert_identical(model.state_dict(), model_of(0)[0].state_dict())


def optimizer_after(steps, make_optimizer, rate):
    torch.manual_seed(0)
    model, run = network(), Run(distributed=False, ranks=[0])
    optimizer = make_optimizer(model, rate)

    def closure():
        optimizer.zero_grad()
        loss = run.loss(model, 0)
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return model, optimizer


def two_groups(model, rate):
    groups = [
        {"params": model[0].parameters(), "label": f"body at {rate}"},
        {"params": model[2].parameters()},
    ]
    return torch.optim.SGD(groups, lr=rate, momentum=rate, nesterov=rate > 0.1)


def with_a_frozen_layer(model, rate):
    model[0].requires_grad_(False)
    return torch.optim.RMSprop(model.parameters(), lr=rate)


OPTIMIZERS = {
    "AdamW": lambda model, rate: torch.optim.AdamW(model.parameters(), lr=rate, betas=(rate, 0.9)),
    "LBFGS": lambda model, rate: torch.optim.LBFGS(model.parameters(), lr=rate, max_iter=3),
    "two groups": two_groups,
    "partial state": with_a_frozen_layer,
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@on_ranks
def test_optimizer_state_is_copied_with_its_types_and_without_a_step(kind):
    root = last_rank()
    for steps_on_root, steps_elsewhere in [(2, 0), (0, 2), (3, 1), (0, 0)]:
        history = (steps_on_root, OPTIMIZERS[kind], 0.25)
        expected = optimizer_after(*history)[1].state_dict()
        if hvd.rank() != root:
            history = (steps_elsewhere, OPTIMIZERS[kind], 0.01)
        model, optimizer = optimizer_after(*history)
        weights = copy.deepcopy(model.state_dict())

        hvd.broadcast_optimizer_state(optimizer, root_rank=root)

        assert_identical(optimizer.state_dict(), expected)
        assert_identical(model.state_dict(), weights)
        if history[0] == 0:
            assert [parameter.grad for parameter in model.parameters()] == [None] * 4


@on_ranks
def test_objects_replace_whatever_the_other_ranks_pass():
    value = {"epoch": 3, "betas": (0.9, 0.99), "best": torch.arange(4), "note": None}
    for root in all_ranks():
        assert_identical(hvd.broadcast_object(value if hvd.rank() == root else None, root), value)


@on_ranks
def test_the_default_root_is_rank_0_and_lambdas_travel():
    offset = 10 + hvd.rank()
    assert hvd.broadcast_object(lambda number: number + offset, name="function")(1) == 11


@on_ranks
def test_objects_are_gathered_in_rank_order_whatever_their_size():
    def object_of(rank):
        return None if rank == 0 else [rank, bytes([rank]) * 300_000 * rank]

    assert hvd.allgather_object(object_of(hvd.rank())) == [object_of(rank) for rank in all_ranks()]
    assert hvd.allgather_object(hvd.rank(), "ranks") == all_ranks()
