"""Passes CPU tensors off as CUDA tensors, so that the adapter's tests run through the whole CUDA path.

The driver and NCCL are those of tests/cuda/emulator. torch computes on the calling thread, which therefore
stands for the default stream: making that stream wait blocks it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.utils import dlpack

from hvdcpp import _native
from hvdcpp.torch._collectives.tensors import collectives

FOLDER = Path(__file__).resolve().parents[3] / "build" / "emulator"
_CPU, _CUDA = 1, 2

pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _device_of(capsule: object) -> ctypes.Array[ctypes.c_int32]:
    """The device's type and number, which follow the address in a DLPack tensor."""
    return (ctypes.c_int32 * 2).from_address(pointer_of(capsule, b"dltensor") + 8)


def driver() -> ctypes.CDLL:
    return ctypes.CDLL(str(FOLDER / "libcuda.so.1"))


@contextlib.contextmanager
def side_stream(gpu: int, is_stalled: bool) -> Iterator[int]:
    """A new stream, whose work is done when the block has ended. A stalled one runs nothing before that."""
    cuda, context, stream = driver(), ctypes.c_void_p(), ctypes.c_void_p()
    go_on = threading.Event()
    stall = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: is_stalled and go_on.wait(60))
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu)
    cuda.cuCtxPushCurrent_v2(context)
    cuda.cuStreamCreateWithPriority(ctypes.byref(stream), 1, 0)
    cuda.cuLaunchHostFunc(stream, stall, None)
    try:
        yield stream.value
    finally:
        go_on.set()
        cuda.cuStreamSynchronize(stream)


def install(gpu: int) -> None:
    def to_dlpack(tensor: Tensor) -> object:
        capsule = dlpack.to_dlpack(tensor)
        _device_of(capsule)[:] = _CUDA, gpu
        return capsule

    def from_dlpack(capsule: object) -> Tensor:
        assert _device_of(capsule)[:] == [_CUDA, gpu]
        _device_of(capsule)[:] = _CPU, 0
        return dlpack.from_dlpack(capsule)

    # torch must have given up looking for a driver before this one is there.
    assert not torch.cuda.is_available(), "the emulation cannot share a process with a real GPU"
    os.environ.update(EMULATED_GPU_IS_HOST="1", HVDCPP_NCCL_LIBRARY=str(FOLDER / "libnccl.so.2"))
    driver()
    _native.set_stream_source(lambda _gpu: 0)
    # Direct access would show the runtime the tensors' true device.
    collectives.direct_access = None
    collectives.__init__()
    for name, module in list(sys.modules.items()):
        for replacement in (to_dlpack, from_dlpack):
            if name.startswith("hvdcpp.") and hasattr(module, replacement.__name__):
                setattr(module, replacement.__name__, replacement)
