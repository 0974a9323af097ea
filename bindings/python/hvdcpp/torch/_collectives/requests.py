"""Hands tensors to the runtime, and keeps the handles of asynchronous calls."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.utils.dlpack import to_dlpack

from hvdcpp import _native
from hvdcpp._core import ProcessSet, id_of, on_shutdown
from hvdcpp._core.session import session
from hvdcpp.torch._collectives.adasum import check_adasum

Average, Sum, Adasum, Min, Max, Product = range(6)

# The form of a call, as flags: whether it waits, writes into its inputs, and yields one tensor, not a list.
ASYNC, WAIT, IN_PLACE, SINGLE = 0, 1, 2, 4

# Turns what the runtime hands back into the caller's result.
Finish = Callable[[list[Any]], Any]

_FLOAT8 = frozenset(
    dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype) and dtype.is_floating_point
    if dtype.itemsize == 1
)  # fmt: skip

# In elements. torch faults such a result in afresh for every call, while the runtime reuses its blocks.
_LARGE_RESULT = 1 << 16

# What the public function calls for a capsule, after checks that take as long again.
from_dlpack = _adopt_capsule = torch._C._from_dlpack

_handles: dict[int, tuple[_native.Pending, Finish]] = {}
_handle_numbers = itertools.count(1)
on_shutdown(_handles.clear)


def _current_stream(gpu: int) -> int:
    stream: int = torch.cuda.current_stream(gpu).cuda_stream
    return stream


# Every gradient's hook asks for it, and the private function is many times quicker.
_native.set_stream_source(getattr(torch._C, "_cuda_getCurrentRawStream", _current_stream))


def resolved(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it is a conjugate or negative view: DLPack would drop that bit in silence."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"expected a tensor, not {type(tensor).__name__}. Use torch.as_tensor().")
    if tensor.is_conj() or tensor.is_neg():
        return tensor.detach().resolve_conj().resolve_neg()
    return tensor


def _mark_each_written(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            increment_version(tensor)


def _quickest_way_to_mark() -> Callable[[Sequence[Tensor]], None]:
    """Newer versions of torch do the same in one native call."""
    try:
        with torch.inference_mode():
            torch._C._increment_version([torch.empty(0, device="cpu")])
    except (AttributeError, TypeError, RuntimeError):
        return _mark_each_written
    return torch._C._increment_version


# Autograd does not see a write through a pointer.
mark_written = _quickest_way_to_mark()


def result_like(tensor: Tensor) -> Tensor:
    is_large = type(tensor) is Tensor and tensor.numel() >= _LARGE_RESULT and tensor.is_cpu
    if is_large and tensor.layout == torch.strided and tensor.is_contiguous() and tensor.dtype not in _FLOAT8:
        return _adopt_capsule(_native.allocate_like([_export(tensor, _native.BROADCAST)]))
    return torch.empty_like(tensor)


def _export(tensor: Tensor, kind: int) -> Any:
    if tensor.dtype in _FLOAT8:
        if kind in (_native.ALLREDUCE, _native.REDUCESCATTER):
            raise ValueError(f"{tensor.dtype} cannot be reduced. Cast it to a wider dtype.")
        tensor = tensor.detach().view(torch.uint8)
    try:
        return to_dlpack(tensor)
    except (RuntimeError, BufferError, ValueError) as error:
        if tensor.layout != torch.strided:
            raise ValueError(
                f"this collective takes dense tensors, not {tensor.layout}. Use sparse_allreduce_async(), or "
                "call to_dense() first."
            ) from None
        raise ValueError(
            f"cannot send a {tensor.dtype} tensor on {tensor.device}. Cast it or move it to the CPU."
        ) from error


def submit(
    form: int,
    finish: Finish,
    kind: int,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor] | None,
    name: str | None,
    process_set: ProcessSet,
    op: int = Sum,
    prescale: float = 1.0,
    postscale: float = 1.0,
    root: int = 0,
    splits: Sequence[int] | None = None,
    tolerates_join: bool = False,
) -> Any:
    """Starts a collective on resolved tensors. Returns its result if the form waits, else a handle."""
    if not (name is None or isinstance(name, str)):
        raise ValueError(f"name must be a string or None, not {name!r}.")
    outcome = session().submit(
        bool(form & WAIT),
        kind,
        [_export(tensor, kind) for tensor in inputs],
        None if outputs is None else [_export(tensor, kind) for tensor in outputs],
        name or "",
        id_of(process_set),
        op,
        prescale,
        postscale,
        root,
        splits,
        tolerates_join,
    )
    return finish(outcome) if form & WAIT else handle_for(outcome, finish)


def handle_for(pending: _native.Pending, finish: Finish) -> int:
    handle = next(_handle_numbers)
    _handles[handle] = (pending, finish)
    return handle


def submit_overwriting(
    form: int,
    kind: int,
    tensors: Iterable[Tensor],
    name: str | None,
    process_set: ProcessSet,
    op: int = Sum,
    prescale: float = 1.0,
    postscale: float = 1.0,
    root: int = 0,
) -> Any:
    """Starts a collective whose results have its inputs' shapes."""
    originals = list(tensors)
    inputs = [resolved(tensor) for tensor in originals]
    if op == Adasum:
        check_adasum(process_set, inputs)
    outputs = None if form & IN_PLACE else [result_like(tensor) for tensor in inputs]

    def finish(_: list[Any]) -> Tensor | list[Tensor]:
        if outputs is not None:
            return outputs[0] if form & SINGLE else outputs
        for original, written in zip(originals, inputs):
            if written is not original:
                original.detach().copy_(written)
            else:
                mark_written((original,))
        return originals[0] if form & SINGLE else originals

    return submit(form, finish, kind, inputs, outputs, name, process_set, op, prescale, postscale, root)


def adopt(capsule: Any, dtype: torch.dtype) -> Tensor:
    """A tensor that the runtime made."""
    tensor = from_dlpack(capsule)
    if tensor.is_cuda:
        # The runtime frees its memory on the current stream. Only torch's own can be used on others safely.
        tensor = tensor.clone()
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def poll(handle: int) -> bool:
    """Whether `synchronize` would return at once. Never blocks."""
    entry = _handles.get(handle)
    return entry is None or entry[0].poll()


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous call and return its result; None if the handle is unknown or spent.

    With CUDA tensors the current stream waits for the GPU's work, and the host does not.
    """
    entry = _handles.get(handle)
    if entry is None:
        return None
    pending, finish = entry
    try:
        results = pending.wait()
    except (_native.HorovodInternalError, ValueError):
        # An interrupt leaves the handle, so that the caller can wait again.
        _handles.pop(handle, None)
        raise
    return None if _handles.pop(handle, None) is None else finish(results)
