"""Every optimizer of two packages trains as in one process, plain and sharded, or is refused by name."""

import inspect
import random
import warnings

import numpy
import pytest
import torch
from torch import distributed as dist
from torch import nn

import hvdcpp.torch as hvd
from support.setups import shared_memory
from support.training import FEATURES, Run

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("job", [shared_memory(2)], ids=str, indirect=True)]

STEPS = 3
# Two are abstract, and two only prepare the gradients for the optimizer that one would wrap.
NO_OPTIMIZERS = {"Optimizer", "BaseOptimizer", "PCGrad", "SafeFP16Optimizer"}
FOR_MATRICES = {"LoRARite", "SpectralSphere"}
WITH_HESSIANS = {"AdaHessian", "SophiaH"}
WITH_CLOSURES = {"AliG", "BSAM", "FriendlySAM", "GSAM", "LookSAM", "SAM", "WSAM"}


def optimizer_classes():
    import pytorch_optimizer
    import schedulefree

    found = [*vars(pytorch_optimizer.optimizer).values(), *vars(schedulefree).values()]
    classes = {kind for kind in found if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)}
    classes = {kind for kind in classes if not kind.__module__.startswith("torch.")}
    return sorted((kind for kind in classes if kind.__name__ not in NO_OPTIMIZERS), key=repr)


class ConstantRho:
    def step(self):
        return 0.05


def build(kind, model):
    parameters = list(model.parameters())
    groups = [{"params": parameters[0::2], "use_muon": True}, {"params": parameters[1::2], "use_muon": False}]
    if kind.__name__ in FOR_MATRICES:
        groups.pop()
    inner = torch.optim.SGD(parameters, lr=0.05, momentum=0.9)
    choices = {
        "params": groups,
        "model": model,
        "optimizer": inner,
        "base": inner,
        "base_optimizer": inner if kind.__name__ == "GSAM" else torch.optim.Adam,
        "num_data": 1000,
        "num_iterations": 100,
        "rho_scheduler": ConstantRho(),
    }
    signature = inspect.signature(kind.__init__).parameters
    return kind(**{name: value for name, value in choices.items() if name in signature})


def train(kind, run, shard):
    """Returns the weights."""
    for seed in (torch.manual_seed, numpy.random.seed, random.seed):
        seed(0)
    # One side is longer than those of the copies on which sharding is tried.
    model = nn.Sequential(nn.Linear(FEATURES, 20), nn.Tanh(), nn.Linear(20, 6), nn.Linear(6, FEATURES))
    optimizer = run.wrap(build(kind, model), model, shard=shard)
    name = kind.__name__
    if hasattr(optimizer, "train"):
        optimizer.train()
    for step in range(STEPS):

        def closure(step=step):
            with torch.enable_grad():
                optimizer.zero_grad()
                loss = run.loss(model, step)
                loss.backward(create_graph=name in WITH_HESSIANS)
            return (None, loss) if name == "GSAM" else loss

        if hasattr(optimizer, "fused_backward"):
            optimizer.fused_backward(run.loss(model, step), 0.01)
        elif name in WITH_CLOSURES or name.endswith("Closure"):
            closure()
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    if hasattr(optimizer, "eval"):
        optimizer.eval()
    return model.state_dict()


def outcome(kind, expected, shard):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            weights = train(kind, Run(distributed=True, ranks=[hvd.rank()]), shard)
        except ValueError as error:
            if not str(error).startswith(kind.__name__):
                raise
            return "refused"
    torch.testing.assert_close(
        weights, expected, rtol=1e-5, atol=1e-6, msg=lambda text: f"{kind.__name__}, {shard=}: {text}"
    )
    told = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert all(text.startswith(f"{kind.__name__} cannot be sharded") for text in told), (kind, told)
    return "unsharded" if told else "right"


def sweep():
    outcomes = {}
    # DeMo and DistributedMuon insist on a group of torch.distributed. Each rank gives them one of its own.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with torch.compiler.set_stance("force_eager"):
            for kind in optimizer_classes():
                expected = train(kind, Run(distributed=False, ranks=[0, 1]), shard=False)
                outcomes[kind.__name__] = outcome(kind, expected, False), outcome(kind, expected, True)
    finally:
        dist.destroy_process_group()
    return outcomes


@pytest.mark.timeout(420)
def test_each_is_right_or_refused_by_name(job):
    outcomes, of_rank_1 = job.run(sweep, environment={"GLOO_SOCKET_IFNAME": "lo"}, time_limit=300)
    assert outcomes == of_rank_1
    assert [name for name, (plain, _) in outcomes.items() if plain != "right"] == ["AdaLOMO", "LOMO"]
    sharded = {name: result for name, (_, result) in outcomes.items()}
    assert {sharded[name] for name in ("AdaBelief", "Lion", "Muon", "SOAP", "LARS")} == {"right"}
    assert {sharded[name] for name in ("Prodigy", "Kron", "AdaHessian", "AdamWScheduleFree")} == {"unsharded"}
    assert {sharded[name] for name in ("Lookahead", "SAM", "BSAM")} == {"refused"}
    assert list(sharded.values()).count("right") >= 95
