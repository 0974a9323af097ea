"""The collectives on torch tensors. The rest of the adapter takes what it needs from here."""

from hvdcpp._core import (
    Adasum,
    Average,
    Max,
    Min,
    Product,
    Sum,
    allgather_object,
    broadcast_object,
    synchronize,
)
from hvdcpp._core.compression import compressed
from hvdcpp._native import ASYNC, IN_PLACE, WAIT, WAIT_NEXT
from hvdcpp.torch._collectives.differentiable import allreduce, alltoall
from hvdcpp.torch._collectives.large_objects import broadcast_large_object
from hvdcpp.torch._collectives.sparse import sparse_allreduce_async
from hvdcpp.torch._collectives.tensors import collectives, kernel_form, resolved, submit
from hvdcpp.torch.compression import Compression, Compressor

allreduce_ = collectives.allreduce_
broadcast_ = collectives.broadcast_
check_adasum = collectives.check_adasum
grouped_allreduce_ = collectives.grouped_allreduce_

__all__ = [
    "ASYNC",
    "IN_PLACE",
    "WAIT",
    "WAIT_NEXT",
    "Adasum",
    "Average",
    "Compression",
    "Compressor",
    "Max",
    "Min",
    "Product",
    "Sum",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "alltoall",
    "broadcast_",
    "broadcast_large_object",
    "broadcast_object",
    "check_adasum",
    "compressed",
    "grouped_allreduce_",
    "kernel_form",
    "resolved",
    "sparse_allreduce_async",
    "submit",
    "synchronize",
]
