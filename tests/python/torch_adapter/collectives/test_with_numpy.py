"""hvdcpp.torch beside hvdcpp.numpy, in one process and on different ranks."""

import copy
import inspect
import pickle

import numpy as np
import torch

import hvdcpp.numpy as hvd_numpy
import hvdcpp.torch as hvd
from support.job import on_ranks

TORCH_ONLY = {
    "DistributedOptimizer",
    "DistributedSampler",
    "EvaluationSampler",
    "SyncBatchNorm",
    "WeightedAverage",
    "WrappedOptimizer",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "init_process_group",
    "merge_state_dict_shares",
    "sparse_allreduce_async",
}


def test_both_have_the_same_names_and_arguments():
    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [
            (p.name, p.default) for p in parameters if p.name != "gradient_op"
        ]  # Arrays have no gradient.

    assert set(hvd_numpy.__all__) == set(hvd.__all__) - TORCH_ONLY
    for name in hvd_numpy.__all__:
        if inspect.isroutine(function := getattr(hvd_numpy, name)):
            assert arguments(function) == arguments(getattr(hvd, name)), name


def test_compressors_and_collectives_can_be_pickled():
    compressors = [hvd.Compression, hvd.Compression.none, hvd.Compression.fp16, hvd.Compression.bf16]
    compressors.append(hvd.Compression.int8)
    data = pickle.dumps(compressors)
    assert b"._" not in data
    assert pickle.loads(data) == compressors
    for function in (hvd.allreduce, hvd.allreduce_, hvd_numpy.allreduce):
        assert pickle.loads(pickle.dumps(function)) == copy.deepcopy(function) == function


@on_ranks
def test_they_share_the_runtime_and_the_handles():
    of_array = hvd_numpy.allreduce_async(np.ones(2), op=hvd.Sum)
    of_tensor = hvd.allreduce_async(torch.ones(2), op=hvd.Sum)
    array, tensor = hvd.synchronize(of_array), hvd_numpy.synchronize(of_tensor)
    assert (type(array), type(tensor)) == (np.ndarray, torch.Tensor)
    assert array.tolist() == tensor.tolist() == [hvd.size()] * 2


@on_ranks
def test_a_numpy_rank_works_with_torch_ranks():
    own, make = (hvd_numpy, np.asarray) if hvd.rank() == 0 else (hvd, torch.from_numpy)
    rank, size = hvd.rank(), hvd.size()
    for dtype in ("uint8", "int64", "float16", "float32", "complex64"):
        values = make(np.full((size, 2), rank + 1, dtype))
        total = size * (size + 1) // 2
        assert own.allreduce(values, op=hvd.Sum).tolist() == [[total] * 2] * size
        assert own.reducescatter(values, op=hvd.Sum).tolist() == [[total] * 2]
        assert own.broadcast(values, 0).tolist() == [[1, 1]] * size
        assert own.allgather(values[:1]).tolist() == [[r + 1] * 2 for r in range(size)]
        assert own.alltoall(values).tolist() == [[r + 1] * 2 for r in range(size)]
