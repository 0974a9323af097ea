import math

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import hvdcpp.torch as hvd
from hvdcpp.torch import EvaluationSampler, WeightedAverage
from support.job import on_ranks


@on_ranks
def test_every_sample_goes_to_one_rank():
    for length in range(3 * hvd.size() + 2):
        sampler = EvaluationSampler(range(length))
        assert len(sampler) == len(list(sampler))
        shares = hvd.allgather_object(list(sampler))
        assert sorted(index for share in shares for index in share) == list(range(length))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


@on_ranks
def test_ranks_report_what_one_process_would_even_if_some_have_no_sample():
    for length in (1, 2, 7, 101):
        logits, labels = torch.randn(length, 3), torch.randint(3, (length,))
        dataset = TensorDataset(logits, labels)
        accuracy, loss = WeightedAverage(), WeightedAverage("loss")
        for scores, targets in DataLoader(dataset, batch_size=4, sampler=EvaluationSampler(dataset)):
            accuracy.update(scores.argmax(dim=1) == targets)
            loss.update(cross_entropy(scores.requires_grad_(), targets), len(targets))
        assert accuracy.compute() == int((logits.argmax(dim=1) == labels).sum()) / length
        assert loss.compute() == pytest.approx(float(cross_entropy(logits, labels)), rel=1e-6)


@on_ranks
def test_a_value_without_weight_is_left_out():
    average = WeightedAverage()
    assert math.isnan(average.compute())
    average.update(math.nan, 0)
    average.update(torch.empty(0))
    average.update(torch.tensor([math.inf, 2.0, 5.0]), torch.tensor([0, 2, 1]))
    assert average.compute() == average.compute() == 3
    average.update(math.nan if hvd.rank() == 0 else 1.0)
    assert math.isnan(average.compute())
    average.reset()
    average.update(hvd.rank())
    assert average.compute() == (hvd.size() - 1) / 2


@on_ranks
def test_counts_stay_exact_past_the_precision_of_the_values():
    average = WeightedAverage()
    average.update(torch.ones(1001, dtype=torch.bfloat16))
    average.update(0, 2**30)
    assert average.compute() == 1001 / (1001 + 2**30)


@on_ranks
def test_a_process_set_evaluates_alone():
    members = hvd.add_process_set(range(1, hvd.size()))
    sampler = EvaluationSampler(range(10), members)
    if members.included():
        average = WeightedAverage(process_set=members)
        average.update(torch.tensor(list(sampler)))
        assert average.compute() == 4.5
    else:
        assert list(sampler) == []


@on_ranks
def test_bad_input_is_refused_and_nothing_is_lost():
    with pytest.raises(ValueError, match="a dataset with a length, not generator"):
        EvaluationSampler(index for index in range(3))
    with pytest.raises(ValueError, match="is not registered"):
        len(EvaluationSampler(range(3), hvd.ProcessSet([0])))
    average = WeightedAverage()
    average.update(4)
    with pytest.raises(ValueError, match=r"weight has the shape \[3, 1\], and values \[3\]"):
        average.update(torch.ones(3), torch.ones(3, 1))
    with pytest.raises(ValueError, match="values must be a number or a tensor, not str"):
        average.update("0.5")
    with pytest.raises(ValueError, match="values must be real"):
        average.update(torch.tensor(1j))
    assert average.compute() == 4
    average.update(1, -1 if hvd.rank() == 0 else 1)
    with pytest.raises(ValueError, match="1 weights that are negative or not finite"):
        average.compute()
