"""How each library runs a case. Arguments are prepared beforehand, so only the library's call is timed."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

import hvdcpp.torch as hvd
from hvdcpp._bench.cases import Case

OUR_BACKEND = "hvdcpp-dist"  # hvdcpp, called through torch.distributed.

# A call, and the tensor that it fills; None if it returns its result.
Prepared = tuple[Callable[[], Any], "Tensor | None"]


class Library(Protocol):
    def prepare(self, case: Case, source: Tensor, in_place: bool) -> Prepared:
        """If the library cannot run the case, this or the call raises on every rank before data moves."""


def _output_for(case: Case, source: Tensor, in_place: bool) -> Tensor:
    return source if in_place else case.placed(source.new_zeros(case.output_count))


def _after_copy(call: Callable[[], Any], source: Tensor, output: Tensor) -> Callable[[], Any]:
    """The out-of-place form of a call that only works in place."""

    def copy_and_call() -> None:
        output.copy_(source)
        call()

    return call if output is source else copy_and_call


class Hvdcpp:
    def prepare(self, case: Case, source: Tensor, in_place: bool) -> Prepared:
        if case.collective == "sendrecv":
            return self._sendrecv(case, source)
        arguments: dict[str, object] = {"name": case.collective}
        if case.op is not None:
            ops = {"sum": hvd.Sum, "prod": hvd.Product, "max": hvd.Max, "min": hvd.Min, "avg": hvd.Average}
            arguments["op"] = ops[case.op]
        if case.root is not None:
            arguments["root_rank"] = case.root
        function = getattr(hvd, f"{case.collective}_" if in_place else case.collective)
        return partial(function, source, **arguments), None

    def _sendrecv(self, case: Case, source: Tensor) -> Prepared:
        output = _output_for(case, source, in_place=False)
        to_rank, from_rank = case.neighbors_of(hvd.rank())

        def exchange() -> None:
            sending = hvd.send_async(source, to_rank)
            hvd.recv(output, from_rank)
            hvd.synchronize(sending)

        return exchange, output


class TorchDistributed:
    """A backend of torch.distributed: Gloo, NCCL or ours."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def prepare(self, case: Case, source: Tensor, in_place: bool) -> Prepared:
        output = _output_for(case, source, in_place)
        if case.collective == "sendrecv":
            return self._sendrecv(case, source, output), output
        arguments: dict[str, Any] = {"group": self._group}
        if case.op is not None:
            arguments["op"] = getattr(dist.ReduceOp, "PRODUCT" if case.op == "prod" else case.op.upper())
        if case.collective == "allreduce":
            return _after_copy(partial(dist.all_reduce, output, **arguments), source, output), output
        if case.collective == "broadcast":
            call = partial(dist.broadcast, output, case.root, **arguments)
            return _after_copy(call, source, output) if hvd.rank() == case.root else call, output
        # torch has renamed these functions, so the newest name is tried first.
        names = {
            "allgather": ["all_gather_single", "all_gather_into_tensor"],
            "reducescatter": ["reduce_scatter_single", "reduce_scatter_tensor"],
            "alltoall": ["all_to_all_single"],
        }
        function = next(getattr(dist, name) for name in names[case.collective] if hasattr(dist, name))
        return partial(function, output, source, **arguments), output

    def _sendrecv(self, case: Case, source: Tensor, output: Tensor) -> Callable[[], None]:
        to_rank, from_rank = case.neighbors_of(hvd.rank())
        # NCCL would deadlock on a ring of separate calls.
        batch = [
            dist.P2POp(dist.isend, source, to_rank, self._group),
            dist.P2POp(dist.irecv, output, from_rank, self._group),
        ]

        def exchange() -> None:
            for work in dist.batch_isend_irecv(batch):
                work.wait()

        return exchange


class Mpi:
    def __init__(self, mpi: Any, communicator: Any) -> None:
        """`mpi` is the module mpi4py.MPI."""
        self._mpi = mpi
        self._communicator = communicator

    def prepare(self, case: Case, source: Tensor, in_place: bool) -> Prepared:
        mpi, communicator = self._mpi, self._communicator
        if case.op == "avg":
            raise NotImplementedError("it has no average")
        if case.op is not None and case.dtype.itemsize == 2:
            raise NotImplementedError("it does not reduce 16-bit floats")
        output = _output_for(case, source, in_place)
        sent, received = mpi.IN_PLACE if in_place else self._message(source), self._message(output)
        if case.collective == "broadcast":
            call = partial(communicator.Bcast, received, case.root)
            return _after_copy(call, source, output) if hvd.rank() == case.root else call, output
        if case.collective == "sendrecv":
            to_rank, from_rank = case.neighbors_of(hvd.rank())
            return partial(communicator.Sendrecv, sent, to_rank, 0, received, from_rank), output
        function = {
            "allreduce": communicator.Allreduce,
            "allgather": communicator.Allgather,
            "reducescatter": communicator.Reduce_scatter_block,
            "alltoall": communicator.Alltoall,
        }[case.collective]
        ops = [] if case.op is None else [getattr(mpi, case.op.upper())]
        return partial(function, sent, received, *ops), output

    def _message(self, tensor: Tensor) -> list[object]:
        """A plain buffer, which mpi4py reads many times faster than a tensor. It does not own the memory."""
        names = {torch.float: "FLOAT", torch.double: "DOUBLE", torch.uint8: "UINT8_T"}
        datatype = getattr(self._mpi, names.get(tensor.dtype, f"INT{8 * tensor.itemsize}_T"))
        return [(ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), datatype]


class _CclId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 4096),)


class OneCcl:
    """oneCCL's C API, called directly."""

    # In the order of its enums. hvdbench has no unsigned type wider than 8 bits.
    _TYPES = ("int8", "uint8", "int32", None, "int64", None, "half", "float", "double", "bfloat16")
    _OPS = ("sum", "prod", "max", "min")

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.onecclGetErrorString.restype = ctypes.c_char_p
        self._communicator = ctypes.c_void_p()

    def new_id(self) -> bytes:
        identifier = _CclId()
        self._call("GetUniqueId", ctypes.byref(identifier))
        return bytes(identifier)

    def connect(self, identifier: bytes) -> None:
        place = ctypes.c_size_t(hvd.size()), _CclId.from_buffer_copy(identifier), hvd.rank()
        self._call("CommInitRank", ctypes.byref(self._communicator), *place)

    def prepare(self, case: Case, source: Tensor, in_place: bool) -> Prepared:
        if case.op == "avg":
            raise NotImplementedError("it has no average on the CPU")
        if case.collective == "sendrecv":
            raise NotImplementedError("its sends block, so a ring of them could hang")
        output = _output_for(case, source, in_place)
        name = {
            "allreduce": "AllReduce",
            "allgather": "AllGather",
            "broadcast": "Broadcast",
            "reducescatter": "ReduceScatter",
            "alltoall": "AllToAll",
        }[case.collective]
        buffers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (source, output)]
        arguments = [ctypes.c_size_t(case.count), self._TYPES.index(case.datatype)]
        if case.op is not None:
            arguments.append(self._OPS.index(case.op))
        if case.root is not None:
            arguments.append(case.root)
        return partial(self._call, name, *buffers, *arguments, self._communicator, None), output

    def _call(self, name: str, *arguments: object) -> None:
        if result := getattr(self._library, f"oneccl{name}")(*arguments):
            raise RuntimeError(f"oneccl{name} failed: {self._library.onecclGetErrorString(result).decode()}")
