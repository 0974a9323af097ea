"""Loops that change what is in their state. `changing_job.py STEPS [LOOP...]` trains each up to that step.

Rank 0 then prints the loops whose weights are those of one process that was never interrupted. The stored
samples were written by this script, so add new loops at the end and change none.
"""

import sys
import types

import torch
from quick_start import skip_dynamo
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import LambdaLR, StepLR

import hvdcpp.torch as hvd


def in_a_list(model, wrap):
    optimizers = [wrap(Adam(layer.parameters(), 0.1)) for layer in model]
    return {"model": model, "optimizers": optimizers}, lambda _: optimizers


def in_other_containers(model, wrap):
    optimizer = wrap(Adam(model.parameters(), 0.1), shard=True)
    parts = types.SimpleNamespace(nets={"main": model}, pair=(optimizer, StepLR(optimizer, 2, 0.5)))
    return {"parts": parts}, lambda _: parts.pair


def assigned_later(model, wrap):
    def prepare(state):
        if state.step == 1:
            state.optimizer = wrap(Adam(model.parameters(), 0.1), shard=True)
            state.schedule = StepLR(state.optimizer, 2, 0.5)
        return [state.optimizer, state.schedule] if state.step else []

    return {"model": model, "optimizer": None, "schedule": None}, prepare


def replaced_by_another_kind(model, wrap):
    def prepare(state):
        if state.step == 2:
            state.optimizer = wrap(Adam(model.parameters(), 0.1))
            state.schedule = StepLR(state.optimizer, 2, 0.5)
        return [state.optimizer, state.schedule]

    optimizer = wrap(SGD(model[1].parameters(), 0.1))
    return {"model": model, "optimizer": optimizer, "schedule": StepLR(optimizer, 1)}, prepare


def with_a_new_module(model, wrap):
    def prepare(state):
        if state.step == 1:
            state.heads.append(nn.Linear(1, 1, dtype=torch.float64))
            nn.init.ones_(state.heads[0].weight), nn.init.ones_(state.heads[0].bias)
            optimizer.add_param_group({"params": state.heads[0].parameters()})
        return [optimizer]

    optimizer = wrap(Adam(model.parameters(), 0.1))
    return {"model": model, "optimizer": optimizer, "heads": []}, prepare


def unfrozen(model, wrap, shard=False):
    def prepare(state):
        if state.step == 2:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.3})
        return [optimizer]

    model[0].requires_grad_(False)
    optimizer = wrap(Adam(model[1].parameters(), 0.1), shard=shard)
    return {"model": model, "optimizer": optimizer}, prepare


def unfrozen_and_sharded(model, wrap):
    return unfrozen(model, wrap, shard=True)


def with_data_outside_a_state_dict(model, wrap):
    """It is not in the stored samples."""

    def prepare(state):
        pace = state.helpers[0]
        pace.count += 1
        pace.total += 0.5
        optimizer.param_groups[0]["lr"] = 0.1 / (pace.count + pace.total.item())
        return [optimizer]

    pace = nn.Module()
    pace.count, pace.total = 0, torch.zeros(())
    optimizer = wrap(SGD(model.parameters(), 0.1))
    return {"model": model, "optimizer": optimizer, "helpers": [pace]}, prepare


def with_another_formula(model, wrap):
    """It is not in the stored samples."""

    def decay(factor):
        return LambdaLR(optimizer, lambda step: factor**step)

    def prepare(state):
        if state.step == 1:
            state.schedule = decay(0.1)
        return [optimizer, state.schedule]

    optimizer = wrap(SGD(model.parameters(), 0.01))
    return {"model": model, "optimizer": optimizer, "schedule": decay(1.0)}, prepare


LOOPS = [
    in_a_list,
    in_other_containers,
    assigned_later,
    replaced_by_another_kind,
    with_a_new_module,
    unfrozen,
    unfrozen_and_sharded,
]


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).double()


def take_step(state, model, prepare, batch):
    steppers = prepare(state)
    whole = nn.Sequential(model, *getattr(state, "heads", ()))
    whole.zero_grad()
    whole(batch).square().mean().backward()
    for stepper in steppers:
        stepper.step()
    state.step += 1


def check(loop, steps):
    data = torch.arange(8.0, dtype=torch.float64).view(4, 2)
    alone = new_model()
    entries, prepare = loop(alone, lambda optimizer, **_: optimizer)
    plain = types.SimpleNamespace(step=0, **entries)
    for _ in range(steps):
        take_step(plain, alone, prepare, data)

    @hvd.elastic.run
    def train(state):
        first_step = state.step
        while state.step < steps:
            take_step(state, model, prepare, data[hvd.rank() :: hvd.size()])
            state.commit()
        return first_step

    model = new_model()
    entries, prepare = loop(model, hvd.DistributedOptimizer)
    first_step = train(hvd.elastic.TorchState(step=0, **entries))
    # torch.testing would import DTensor and SymPy, which doubles a start's time.
    for trained, expected in zip(model.parameters(), alone.parameters()):
        assert torch.allclose(trained, expected, rtol=1e-7, atol=1e-7), loop.__name__
    return f"{loop.__name__} from {first_step}"


if __name__ == "__main__":
    skip_dynamo()
    hvd.init()
    for loop in [globals()[name] for name in sys.argv[2:]] or LOOPS:
        line = check(loop, int(sys.argv[1]))
        if hvd.rank() == 0:
            print(line)
