"""What the framework-neutral core needs to know about torch: its array functions, streams and threads."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, empty_like
from torch.utils.dlpack import to_dlpack

from hvdcpp import _native
from hvdcpp._core import call_sites
from hvdcpp._core.collectives import Collectives, has_repeats
from hvdcpp.torch import _compat
from hvdcpp.torch._collectives.holds import TensorHold
from hvdcpp.torch._collectives.numbers import tensor_of_number
from hvdcpp.torch.compression import BF16Compressor, Compressor, FP16Compressor, Int8Compressor

_FLOAT8 = frozenset(
    dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype) and dtype.is_floating_point
    if dtype.itemsize == 1
)  # fmt: skip
_COMPLEX_OR_FLOAT8 = _FLOAT8 | {torch.complex32, torch.complex64, torch.complex128}

# A result of this many elements or more gets its memory from the runtime, which reuses its blocks. torch
# would take fresh pages from the system for every call.
_LARGE_RESULT = 1 << 16

_EXCHANGE_API = getattr(Tensor, "__dlpack_c_exchange_api__", None)

from_dlpack = _compat.from_dlpack

_native.set_stream_source(_compat.current_stream)
_native.add_helper_threads(_compat.AUTOGRAD_THREAD_PREFIX)
call_sites.skip_package(torch)
if _compat.tensors_from_handles is not None:
    _compat.call_with_cuda(lambda: _native.use_torch_allocator(torch.cuda.OutOfMemoryError))


def kernel_form(compression: Compressor) -> int:
    """How the runtime's kernels do this compressor's work (16 bits only on a GPU); AS_IS if they cannot."""
    for compressor, form in (
        (FP16Compressor, _native.AS_FLOAT16),
        (BF16Compressor, _native.AS_BFLOAT16),
        (Int8Compressor, _native.AS_INT8),
    ):
        if compression is compressor or type(compression) is compressor:
            return form
    return _native.AS_IS


def resolved(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it is a conjugate or negative view: DLPack would drop that bit in silence."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"expected a tensor, not {type(tensor).__name__}. Use torch.as_tensor().")
    if tensor.is_conj() or tensor.is_neg():
        return tensor.detach().resolve_conj().resolve_neg()
    return tensor


def _refusal(tensor: Tensor) -> ValueError:
    if tensor.layout != torch.strided:
        return ValueError(
            f"this collective takes dense tensors, not {tensor.layout}. Use sparse_allreduce_async(), or "
            "call to_dense() first."
        )
    return ValueError(
        f"cannot send a {tensor.dtype} tensor on {tensor.device}. Cast it or move it to the CPU."
    )


def _adopt_on_gpu(capsule: Any) -> Tensor:
    """A result with a storage of torch's own, since `record_stream` ignores any other in silence."""
    block = _native.take_torch_block(capsule)
    if block is None or _compat.tensors_from_handles is None:
        return from_dlpack(capsule).clone()
    handle, stream = block
    storage = _compat.tensors_from_handles([handle])[0].untyped_storage()
    tensor = from_dlpack(capsule)
    tensor.set_(storage, 0, tensor.shape, tensor.stride())
    if _compat.current_stream(tensor.get_device()) != stream:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor


class TensorCollectives(Collectives[Tensor]):
    """The collectives on torch tensors, without autograd. The base class documents these methods."""

    direct_access = _EXCHANGE_API and (Tensor, _EXCHANGE_API, Tensor.is_neg)

    @staticmethod
    def export(array: Tensor, reduces: bool) -> Any:
        if not isinstance(array, Tensor) or array.is_neg():
            return None
        if array.dtype in _COMPLEX_OR_FLOAT8:
            if array.is_conj():
                return None
            if array.dtype in _FLOAT8:
                if reduces:
                    raise ValueError(f"{array.dtype} cannot be reduced. Cast it to a wider dtype.")
                array = array.detach().view(torch.uint8)
        try:
            return to_dlpack(array)
        except (RuntimeError, BufferError, ValueError) as error:
            raise _refusal(array) from (error if array.layout == torch.strided else None)

    @staticmethod
    def convert(given: Any, in_place: bool, op: int | None, is_scaled: bool) -> Tensor:
        return (
            resolved(given) if isinstance(given, Tensor) else tensor_of_number(given, in_place, op, is_scaled)
        )

    @staticmethod
    def move_beside(converted: Tensor, other: Tensor) -> Tensor:
        return converted.to(other.device, non_blocking=True)

    @staticmethod
    def allocate(like: Tensor) -> tuple[Tensor, Any]:
        if like.dtype in _FLOAT8:
            result = empty_like(like)
            return result, to_dlpack(result.view(torch.uint8))
        if type(like) is Tensor and like.numel() >= _LARGE_RESULT and like.is_cpu and like.is_contiguous():
            result = from_dlpack(_native.allocate_like(to_dlpack(like)))
        else:
            result = empty_like(like)
        return result, to_dlpack(result)

    @staticmethod
    def adopt(memory: Any, like: Tensor) -> Tensor:
        tensor = _adopt_on_gpu(memory) if like.is_cuda else from_dlpack(memory)
        return tensor.view(like.dtype) if like.dtype in _FLOAT8 else tensor

    @staticmethod
    def check_output(output: Any, like: Any) -> None:
        if not isinstance(output, Tensor):
            raise ValueError(f"cannot write a result into this {type(output).__name__}. Pass a tensor.")
        if output.layout != torch.strided:
            raise _refusal(output)
        if output.grad_fn is not None and torch.is_grad_enabled():
            raise ValueError(
                "cannot write a result into a tensor that autograd has computed, since backward() would give "
                "the gradient of its old values. Pass tensor.detach(), or call this under torch.no_grad()."
            )
        # The runtime cannot tell these apart: it sees every float8 as uint8.
        if isinstance(like, Tensor) and output.dtype != like.dtype:
            raise ValueError(f"out is {output.dtype}, but the result is {like.dtype}. Pass one that fits.")
        if not output.is_contiguous() and has_repeats(output.shape, output.stride()):
            raise ValueError(
                "cannot write a result into an expanded tensor, whose elements share memory. Pass a clone()."
            )

    mark_written = staticmethod(_compat.mark_written)

    @staticmethod
    def copy_back(given: Tensor, converted: Tensor) -> None:
        given.detach().copy_(converted)

    @staticmethod
    def restore(given: Any, result: Tensor) -> Any:
        return result if isinstance(given, Tensor) else result.item()

    @staticmethod
    def hold(array: Tensor, in_place: bool) -> TensorHold | None:
        return TensorHold(array, in_place) if array.numel() else None

    def describe(self, array: Tensor) -> str:
        return f"{array.dtype} {list(array.shape)} on {array.device}"

    def is_on_gpu(self, array: object) -> bool:
        return isinstance(array, Tensor) and array.is_cuda

    def splits_to_list(self, splits: Any) -> list[int]:
        if not isinstance(splits, Tensor):
            return Collectives.splits_to_list(self, splits)
        if splits.dtype != torch.int32 or splits.dim() != 1:
            raise ValueError(
                f"splits must be a list or a 1-D int32 tensor, not {splits.dim()}-D {splits.dtype}."
            )
        return splits.tolist()

    def splits_from_list(self, counts: list[int], splits: object) -> Tensor:
        device = splits.device if isinstance(splits, Tensor) else "cpu"
        return torch.tensor(counts, dtype=torch.int32, device=device)


collectives = TensorCollectives()
submit = collectives.submit
