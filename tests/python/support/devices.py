"""Where the ranks of a test keep their tensors. HVDCPP_TEST_DEVICE chooses for a whole run."""

from __future__ import annotations

import os

KIND = os.environ.get("HVDCPP_TEST_DEVICE", "cpu")
# Under the emulation, torch's tensors stay on the CPU and only the runtime takes them for CUDA tensors.
DEVICE = "cuda" if KIND == "cuda" else "cpu"


def prepare(rank: int, size: int) -> None:
    """Make this process's new tensors of that kind."""
    if KIND == "emulated":
        from support import emulation

        emulation.install(gpu=rank)
    if KIND == "cuda":
        import torch

        gpus = torch.cuda.device_count()
        if gpus < size:
            # NCCL lets ranks share a GPU only if it takes them for hosts, which then talk over loopback.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank % gpus)
        torch.set_default_device("cuda")
