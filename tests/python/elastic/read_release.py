"""Checks all that `make.py` stored in the folder that it is given. Run it on two ranks, on that state."""

import pickle
import pkgutil
import sys
from pathlib import Path

import torch
from quick_start import skip_dynamo
from torch import nn

import hvdcpp.torch as hvd
from hvdcpp.common.exceptions import HostsUpdatedInterrupt


def check_model(model):
    assert type(model[1]) is hvd.SyncBatchNorm
    assert {value for parameter in model.parameters() for value in parameter.flatten().tolist()} == {0.25}


def check_momenta(state, expected=1.5):
    momenta = [entry["momentum_buffer"].flatten().tolist() for entry in state["state"].values()]
    assert momenta == [[expected] * count for count in (4, 2, 2, 2)]


def check_objects(found):
    model = found["model"]
    check_model(model)
    assert (type(model.pair), model.pair.ranks) == (hvd.ProcessSet, [1])
    assert model.everyone is hvd.global_process_set
    assert model.reduce is hvd.allreduce
    # Rank 0's batch is all zeros and rank 1's all ones, so only their joint statistics give this.
    normalized = model[1](torch.full((2, 2), float(hvd.rank())))
    assert normalized.shape == (2, 2)
    assert (normalized - hvd.rank() / 2).abs().max() <= 1e-4

    for name, momentum in [("optimizer", 1.5), ("sharded", 1.5), ("adasum", 1)]:
        assert type(found[name]) is torch.optim.SGD
        check_momenta(found[name].state_dict(), momentum)
    check_momenta(found["sharded_state"])

    found["sampler"].reset()
    assert list(found["sampler"]) == [[0, 1], [3, 5]][hvd.rank()]
    assert list(found["evaluation"]) == [[0, 2, 4], [1, 3]][hvd.rank()]
    if hvd.rank() == 1:
        assert found["average"].compute() == 3

    none, fp16, bf16 = found["compressors"]
    assert (none, fp16, type(bf16)) == (hvd.Compression.none, hvd.Compression.fp16, hvd.Compression.bf16)
    assert found["decompress"](*fp16.compress(torch.ones(1))).dtype == torch.float32
    assert type(found["interrupt"]) is HostsUpdatedInterrupt


def check_pickles(folder):
    names = pickle.loads((folder / "names.pickle").read_bytes())
    for name, pickled in names.items():
        loaded, expected = pickle.loads(pickled), pkgutil.resolve_name(name)
        # These have since gained an argument there, and the release's pickles name the ones without it.
        is_extended = name.startswith("hvdcpp.common.util:") and name.endswith("_built")
        assert loaded == (getattr(hvd, expected.__name__) if is_extended else expected), name

    methods = pickle.loads((folder / "methods.pickle").read_bytes())
    assert [method.__name__ for method in methods] == ["zero_grad", "zero_grad", "state_dict"]
    for method in methods:
        check_momenta(method.__self__.state_dict())

    with torch.serialization.safe_globals([hvd.ProcessSet, hvd.Compression.fp16, hvd.Compression.bf16]):
        pair, fp16, bf16, weights = torch.load(folder / "weights_only.pt", weights_only=True)
    assert (pair.ranks, weights.tolist()) == ([1], [1, 1])
    assert (fp16, type(bf16)) == (hvd.Compression.fp16, hvd.Compression.bf16)

    found = torch.load(folder / "objects.pt", weights_only=False)
    check_objects(found)
    for state in found["states"]:
        state.epoch = None
        state.restore()
        state.sync()
        assert state.epoch == 3
    check_model(state.model)
    check_momenta(state.optimizer.state_dict())


class OwnState(hvd.elastic.State):
    def save(self):
        self.kept = list(self.restored)

    def restore(self):
        self.restored = self.kept

    def sync(self):
        pass


def check_commit():
    model = nn.Sequential(nn.Linear(2, 2), hvd.SyncBatchNorm(2))
    sharded = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.5, momentum=0.9), shard=True)
    first = hvd.elastic.TorchState(model, sharded, objects=None, nested=None, array=None)
    states = [first, hvd.elastic.ObjectState(local=None), OwnState()]
    for state in states:
        hvd.elastic.run(lambda _: None)(state)

    check_model(model)
    sharded.consolidate_state_dict()
    check_momenta(sharded.state_dict())
    check_objects(vars(first.objects))
    pair, function = pickle.loads(first.nested)
    assert (pair.ranks, function) == ([1], hvd.broadcast_object)
    assert first.array.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert states[1].local.everyone is hvd.global_process_set
    assert states[1].local.compression is hvd.Compression.bf16
    assert states[2].restored == [hvd.allgather, hvd.size]

    first.nested = None  # These are only bytes to a commit, so they would keep the release's names.
    for state in states:
        state.commit(wait=True)


if __name__ == "__main__":
    skip_dynamo()
    hvd.init()
    hvd.add_process_set([1])
    check_pickles(Path(sys.argv[1]))
    check_commit()
    print("all is there")
