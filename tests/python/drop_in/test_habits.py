"""Things that programs written for Horovod do, and expect to get away with."""

import inspect
import io
import time

import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks

unequal_replicas = pytest.mark.parametrize(
    "environment", [{"HVDCPP_CHECK_REPLICAS": "off"}], ids=["unchecked"]
)
STARTS = [
    hvd.allreduce_async,
    hvd.allgather_async,
    hvd.reducescatter_async,
    lambda tensor, name: hvd.broadcast_async(tensor, 0, name),
]


@on_ranks
def test_a_barrier_passes_requests_that_are_never_synchronized():
    for start in STARTS:
        for is_my_turn in (hvd.rank() == 0, hvd.rank() > 0):
            if is_my_turn:
                start(torch.ones(17, 17), name="twice")
                with pytest.raises(ValueError, match="same name as another tensor"):
                    start(torch.ones(17, 17), name="twice")
            hvd.barrier()
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == hvd.size()


@on_ranks
def test_a_sleeping_rank_is_no_deadlock_and_holds_up_no_other_set():
    others = hvd.add_process_set(range(1, hvd.size()))
    began = time.monotonic()
    hvd.allreduce(torch.ones(1))
    if hvd.rank() == 0:
        time.sleep(1.5)
    else:
        hvd.barrier(others)
    hvd.barrier()
    assert time.monotonic() - began >= 1.5


@on_ranks
def test_errors_have_the_words_that_people_search_for():
    rank, ones = hvd.rank(), torch.ones(hvd.size())
    mismatches = {
        "Mismatched data types": lambda: hvd.allreduce(ones.int() if rank else ones),
        "Mismatched ALLREDUCE tensor shapes": lambda: hvd.allreduce(torch.ones(1 + rank)),
        "Mismatched BROADCAST tensor shapes": lambda: hvd.broadcast(torch.ones(1 + rank), 0),
        "Mismatched ALLGATHER tensor shapes": lambda: hvd.allgather(torch.ones(1, 1 + rank)),
        "root ranks": lambda: hvd.broadcast(ones, rank),
        "Mismatched reduction operation": lambda: hvd.allreduce(ones, op=hvd.Sum if rank else hvd.Max),
        "Mismatched prescale": lambda: hvd.allreduce(ones, prescale_factor=1.0 + rank),
        "only supports AVERAGE and SUM": lambda: hvd.reducescatter(ones, op=hvd.Adasum),
    }
    mistakes = [
        ("splits", lambda: hvd.alltoall(ones, ones)),
        ("splits", lambda: hvd.alltoall(ones, ones.int()[None])),
        ("splits", lambda: hvd.alltoall(ones, [1])),
        ("splits", lambda: hvd.alltoall(ones, ones.int() * 2)),
        ("splits", lambda: hvd.alltoall(torch.ones(hvd.size() + 1))),
        ("invalid root rank", lambda: hvd.broadcast(ones, hvd.size())),
        ("scalar", lambda: hvd.reducescatter(ones[0])),
        ("scalar", lambda: hvd.grouped_reducescatter([ones, ones[0]])),
        ("supersedes average", lambda: hvd.allreduce(ones, average=True, op=hvd.Sum)),
    ]
    for error, cases in ((hvd.HorovodInternalError, mismatches.items()), (ValueError, mistakes)):
        for fragment, call in cases:
            with pytest.raises(error, match=fragment):
                call()


def optimizer_classes():
    unfit = ("LBFGS", "SparseAdam")
    classes = [
        kind for kind in torch.optim.Optimizer.__subclasses__() if kind.__module__.startswith("torch.optim")
    ]
    return sorted((kind for kind in classes if kind.__name__ not in unfit), key=lambda kind: kind.__name__)


def wrapped(kind, **options):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3, bias=False), torch.nn.Linear(3, 2, bias=False))
    accepted = {name: value for name, value in options.items() if name in inspect.signature(kind).parameters}
    return model, hvd.DistributedOptimizer(kind(model.parameters(), **accepted), model.named_parameters())


@unequal_replicas
@on_ranks
def test_every_optimizer_resumes_from_a_checkpoint_that_only_the_root_loads():
    torch.manual_seed(hvd.rank())
    kinds = optimizer_classes()
    for kind in kinds:
        model, optimizer = wrapped(kind, lr=0.1 * (1 + hvd.rank()), momentum=0.9, betas=(0.8, 0.9))
        model(torch.randn(5, 4)).sum().backward()
        optimizer.step()
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        saved = torch.load(io.BytesIO(hvd.broadcast_object(file.getvalue())), weights_only=False)

        model, optimizer = wrapped(kind, lr=0.5)
        if hvd.rank() == 0:
            optimizer.load_state_dict(saved)
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
        assert optimizer.state_dict()["param_groups"] == saved["param_groups"]
        torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)
        model(torch.randn(5, 4)).sum().backward()
        optimizer.step()
    assert optimizer_classes() == kinds


@unequal_replicas
@on_ranks
def test_two_unequal_models_are_frozen_in_turn():
    torch.manual_seed(hvd.rank())
    models = [torch.nn.Linear(3, 3) for _ in range(2)]
    pairs = [
        (m, hvd.DistributedOptimizer(torch.optim.SGD(m.parameters()), m.named_parameters())) for m in models
    ]
    for turn in range(6):
        for number, (model, optimizer) in enumerate(pairs):
            model.requires_grad_(number == turn % 2)
            optimizer.zero_grad()
        models[1](models[0](torch.randn(2, 3))).sum().backward()
        (trained, optimizer), (frozen, _) = pairs[turn % 2], pairs[1 - turn % 2]
        assert frozen.weight.grad is None
        assert (hvd.allgather(trained.weight.grad[None]) == trained.weight.grad).all()
        optimizer.step()
