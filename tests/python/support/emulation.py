"""Controls of the emulated GPU, for a process under tests/cuda/with-emulation."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

_ROOT = Path(__file__).resolve().parents[3]
FOLDER = _ROOT / "build" / "emulator"
WITH_EMULATION = _ROOT / "tests" / "cuda" / "with-emulation"
# kHost in tests/cuda/emulator/control.h.
_HOST_TRACE = 8


def queue_host_function(function: object, argument: int = 0) -> None:
    """Have the current stream call a C function."""
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    assert ctypes.CDLL(None).cudaLaunchHostFunc(stream, function, ctypes.c_void_p(argument)) == 0


def work_of(action: Callable[[], object]) -> Counter[str]:
    """Counts the launches, waits, new threads and sleeps of `action`, by the trace's names without sizes."""
    take = ctypes.CDLL(None).take_trace_lines
    take.restype = ctypes.c_char_p
    traces = torch.cuda.current_device(), _HOST_TRACE
    for earlier in traces:
        take(earlier)
    action()
    return Counter(line.rstrip(" 0123456789") for each in traces for line in take(each).decode().splitlines())


def host_waits(work: Counter[str]) -> int:
    return sum(count for name, count in work.items() if name.endswith("Synchronize"))


@contextlib.contextmanager
def stalled_stream() -> Iterator[torch.cuda.Stream]:
    """Make a side stream current that runs nothing before the block's end, where its work is awaited.

    In the block only plain copies can be queued on it, since other operators would wait for it.
    """
    stream, go_on = torch.cuda.Stream(), threading.Event()
    stall = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: go_on.wait(60))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        queue_host_function(stall)
        try:
            yield stream
        finally:
            go_on.set()
            stream.synchronize()
