"""The GPUs that tools/test-gpu has found, and which of them a rank uses. This imports no framework."""

from __future__ import annotations

import os

# As CUDA_VISIBLE_DEVICES names them. It is empty in any other run.
IDS = [each for each in os.environ.get("HVDCPP_TEST_GPUS", "").split(",") if each]


def place(rank: int, size: int, gpus: int) -> int:
    """The number of the rank's GPU, if there are that many `gpus`."""
    if gpus < size:
        # NCCL lets ranks share a GPU only if it takes them for hosts, which then talk over loopback.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return rank % gpus


def hide_other_gpus() -> None:
    """For a rank whose framework would take all GPUs. It must come before that framework's import."""
    if IDS:
        rank, size = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])
        os.environ["CUDA_VISIBLE_DEVICES"] = IDS[place(rank, size, len(IDS))]
