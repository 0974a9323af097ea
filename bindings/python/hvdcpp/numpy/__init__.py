"""Collectives on NumPy arrays, with Horovod's API: `import hvdcpp.numpy as hvd`."""

try:
    import numpy  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "numpy":
        raise
    raise ModuleNotFoundError(
        "hvdcpp.numpy needs NumPy. Install it with: pip install numpy", name="numpy"
    ) from None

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
from hvdcpp.numpy import elastic  # noqa: F401
from hvdcpp.numpy._arrays import collectives as _collectives
from hvdcpp.numpy.compression import Compression

allgather = _publish(_collectives.allgather, __name__)
allgather_async = _publish(_collectives.allgather_async, __name__)
allreduce = _publish(_collectives.allreduce, __name__)
allreduce_ = _publish(_collectives.allreduce_, __name__)
allreduce_async = _publish(_collectives.allreduce_async, __name__)
allreduce_async_ = _publish(_collectives.allreduce_async_, __name__)
alltoall = _publish(_collectives.alltoall, __name__)
alltoall_async = _publish(_collectives.alltoall_async, __name__)
broadcast = _publish(_collectives.broadcast, __name__)
broadcast_ = _publish(_collectives.broadcast_, __name__)
broadcast_async = _publish(_collectives.broadcast_async, __name__)
broadcast_async_ = _publish(_collectives.broadcast_async_, __name__)
gather = _publish(_collectives.gather, __name__)
gather_async = _publish(_collectives.gather_async, __name__)
grouped_allgather = _publish(_collectives.grouped_allgather, __name__)
grouped_allgather_async = _publish(_collectives.grouped_allgather_async, __name__)
grouped_allreduce = _publish(_collectives.grouped_allreduce, __name__)
grouped_allreduce_ = _publish(_collectives.grouped_allreduce_, __name__)
grouped_allreduce_async = _publish(_collectives.grouped_allreduce_async, __name__)
grouped_allreduce_async_ = _publish(_collectives.grouped_allreduce_async_, __name__)
grouped_reducescatter = _publish(_collectives.grouped_reducescatter, __name__)
grouped_reducescatter_async = _publish(_collectives.grouped_reducescatter_async, __name__)
recv = _publish(_collectives.recv, __name__)
recv_async = _publish(_collectives.recv_async, __name__)
reduce = _publish(_collectives.reduce, __name__)
reduce_ = _publish(_collectives.reduce_, __name__)
reduce_async = _publish(_collectives.reduce_async, __name__)
reduce_async_ = _publish(_collectives.reduce_async_, __name__)
reducescatter = _publish(_collectives.reducescatter, __name__)
reducescatter_async = _publish(_collectives.reducescatter_async, __name__)
scatter = _publish(_collectives.scatter, __name__)
scatter_async = _publish(_collectives.scatter_async, __name__)
send = _publish(_collectives.send, __name__)
send_async = _publish(_collectives.send_async, __name__)

__all__ = [
    "Adasum",
    "Average",
    "BitwiseAnd",
    "BitwiseOr",
    "BitwiseXor",
    "Compression",
    "HorovodInternalError",
    "HorovodTimeoutError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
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
    "start_timeline",
    "stop_timeline",
    "synchronize",
]
