"""Where the ranks of a test keep their tensors. HVDCPP_TEST_DEVICE chooses for a whole run."""

from __future__ import annotations

import contextlib
import ctypes
import os

from support import gpus

KIND = os.environ.get("HVDCPP_TEST_DEVICE", "cpu")
DEVICE = "cpu" if KIND == "cpu" else "cuda"


def prepare(rank: int, size: int) -> None:
    """Make this process's new tensors of that kind."""
    if DEVICE == "cuda":
        import torch

        torch.cuda.set_device(gpus.place(rank, size, torch.cuda.device_count()))
        torch.set_default_device("cuda")
    if KIND == "emulated":
        from support import batch_norm_kernels

        batch_norm_kernels.install()


def restored() -> contextlib.AbstractContextManager:
    """On leaving, go back to the current GPU, so that no test depends on which tests ran before it."""
    if DEVICE == "cpu":
        return contextlib.nullcontext()
    import torch

    return torch.cuda.device(torch.cuda.current_device())


def keep_busy(seconds: float) -> None:
    """Occupy the current CUDA stream for about that long."""
    import torch

    from support import emulation

    if KIND == "emulated":
        emulation.queue_host_function(ctypes.CDLL(None).usleep, int(seconds * 1e6))
    else:
        torch.cuda._sleep(int(seconds * 2e9))
