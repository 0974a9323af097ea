"""Updating a large tensor slice by slice changes no bit."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from hvdcpp.torch._optimizer import slices as _slices
from support.devices import DEVICE
from support.job import on_ranks
from support.training import Run, network

VARIANTS = [
    *((kind, {}) for kind in sorted(_slices.SLICEABLE, key=str)),
    (torch.optim.AdamW, {"amsgrad": True, "maximize": True}),
    (torch.optim.RMSprop, {"centered": True, "momentum": 0.5}),
]


def one_thread():
    return mock.patch("torch.get_num_threads", return_value=1)


def small_slices():
    return mock.patch.object(_slices, "_SLICE_BYTES", 1024)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_weights_and_state_equal_those_of_whole_updates(dtype):
    for kind, options in VARIANTS:
        weights = [
            torch.randn(37, 41, dtype=dtype),
            torch.randn(3, dtype=dtype),
            torch.randn(41, 37, dtype=dtype).t(),
        ]
        whole = kind([weight.requires_grad_() for weight in weights], weight_decay=0.1, **options)
        twins, in_slices = copy.deepcopy((weights, whole))
        for _ in range(3):
            for weight, twin in zip(weights, twins):
                weight.grad = twin.grad = torch.randn_like(weight)
            whole.step()
            with small_slices(), one_thread(), _slices.sliced(in_slices):
                held = len(in_slices.param_groups[0]["params"])
                in_slices.step()
        assert held >= 5
        actual, expected = (twins, in_slices.state_dict()["state"]), (weights, whole.state_dict()["state"])
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=kind.__name__)


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("with_closure", [False, True])
@on_ranks
def test_closures_and_hooks_never_see_a_slice(shard, with_closure):
    def train():
        torch.manual_seed(0)
        model, run = nn.Sequential(network(300), network(200)), Run(True, [hvd.rank()])
        optimizer = run.wrap(torch.optim.AdamW(model.parameters()), model, shard=shard)

        def look(*_):
            assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
            assert set(optimizer.state) <= set(model.parameters())

        def closure():
            look()
            optimizer.zero_grad()
            run.backward(model, 0)

        optimizer.register_step_pre_hook(look)
        optimizer.register_step_post_hook(look)
        for _ in range(3):
            optimizer.step(closure if with_closure else closure())
        return model.state_dict()

    with small_slices(), mock.patch.object(_slices, "_cut", side_effect=_slices._cut) as cut:
        in_slices = train()
    assert cut.called == (DEVICE == "cpu")
    torch.testing.assert_close(in_slices, train(), rtol=0, atol=0)
