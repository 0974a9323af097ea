"""Where the ranks of a test keep their tensors. HVDCPP_TEST_DEVICE chooses for a whole run."""

from __future__ import annotations

import ctypes
import os

KIND = os.environ.get("HVDCPP_TEST_DEVICE", "cpu")
DEVICE = "cpu" if KIND == "cpu" else "cuda"


def prepare(rank: int, size: int) -> None:
    """Make this process's new tensors of that kind."""
    if DEVICE == "cuda":
        import torch

        gpus = torch.cuda.device_count()
        if gpus < size:
            # NCCL lets ranks share a GPU only if it takes them for hosts, which then talk over loopback.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank % gpus)
        torch.set_default_device("cuda")
    if KIND == "emulated":
        from support import batch_norm_kernels

        batch_norm_kernels.install()


def keep_busy(seconds: float) -> None:
    """Occupy the current CUDA stream for about that long."""
    import torch

    from support import emulation

    if KIND == "emulated":
        emulation.queue_host_function(ctypes.CDLL(None).usleep, int(seconds * 1e6))
    else:
        torch.cuda._sleep(int(seconds * 2e9))
