"""Ranks whose optimizers, settings or weights differ get an error, and others do not."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from hvdcpp.torch._optimizer import gradients as _gradients
from support.job import on_ranks, with_log
from support.tensors import all_ranks, assert_runtime_works
from support.training import FEATURES, Run, momentum_sgd, network


def here():
    return Run(distributed=True, ranks=[hvd.rank()])


def spoil(parameter, rank=1):
    """Changes the last bit of one weight, as only a checksum could notice."""
    if hvd.rank() == rank:
        parameter.data.view(torch.int32).view(-1)[-1] ^= 1


def counting_checks():
    return mock.patch.object(
        _gradients.Gradients, "lend_weights", autospec=True, side_effect=_gradients.Gradients.lend_weights
    )


@on_ranks
def test_the_wrap_names_the_setting_that_differs():
    model = network()
    for subject, options in {
        "op": {"op": hvd.Sum},
        "gradient_predivide_factor": {"gradient_predivide_factor": 2.0},
        "compression": {"compression": hvd.Compression.fp16},
        "backward_passes_per_step": {"backward_passes_per_step": 2},
        "sparse_as_dense": {"sparse_as_dense": True},
        "shard": {"shard": True},
    }.items():
        with pytest.raises(hvd.HorovodInternalError, match=f"disagree on {subject}"):
            here().sgd(model, **options if hvd.rank() == 1 else {})
    assert_runtime_works()


@on_ranks
def test_the_wrap_names_the_optimizer_or_the_group_that_differs():
    model = network()
    kind = torch.optim.Adam if hvd.rank() == 1 else torch.optim.SGD
    with pytest.raises(hvd.HorovodInternalError, match=r"optimizer's class(.|\n)*rank 1: +Adam"):
        here().wrap(kind(model.parameters()), model)
    groups = [
        {"params": part.parameters()} for part in ([model[0], model[2]] if hvd.rank() == 1 else [model])
    ]
    with pytest.raises(hvd.HorovodInternalError, match=r"rank 1: +'2.weight' .* in group 1"):
        here().wrap(momentum_sgd(groups), model)


@pytest.mark.parametrize("shard", [False, True])
@on_ranks
def test_weights_that_differ_stop_the_first_step_until_they_are_broadcast(shard):
    model = network()
    spoil(model[2].weight)
    optimizer = here().sgd(model, shard=shard)
    before = copy.deepcopy(model.state_dict())
    others = "rank 0" if hvd.size() == 2 else "ranks 0, 2"
    for _ in range(2):
        with pytest.raises(hvd.HorovodInternalError) as raised:
            here().train(model, optimizer, [0])
        assert f"step 1, in parameter '2.weight'.\n  {others}: version 1\n  rank 1: version 2\n" in str(
            raised.value
        )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    here().train(model, optimizer)


@pytest.mark.parametrize("shard", [False, True])
@on_ranks
def test_a_later_load_on_one_rank_stops_the_next_step(shard):
    model = network()
    checkpoint = copy.deepcopy(model.state_dict())
    optimizer = here().sgd(model, shard=shard)
    here().train(model, optimizer, range(8))
    if hvd.rank() == 0:
        model.load_state_dict(checkpoint)
    with pytest.raises(hvd.HorovodInternalError, match=r"step 9, in parameter '0\.weight' and 3 more"):
        here().train(model, optimizer, [8])


@on_ranks
def test_a_write_that_torch_does_not_count_is_found_by_the_next_routine_check():
    model = network()
    optimizer = here().sgd(model)
    here().train(model, optimizer, range(3))
    model[0].bias.data.add_(hvd.rank())
    with pytest.raises(hvd.HorovodInternalError, match=r"step 6, in parameter '0\.bias'"):
        here().train(model, optimizer, range(3))


@on_ranks
def test_learning_rates_may_differ_at_the_wrap_but_not_for_long():
    model = network()
    optimizer = here().wrap(torch.optim.SGD(model.parameters(), lr=0.1 + hvd.rank()), model)
    with pytest.raises(hvd.HorovodInternalError, match="before step 2"):
        here().train(model, optimizer)


@on_ranks
def test_a_rank_in_join_is_not_compared_but_must_catch_up_afterwards():
    model = network()
    optimizer = here().sgd(model)
    here().train(model, optimizer, range(1 if hvd.rank() == 0 else 8))
    last = hvd.join()
    with pytest.raises(hvd.HorovodInternalError, match="rank 0: version 1"):
        here().train(model, optimizer, [0])
    hvd.broadcast_parameters(model.state_dict(), last)
    hvd.broadcast_optimizer_state(optimizer, last)
    here().train(model, optimizer, range(8))


@on_ranks
def test_buffers_layouts_equal_nans_and_outsiders_raise_no_alarm():
    subset = hvd.add_process_set(all_ranks()[1:])
    model = nn.Sequential(network(), nn.BatchNorm1d(FEATURES))
    model.idle = nn.Parameter(torch.tensor([[float("nan"), 1, 2], [3, 4, 5]]))
    model.complex = nn.Parameter(torch.ones(2, dtype=torch.complex64))
    model.scalar = nn.Parameter(torch.tensor(1.0, dtype=torch.bfloat16))
    model.empty = nn.Parameter(torch.ones(0))
    if hvd.rank() == 1:
        model.idle.data = model.idle.data.t().contiguous().t()
    with counting_checks() as check:
        here().train(model, here().sgd(model), range(2))
    assert check.call_count == 3  # At both steps, and when the optimizer was dropped.
    means = hvd.allgather(model[1].running_mean[None])
    assert not torch.equal(means[0], means[1])
    spoil(model[0][0].weight, rank=0)
    here().train(model, here().sgd(model, process_set=subset), range(2))


@pytest.mark.parametrize("clips_weights", [False, True])
@on_ranks
def test_checks_become_rare(clips_weights):
    weight = torch.zeros(2, requires_grad=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=0.1))
    with counting_checks() as check:
        for _ in range(100):
            optimizer.step()
            if clips_weights:
                weight.detach().clamp_(-1, 1)
    assert check.call_count == (6 if clips_weights else 5)


def train_unequal_replicas():
    model = network()
    spoil(model[0].weight)
    with counting_checks() as check:
        here().train(model, here().sgd(model), range(7))
    return check.call_count


@pytest.mark.parametrize(("mode", "checks"), [("warn", 1), ("off", 0)])
def test_the_check_can_be_a_single_warning_or_off(job, mode, checks):
    outcomes = job.run(with_log, {"call": train_unequal_replicas}, {"HVDCPP_CHECK_REPLICAS": mode})
    counts, logs = zip(*outcomes)
    assert counts == (checks,) * job.setup.ranks
    assert "".join(logs).count("weights differ before step 1, in parameter '0.weight'") == checks
