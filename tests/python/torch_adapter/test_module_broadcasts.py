"""`broadcast_parameters` on whole modules, and on state that is not a plain tensor."""

import warnings

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from support.devices import KIND
from support.job import on_ranks
from support.tensors import assert_runtime_works, last_rank


class WithExtraState(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def tied_model(rank):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model.register_buffer("graph", torch.eye(3).mul(rank + 1).to_sparse())
    model.register_buffer("cache", torch.zeros(rank), persistent=False)
    model(torch.randn(4, 3))
    return model


@on_ranks
def test_a_module_is_overwritten_in_place_and_stays_tied():
    for root in ([], [last_rank()]):
        model = tied_model(hvd.rank())
        parameters = list(model.parameters())
        hvd.broadcast_parameters(model, *root)
        torch.testing.assert_close(model.state_dict(), tied_model(sum(root)).state_dict(), rtol=0, atol=0)
        assert list(map(id, model.parameters())) == list(map(id, parameters))
        assert len(model.cache) == hvd.rank()


@on_ranks
def test_parameters_that_the_state_dict_leaves_out_are_sent_too():
    class HidesItsWeight(nn.Linear):
        def state_dict(self, **options):
            return {"bias": super().state_dict(**options)["bias"]}

    model = HidesItsWeight(2, 2)
    nn.init.constant_(model.weight, hvd.rank() + 1)
    hvd.broadcast_parameters(model)
    assert model.weight.tolist() == [[1, 1], [1, 1]]


@on_ranks
def test_a_module_gets_the_roots_extra_state_whatever_its_own_is():
    def extra_of(rank):
        return [
            {"words": ["a"] * rank, "scale": torch.full([rank + 1], 0.5)},
            torch.arange(rank),
            rank or None,
        ]

    model = nn.Sequential(*map(WithExtraState, extra_of(hvd.rank())))
    nn.init.constant_(model[0].weight, hvd.rank())
    hvd.broadcast_parameters(model, root_rank=1)
    table, numbers, number = (layer.extra for layer in model)
    assert (table["words"], table["scale"].tolist(), numbers.tolist(), number) == (["a"], [0.5, 0.5], [0], 1)
    assert model[0].weight.tolist() == [[1, 1], [1, 1]]


@on_ranks
def test_a_state_dict_with_equal_extra_state_needs_nothing_more():
    model = WithExtraState({"version": 2, "names": {"a", "b"}, "scale": torch.ones(2), "range": [range(3)]})
    nn.init.constant_(model.weight, hvd.rank() + 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        hvd.broadcast_parameters(model.state_dict())
    assert model.weight.tolist() == [[1, 1], [1, 1]]


@on_ranks
def test_a_state_dict_gets_the_roots_extra_state_and_the_user_is_told_to_load_it():
    model = nn.Sequential(WithExtraState({"epoch": hvd.rank()}), WithExtraState(torch.tensor(hvd.rank())))
    state = model.state_dict()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        hvd.broadcast_parameters(state)
    assert ["Pass the model itself" in str(warning.message) for warning in seen] == [True] * (hvd.rank() > 0)
    assert model[1].extra == 0
    model.load_state_dict(state)
    assert model[0].extra == {"epoch": 0}


@on_ranks
def test_extra_state_that_cannot_be_pickled_fails_on_all_ranks_and_changes_nothing():
    model = WithExtraState(number for number in range(3))
    nn.init.constant_(model.weight, hvd.rank())
    with pytest.raises((TypeError, hvd.HorovodInternalError), match="pickle"):
        hvd.broadcast_parameters(model)
    assert model.weight.eq(hvd.rank()).all()
    assert_runtime_works()


@pytest.mark.skipif(KIND != "cpu", reason="torch's quantised modules run on the CPU")
@on_ranks
def test_a_quantised_module_is_copied_and_its_state_dict_is_refused():
    def quantised(rank):
        torch.manual_seed(rank)
        static = nn.Sequential(torch.ao.quantization.QuantStub(), nn.Conv1d(2, 2, 1), nn.Linear(3, 3))
        static.append(torch.ao.quantization.DeQuantStub()).qconfig = torch.ao.quantization.default_qconfig
        torch.ao.quantization.prepare(static, inplace=True)(torch.randn(4, 2, 3))
        dynamic = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 3), nn.LSTM(3, 3)))
        return nn.Sequential(torch.ao.quantization.convert(static), dynamic)

    model, roots, inputs = quantised(hvd.rank()), quantised(0), torch.randn(4, 2, 3)
    with pytest.raises(ValueError, match="pass the model itself"):
        hvd.broadcast_parameters(model.state_dict())
    hvd.broadcast_parameters(model)
    torch.testing.assert_close(model(inputs), roots(inputs), rtol=0, atol=0)


@on_ranks
def test_a_lazy_module_is_refused_until_all_ranks_have_run_it():
    model = nn.LazyLinear(2)
    for form in (model, model.state_dict(), model.parameters()):
        with pytest.raises(ValueError, match="Run one forward pass"):
            hvd.broadcast_parameters(form)
    if hvd.rank() == 0:
        model(torch.ones(3))
    with pytest.raises(hvd.HorovodInternalError, match="lazy"):
        hvd.broadcast_parameters(model)
    model(torch.ones(3))
    nn.init.constant_(model.bias, hvd.rank() + 1)
    hvd.broadcast_parameters(model)
    assert model.bias.tolist() == [1, 1]
