"""A training script in which everything is random, and which has itself killed as `plan.json` says.

Each start takes the next entry of the plan: at which step, on which rank and how to fail.
"""

import hashlib
import importlib
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import torch
from quick_start import skip_dynamo
from torch import nn
from torch.utils.data import DataLoader

import hvdcpp.torch as hvd
from hvdcpp.torch import elastic

SAMPLES, BATCH, EPOCHS = int(os.environ.get("SAMPLES", 45)), 3, 3
DEVICE = os.environ.get("DEVICE", "cpu")


def next_event():
    with open("starts", "a") as starts:
        print(hvd.size(), file=starts)
    plan = json.loads(Path("plan.json").read_text()) if Path("plan.json").exists() else []
    start = len(Path("starts").read_text().split()) - 1
    return plan[start] if start < len(plan) else None


def cause(how):
    if how == "raise":
        raise ZeroDivisionError
    if how == "kill the rank":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "kill hvdrun":
        os.kill(int(Path("hvdrun.pid").read_text()), signal.SIGKILL)
    else:
        subprocess.run(how, shell=True, check=True)
    time.sleep(0 if how.startswith("echo") else 100)


def build(**options):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(hvd.rank())
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).to(DEVICE)
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.01), **options)
    return elastic.TorchState(
        model,
        optimizer,
        schedule=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        sampler=elastic.ElasticSampler(range(SAMPLES)),
        noise=np.random.default_rng(hvd.rank()),
        epoch=0,
        step=0,
        used=[],
    )


@elastic.run
def train(state, event):
    batches = DataLoader(range(SAMPLES), BATCH, sampler=state.sampler)
    while state.epoch < EPOCHS:
        state.sampler.set_epoch(state.epoch)
        for index, samples in enumerate(batches):
            inputs = (
                torch.randn(5, 4, device=DEVICE) * random.random() + np.random.normal() + state.noise.random()
            )
            state.optimizer.zero_grad()
            (state.model(inputs) - samples.sum() / 100).square().mean().backward()
            state.optimizer.step()
            state.schedule.step()
            state.sampler.record_batch(index, BATCH)
            state.used += [[state.epoch, sample] for sample in hvd.allgather(samples).tolist()]
            state.step += 1
            if state.step % 2 == 0:
                state.commit(wait=state.step % 4 == 0)
            if event and state.step == event["step"]:
                if hvd.rank() == event["rank"]:
                    cause(event["how"])
                while event["how"].startswith("echo"):
                    state.check_host_updates()
                    time.sleep(0.02)
        state.epoch += 1


def digest(state):
    """Of all that this rank has, its generators included."""
    state.optimizer.consolidate_state_dict()
    moments = [value for entry in state.optimizer.state_dict()["state"].values() for value in entry.values()]
    tensors = [*state.model.state_dict().values(), *moments, torch.rand(1, device=DEVICE)]
    numbers = [
        *(tensor.tolist() for tensor in tensors),
        random.random(),
        np.random.random(),
        state.noise.random(),
    ]
    return hashlib.sha256(repr(numbers).encode()).hexdigest()


def main():
    skip_dynamo()
    hvd.init()
    if DEVICE == "cuda":
        importlib.import_module("support.devices").prepare(hvd.rank(), hvd.size())
        torch.set_default_device(None)
    event = hvd.broadcast_object(next_event() if hvd.rank() == 0 else None)
    kinds = {
        "plain": {},
        "shard": {"shard": True},
        "adasum": {"op": hvd.Adasum},
        "int8": {"compression": hvd.Compression.int8, "shard": True},
    }
    digests = {}
    for kind in os.environ.get("KINDS", "plain").split():
        state = build(**kinds[kind])
        train(state, event if event and event.get("kind", kind) == kind else None)
        digests[kind] = hvd.allgather_object(digest(state))
    if hvd.rank() == 0:
        Path("result.json").write_text(json.dumps({"digests": digests, "used": state.used}))


if __name__ == "__main__":
    main()
