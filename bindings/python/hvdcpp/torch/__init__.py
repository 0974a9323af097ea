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

from hvdcpp._core import (
    ProcessSet,
    add_process_set,
    barrier,
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    global_process_set,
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
    rank,
    remove_process_set,
    rocm_built,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)
from hvdcpp._native import HorovodInternalError
from hvdcpp.torch._collectives.allreduce import (
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
)
from hvdcpp.torch._collectives.alltoall import alltoall, alltoall_async
from hvdcpp.torch._collectives.broadcast import broadcast, broadcast_, broadcast_async, broadcast_async_
from hvdcpp.torch._collectives.compression import Compression
from hvdcpp.torch._collectives.gather_scatter import (
    allgather,
    allgather_async,
    grouped_allgather,
    grouped_allgather_async,
    grouped_reducescatter,
    grouped_reducescatter_async,
    reducescatter,
    reducescatter_async,
)
from hvdcpp.torch._collectives.objects import allgather_object, broadcast_object
from hvdcpp.torch._collectives.requests import Adasum, Average, Max, Min, Product, Sum, poll, synchronize
from hvdcpp.torch._collectives.sparse import sparse_allreduce_async
from hvdcpp.torch._evaluation import EvaluationSampler, WeightedAverage
from hvdcpp.torch._optimizer.wrap import DistributedOptimizer
from hvdcpp.torch._state import broadcast_optimizer_state, broadcast_parameters
from hvdcpp.torch._sync_batch_norm import SyncBatchNorm

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "EvaluationSampler",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "SyncBatchNorm",
    "WeightedAverage",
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
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "sparse_allreduce_async",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]

# Last, because mpi_ops takes its names from here. Scripts reach these as attributes, with no import.
from hvdcpp.torch import compression, elastic, functions, mpi_ops, optimizer, sync_batch_norm  # noqa: F401
