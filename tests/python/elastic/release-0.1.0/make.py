"""Wrote the other files of this folder, with hvdcpp 0.1.0, Python 3.11 and torch 2.16. In an empty directory:

    hvdrun -np 2 --state-dir state make.py

Nothing that it stores holds bytecode, which only one version of Python could read.
"""

import importlib
import pickle
import types
from pathlib import Path

import cloudpickle
import numpy as np
import torch
from torch import nn

import hvdcpp.torch as hvd
from hvdcpp.common.exceptions import HostsUpdatedInterrupt

PUBLIC_MODULES = [
    "hvdcpp",
    "hvdcpp.common.elastic",
    "hvdcpp.common.exceptions",
    "hvdcpp.common.process_sets",
    "hvdcpp.common.util",
    "hvdcpp.runner",
    "hvdcpp.runner.util.threads",
    "hvdcpp.torch",
    "hvdcpp.torch.compression",
    "hvdcpp.torch.elastic",
    "hvdcpp.torch.elastic.state",
]


def pickled_names():
    """A pickle of each public name, under "module:name"."""
    modules = map(importlib.import_module, PUBLIC_MODULES)
    return {f"{m.__name__}:{name}": pickle.dumps(getattr(m, name)) for m in modules for name in m.__all__}


def stepped(**options):
    """Its gradients average to 1.5 in every element."""
    model = nn.Sequential(nn.Linear(2, 2), hvd.SyncBatchNorm(2))
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.5, momentum=0.9), **options)
    (sum(parameter.sum() for parameter in model.parameters()) * (hvd.rank() + 1)).backward()
    optimizer.step()
    optimizer.consolidate_state_dict()
    return model, optimizer


def objects(pair):
    model, optimizer = stepped(compression=hvd.Compression.fp16)
    model.pair, model.everyone, model.reduce = pair, hvd.global_process_set, hvd.allreduce
    _, sharded = stepped(shard=True)
    sampler = hvd.elastic.ElasticSampler(range(8), seed=7)
    sampler.record_batch(0, 2)
    average = hvd.WeightedAverage("loss", pair)
    average.update(3.0, weight=2)
    return {
        "model": model,
        "optimizer": optimizer,
        "sharded": sharded,
        "sharded_state": sharded.state_dict(),
        "adasum": stepped(op=hvd.Adasum)[1],
        "sampler": sampler,
        "evaluation": hvd.EvaluationSampler(range(5)),
        "average": average,
        "compressors": [hvd.Compression.none, hvd.Compression.fp16, hvd.Compression.bf16()],
        "decompress": hvd.Compression.fp16.decompress,
        "interrupt": HostsUpdatedInterrupt(),
    }


def whole_states():
    model, optimizer = stepped()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    sampler = hvd.elastic.ElasticSampler(range(8))
    return [
        hvd.elastic.ObjectState(hvd.broadcast_object, hvd.rank, epoch=3),
        hvd.elastic.TorchState(model, optimizer, schedule=schedule, sampler=sampler, epoch=3),
    ]


def local_class():
    """Only cloudpickle can store it."""
    return type("Local", (), {"everyone": hvd.global_process_set, "compression": hvd.Compression.bf16})


class OwnState(hvd.elastic.State):
    def save(self):
        self.kept = [hvd.allgather, hvd.size]

    def restore(self):
        pass

    def sync(self):
        pass


@hvd.elastic.run
def commit(state):
    state.commit(wait=True)


def main():
    hvd.init()
    pair = hvd.add_process_set([1])
    everything = objects(pair)
    states = whole_states()
    model, sharded = stepped(shard=True)
    if hvd.rank() == 0:
        Path("names.pickle").write_bytes(pickle.dumps(pickled_names()))
        Path("process_sets.pickle").write_bytes(pickle.dumps([pair, hvd.global_process_set, hvd.rank]))
        Path("methods.pickle").write_bytes(
            cloudpickle.dumps(
                [o.zero_grad for o in (everything["optimizer"], sharded)] + [sharded.state_dict]
            )
        )
        torch.save({**everything, "states": states}, "objects.pt")
        torch.save([pair, hvd.Compression.fp16, hvd.Compression.bf16(), torch.ones(2)], "weights_only.pt")
    commit(
        hvd.elastic.TorchState(
            model,
            sharded,
            objects=types.SimpleNamespace(**everything),
            nested=pickle.dumps([pair, hvd.broadcast_object]),
            array=np.arange(6).reshape(2, 3),
        )
    )
    commit(hvd.elastic.ObjectState(hvd.broadcast_object, hvd.rank, local=local_class()))
    commit(OwnState(hvd.broadcast_object, hvd.rank))


if __name__ == "__main__":
    main()
