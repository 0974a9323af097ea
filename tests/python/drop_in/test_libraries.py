"""timm's layers, torchmetrics and examples/contrastive.py. They share one job, since imports take long."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

import hvdcpp.torch as hvd
from support.job import Job
from support.setups import shared_memory

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "contrastive.py"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run_on_ranks():
    with Job(shared_memory(2)) as job:
        yield lambda function: job.run(function, time_limit=150)


def train_an_efficientnet():
    import timm

    plain = timm.create_model("test_efficientnet", num_classes=3).double()
    images, labels = torch.randn(6, 3, 32, 32, dtype=torch.float64), torch.arange(6) % 3
    converters = [lambda model: model, timm.layers.convert_sync_batchnorm]
    models = [hvd.SyncBatchNorm.convert_sync_batchnorm(first(copy.deepcopy(plain))) for first in converters]
    assert isinstance(models[0].bn1, timm.layers.BatchNormAct2d)

    def train(model, optimizer, rows):
        for _ in range(2):
            optimizer.zero_grad()
            cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
        return model.state_dict(), model.eval()(images)

    expected = train(plain, torch.optim.SGD(plain.parameters(), lr=0.01), slice(None))
    for model in (pickle.loads(pickle.dumps(model)) for model in models):
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.01))
        torch.testing.assert_close(train(model, optimizer, slice(hvd.rank(), None, 2)), expected)


def test_a_converted_timm_model_trains_as_in_one_process(run_on_ranks):
    run_on_ranks(train_an_efficientnet)


def train_the_example():
    example = runpy.run_path(str(EXAMPLE))
    torch.manual_seed(0)
    model, pairs, rows = example["TwoEncoders"](), example["load_pairs"](), example["GLOBAL_BATCH"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses = []
    for epoch in range(2):
        order = torch.randperm(len(pairs), generator=torch.Generator().manual_seed(epoch))
        for indices in order.split(rows)[:-1]:
            upper, lower = model(*pairs[indices])
            scores, partners = model.log_scale.exp() * upper @ lower.T, torch.arange(rows)
            losses.append((cross_entropy(scores, partners) + cross_entropy(scores.T, partners)) / 2)
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
    assert losses[-1] < losses[0] - 0.5
    torch.testing.assert_close(example["train"](2).state_dict(), model.state_dict(), rtol=1e-4, atol=1e-4)


def test_the_contrastive_example_trains_as_one_process_on_the_whole_batch(run_on_ranks):
    run_on_ranks(train_the_example)


def compute_metrics():
    import torchmetrics

    across_ranks = {
        "dist_sync_fn": lambda tensor, group=None: [
            part.to(tensor.device) for part in hvd.allgather_object(tensor.cpu())
        ],
        "distributed_available_fn": lambda: True,
    }
    scores, labels = torch.rand(11), torch.arange(11) % 2
    own = list(hvd.EvaluationSampler(labels))
    for kind in (torchmetrics.Accuracy, torchmetrics.AUROC, torchmetrics.F1Score):
        metric = kind(task="binary", **across_ranks)
        metric.update(scores[own], labels[own])
        torch.testing.assert_close(metric.compute(), kind(task="binary")(scores, labels))


def test_the_recipe_for_torchmetrics_covers_the_samples_of_all_ranks(run_on_ranks):
    run_on_ranks(compute_metrics)
