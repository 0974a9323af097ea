"""Collectives on an emulated GPU with no framework, for jobs of their own. torch takes seconds to import."""

import ctypes
import os
from pathlib import Path

import numpy as np

import hvdcpp.numpy as hvd
from hvdcpp._core.buffers import collectives

FOLDER = Path(__file__).resolve().parents[3] / "build" / "emulator"
_DLPACK_CUDA = 2

_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Gpu:
    """The GPU with this rank's number, which holds one float. All work is in its default stream."""

    def __init__(self):
        self._index = hvd.rank()
        self._cuda = ctypes.CDLL(str(FOLDER / "libcuda.so.1"))
        self._nccl = ctypes.CDLL(os.environ["HVDCPP_NCCL_LIBRARY"])
        context, self._memory = ctypes.c_void_p(), ctypes.c_void_p()
        self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), self._index)
        self._cuda.cuCtxPushCurrent_v2(context)
        self._cuda.cuMemAlloc_v2(ctypes.byref(self._memory), ctypes.c_size_t(4))
        self._host = ctypes.c_float()

    def tensor(self):
        array = np.ctypeslib.as_array((ctypes.c_float * 1).from_address(self._memory.value))
        capsule = array.__dlpack__()
        # The device's type and number follow the address in a DLPack tensor.
        (ctypes.c_int32 * 2).from_address(_address_of(capsule, b"dltensor") + 8)[:] = (
            _DLPACK_CUDA,
            self._index,
        )
        return capsule

    def queue_sum(self, value, **options):
        self._host.value = value
        self._cuda.cuMemcpyHtoDAsync_v2(self._memory, ctypes.byref(self._host), ctypes.c_size_t(4), None)
        collectives.allreduce_(self.tensor(), op=hvd.Sum, **options)

    def item(self):
        """Waits for the stream, and cannot be interrupted."""
        self._cuda.cuMemcpyDtoHAsync_v2(ctypes.byref(self._host), self._memory, ctypes.c_size_t(4), None)
        self._cuda.cuStreamSynchronize(None)
        return self._host.value

    def sum(self, value, **options):
        self.queue_sum(value, **options)
        return self.item()

    def keep_busy(self, seconds):
        self._cuda.cuLaunchHostFunc(None, ctypes.CDLL(None).usleep, ctypes.c_void_p(int(seconds * 1e6)))

    def hang(self, outlasts_abort=False):
        """From now on, its communicators move no data."""
        self._nccl.hang_nccl(self._index, outlasts_abort)
