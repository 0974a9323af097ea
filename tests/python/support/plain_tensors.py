"""Tensors made of bytes, for ranks that must start sooner than even numpy can be imported."""

from __future__ import annotations

import ctypes
import math
import struct

from hvdcpp import _core as hvd
from hvdcpp import _native

# The letter of `struct`, and DLPack's type code.
DTYPES = {
    "uint8": ("B", 1),
    "int32": ("i", 0),
    "int64": ("q", 0),
    "float16": ("e", 2),
    "float32": ("f", 2),
    "float64": ("d", 2),
}
OPS = {"sum": 1, "min": 3, "max": 4}
_CAPSULE_NAME = b"dltensor"
_CPU = 1


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("context_and_deleter", ctypes.c_void_p * 2),
    )


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_ManagedTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# The runtime may write into a tensor whose request was given up, and a capsule does not own its memory.
_in_use: set[Matrix] = set()


def pack(dtype: str, values) -> bytes:
    return struct.pack(f"{len(values)}{DTYPES[dtype][0]}", *values)


class Matrix:
    """With a `step` of 2 there is a gap after each element."""

    def __init__(self, dtype: str, columns: int, content: bytes, step: int = 1) -> None:
        width = len(pack(dtype, [0]))
        self._memory = bytearray(step * len(content) + width)
        self._elements = memoryview(self._memory)[:-width].cast("BHIQ"[width.bit_length() - 1])[::step]
        self._elements[:] = memoryview(content).cast(self._elements.format)
        self._managed = _ManagedTensor(
            data=ctypes.addressof(ctypes.c_char.from_buffer(self._memory)),
            device=(_CPU, 0),
            ndim=2,
            code=DTYPES[dtype][1],
            bits=8 * width,
            lanes=1,
            shape=(ctypes.c_int64 * 2)(len(self._elements) // columns, columns),
            strides=(ctypes.c_int64 * 2)(step * columns, step),
        )

    def capsule(self) -> object:
        _in_use.add(self)
        return _new_capsule(ctypes.addressof(self._managed), _CAPSULE_NAME, None)

    def release(self) -> bytes:
        """The content, once the request is done."""
        _in_use.discard(self)
        return self._elements.tobytes()


def content_of(capsule: object) -> bytes:
    """Of a tensor that the runtime made."""
    tensor = _open_capsule(capsule, _CAPSULE_NAME).contents
    size = math.prod(tensor.shape[: tensor.ndim]) * tensor.bits // 8
    return ctypes.string_at(tensor.data, size) if size else b""


def submit(kind, inputs, outputs=None, *, wait=True, name="", set_id=0, op="sum", root=0, splits=None):
    """The capsules that the runtime made, or without `wait` an object whose `wait` returns them."""
    return hvd.session.session().submit(
        wait,
        getattr(_native, kind.upper()),
        [matrix.capsule() for matrix in inputs],
        outputs and [matrix.capsule() for matrix in outputs],
        name,
        set_id,
        OPS[op],
        1.0,
        1.0,
        root,
        splits,
        False,
    )


def total(number: int, name: str = "") -> int:
    """The sum over all ranks."""
    matrix = Matrix("int64", 1, pack("int64", [number]))
    submit("allreduce", [matrix], name=name)
    return struct.unpack("q", matrix.release())[0]
