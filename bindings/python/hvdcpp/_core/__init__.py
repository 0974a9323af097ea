"""What every adapter shares: the session, process sets, handles, collectives and objects.

Nothing here imports a framework. An adapter subclasses `collectives.Collectives` for its kind of array.
"""

from hvdcpp._core.capabilities import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from hvdcpp._core.collectives import check_adasum
from hvdcpp._core.flags import any_rank
from hvdcpp._core.handles import poll, synchronize
from hvdcpp._core.lifecycle import init, on_shutdown, shutdown
from hvdcpp._core.objects import allgather_object, broadcast_object
from hvdcpp._core.ops import Adasum, Average, BitwiseAnd, BitwiseOr, BitwiseXor, Max, Min, Product, Sum
from hvdcpp._core.process_sets import (
    ProcessSet,
    add_process_set,
    barrier,
    global_process_set,
    id_of,
    remove_process_set,
)
from hvdcpp._core.session import (
    cross_rank,
    cross_size,
    is_homogeneous,
    is_initialized,
    join,
    local_rank,
    local_size,
    rank,
    size,
    start_timeline,
    stop_timeline,
)
from hvdcpp._native import HorovodInternalError, HorovodTimeoutError

__all__ = [
    "Adasum",
    "Average",
    "BitwiseAnd",
    "BitwiseOr",
    "BitwiseXor",
    "HorovodInternalError",
    "HorovodTimeoutError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather_object",
    "any_rank",
    "barrier",
    "broadcast_object",
    "ccl_built",
    "check_adasum",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "id_of",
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
    "on_shutdown",
    "poll",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]
