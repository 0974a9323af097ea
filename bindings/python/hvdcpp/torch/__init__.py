"""Data-parallel training for PyTorch, with Horovod's API: `import hvdcpp.torch as hvd`."""

try:
    import torch as _torch
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "hvdcpp.torch needs PyTorch 2.4 or later. Install it with: pip install torch", name="torch"
    ) from None

if _torch.__version__ < "2.4.0.dev0":
    raise ImportError(
        f"hvdcpp.torch needs PyTorch 2.4 or later, not {_torch.__version__}. Run: pip install --upgrade torch"
    )

from hvdcpp import _moved
from hvdcpp._core import (
    Adasum,
    Average,
    BitwiseAnd,
    BitwiseOr,
    BitwiseXor,
    HorovodInternalError,
    HorovodTimeoutError,
    Max,
    Min,
    Product,
    Sum,
    allgather_object,
    any_rank,
    barrier,
    broadcast_object,
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    init,
    is_homogeneous,
    is_initialized,
    join,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    poll,
    rank,
    rocm_built,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
    synchronize,
)
from hvdcpp._core.collectives import publish as _publish
from hvdcpp.common.process_sets import ProcessSet, add_process_set, global_process_set, remove_process_set
from hvdcpp.torch import _compat, _distributed, _local_batch_norm_check
from hvdcpp.torch._collectives.differentiable import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)
from hvdcpp.torch._collectives.in_place import allreduce_, broadcast_, grouped_allreduce_
from hvdcpp.torch._collectives.rooted import gather, reduce, scatter
from hvdcpp.torch._collectives.sparse import sparse_allreduce_async
from hvdcpp.torch._collectives.tensors import collectives as _tensors
from hvdcpp.torch._compile import frames as _frames
from hvdcpp.torch._distributed.on_job import init_process_group
from hvdcpp.torch._evaluation import EvaluationSampler, WeightedAverage
from hvdcpp.torch._optimizer.wrap import DistributedOptimizer
from hvdcpp.torch._optimizer.wrapped import WrappedOptimizer
from hvdcpp.torch._sampler import DistributedSampler
from hvdcpp.torch._sharding.shares import merge_state_dict_shares
from hvdcpp.torch._state import broadcast_optimizer_state, broadcast_parameters
from hvdcpp.torch._sync_batch_norm import SyncBatchNorm
from hvdcpp.torch.compression import Compression

# These forms have no gradient, so they are the same for every framework.
allgather_async = _publish(_tensors.allgather_async, __name__)
allreduce_async = _publish(_tensors.allreduce_async, __name__)
allreduce_async_ = _publish(_tensors.allreduce_async_, __name__)
alltoall_async = _publish(_tensors.alltoall_async, __name__)
broadcast_async = _publish(_tensors.broadcast_async, __name__)
broadcast_async_ = _publish(_tensors.broadcast_async_, __name__)
gather_async = _publish(_tensors.gather_async, __name__)
grouped_allgather_async = _publish(_tensors.grouped_allgather_async, __name__)
grouped_allreduce_async = _publish(_tensors.grouped_allreduce_async, __name__)
grouped_allreduce_async_ = _publish(_tensors.grouped_allreduce_async_, __name__)
grouped_reducescatter_async = _publish(_tensors.grouped_reducescatter_async, __name__)
recv = _publish(_tensors.recv, __name__)
recv_async = _publish(_tensors.recv_async, __name__)
reduce_ = _publish(_tensors.reduce_, __name__)
reduce_async = _publish(_tensors.reduce_async, __name__)
reduce_async_ = _publish(_tensors.reduce_async_, __name__)
reducescatter_async = _publish(_tensors.reducescatter_async, __name__)
scatter_async = _publish(_tensors.scatter_async, __name__)
send = _publish(_tensors.send, __name__)
send_async = _publish(_tensors.send_async, __name__)

# Early versions of Horovod had the class here, and libraries still look for it.
_DistributedOptimizer = WrappedOptimizer

__all__ = [
    "Adasum",
    "Average",
    "BitwiseAnd",
    "BitwiseOr",
    "BitwiseXor",
    "Compression",
    "DistributedOptimizer",
    "DistributedSampler",
    "EvaluationSampler",
    "HorovodInternalError",
    "HorovodTimeoutError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "SyncBatchNorm",
    "WeightedAverage",
    "WrappedOptimizer",
    "add_process_set",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "any_rank",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "gather",
    "gather_async",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "init_process_group",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "merge_state_dict_shares",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "rank",
    "recv",
    "recv_async",
    "reduce",
    "reduce_",
    "reduce_async",
    "reduce_async_",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "rocm_built",
    "scatter",
    "scatter_async",
    "send",
    "send_async",
    "shutdown",
    "size",
    "sparse_allreduce_async",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]

# Last, because mpi_ops takes its names from here. Scripts reach these as attributes, with no import.
from hvdcpp.torch import elastic, functions, mpi_ops, optimizer, sync_batch_norm  # noqa: E402, F401

# An op is pickled as a call of `int`.
_compat.allow_in_checkpoints([*_moved.data_classes(), (int, "builtins.int")])
_local_batch_norm_check.install()
_distributed.register()
_frames.hide_training_code()
_frames.hide_eager_calls()
