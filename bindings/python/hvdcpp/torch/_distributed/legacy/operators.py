"""Kernels that bring `torch.ops.c10d` to a group that has no Backend.

C++ takes this way for the methods that it does not let Python override, and so do tensor subclasses.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp
from torch.utils._pytree import tree_leaves

from hvdcpp.torch._distributed.errors import InvalidCallError
from hvdcpp.torch._distributed.work import Work

# Each operator's method in Collectives.
_METHODS = {
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "reduce_": "reduce",
    "broadcast_": "broadcast",
    "allgather_": "allgather",
    "allgather_coalesced_": "allgather_coalesced",
    "_allgather_base_": "all_gather_single",
    "allgather_into_tensor_coalesced_": "all_gather_single_coalesced",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_single_coalesced",
    "gather_": "gather",
    "gather_into_tensor_": "gather_single",
    "scatter_": "scatter",
    "alltoall_": "alltoall",
    "alltoall_base_": "all_to_all_single",
    "barrier": "barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv_anysource",
}
# The arguments after the group that the methods take as they are. The others become options.
_PASSED_ON = ("output_split_sizes", "input_split_sizes", "dst", "src", "tag")
_KEY = torch._C.DispatchKey.BackendSelect

_current = threading.local()


@functools.cache
def install() -> torch.library.Library:
    """The kernels last as long as the result, which the cache holds."""
    library = torch.library.Library("c10d", "IMPL")
    for name, method in _METHODS.items():
        if hasattr(torch.ops.c10d, name):
            kernel = functools.partial(_kernel, getattr(torch.ops.c10d, name).default, method)
            library.impl(name, kernel, _KEY.name, with_keyset=True)
    return library


@contextlib.contextmanager
def reducing_as_in(arguments: Iterable[Any]) -> Iterator[None]:
    """Notes the op among a method's arguments, since the oldest torch cannot read it in a kernel."""
    ops = (getattr(argument, "reduceOp", argument) for argument in arguments)
    op: Any = next((op for op in ops if isinstance(op, (ReduceOp, ReduceOp.RedOpType))), ReduceOp.SUM)
    _current.op = op if type(op) is ReduceOp else ReduceOp(op)
    try:
        yield
    finally:
        _current.op = None


def _unboxed_op(boxed: Any) -> Any:
    if hasattr(ReduceOp, "unbox"):
        return ReduceOp.unbox(boxed)
    if getattr(_current, "op", None) is None:
        raise InvalidCallError(
            f"torch {torch.__version__} does not tell hvdcpp the op of a direct call of torch.ops.c10d. Call "
            "torch.distributed's function instead, or upgrade torch."
        )
    return _current.op


def _kernel(operator: Any, method: str, keys: Any, *args: Any) -> Any:
    schema = operator._schema
    given = dict(zip((argument.name for argument in schema.arguments), args))
    tensors = args[: list(given).index("process_group")]
    group: Any = ProcessGroup.unbox(given["process_group"])
    first = next((leaf for leaf in tree_leaves(tensors) if isinstance(leaf, Tensor)), None)
    if first is None or first.device.type not in getattr(group, "hvdcpp_devices", ()):
        return operator.redispatch(keys.remove(_KEY), *args)

    arguments = [*(() if method == "barrier" else tensors), *(given[n] for n in given if n in _PASSED_ON)]
    if "tag" not in given:
        options = SimpleNamespace(
            reduceOp=_unboxed_op(given["reduce_op"]) if "reduce_op" in given else None,
            rootRank=given.get("root_rank"),
            asyncOp=given.get("async_op", given.get("asyncOp")),
            timeout=timedelta(milliseconds=given.get("timeout", -1)),
        )
        arguments.append(options)
    work = getattr(group.collectives, method)(*arguments)
    if isinstance(work, Work):
        work.hold_for_cpp(waits=1)
    return work.boxed() if len(schema.returns) == 1 else (args[0], work.boxed())
