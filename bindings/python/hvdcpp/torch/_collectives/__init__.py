"""The collectives on torch tensors. The rest of the adapter takes what it needs from here."""

from hvdcpp.torch._collectives.adasum import check_adasum
from hvdcpp.torch._collectives.allreduce import allreduce, allreduce_, grouped_allreduce_
from hvdcpp.torch._collectives.alltoall import alltoall
from hvdcpp.torch._collectives.broadcast import broadcast_
from hvdcpp.torch._collectives.compression import Compression, Compressor, compressed, kernel_form
from hvdcpp.torch._collectives.large_objects import broadcast_outlined
from hvdcpp.torch._collectives.objects import allgather_object, broadcast_object
from hvdcpp.torch._collectives.requests import (
    ASYNC,
    IN_PLACE,
    WAIT,
    Adasum,
    Average,
    Max,
    Min,
    Product,
    Sum,
    resolved,
    submit_overwriting,
    synchronize,
)
from hvdcpp.torch._collectives.sparse import sparse_allreduce_async

__all__ = [
    "ASYNC",
    "IN_PLACE",
    "WAIT",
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
    "broadcast_object",
    "broadcast_outlined",
    "check_adasum",
    "compressed",
    "grouped_allreduce_",
    "kernel_form",
    "resolved",
    "sparse_allreduce_async",
    "submit_overwriting",
    "synchronize",
]
