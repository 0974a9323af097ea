"""The collectives behind a commit. They travel as tensors, so only a job of several ranks needs torch."""

from __future__ import annotations

from hvdcpp import _core
from hvdcpp._elastic.layout import Bytes
from hvdcpp._elastic.memory import allocate


def rank() -> int:
    return _core.rank() if _core.is_initialized() else 0


def size() -> int:
    return _core.size() if _core.is_initialized() else 1


def broadcast_number(number: int, name: str) -> int:
    """Rank 0's."""
    if size() == 1:
        return number
    import torch

    from hvdcpp.torch._collectives import broadcast_

    return int(broadcast_(torch.tensor([number], device="cpu"), 0, name))


def broadcast_bytes(data: Bytes, name: str) -> Bytes:
    """Rank 0's."""
    length = broadcast_number(len(data), f"{name}.length")
    if rank() != 0:
        data = allocate(length)
    if size() > 1 and length:
        import torch

        from hvdcpp.torch._collectives import broadcast_

        broadcast_(torch.frombuffer(data, dtype=torch.uint8), 0, name)
    return data


def gather_bytes(data: bytearray, name: str) -> list[Bytes]:
    """On rank 0 the data of every rank, which must not be empty. The others get none."""
    if size() == 1:
        return [data]
    import torch

    from hvdcpp.torch._collectives import alltoall

    rows, counts = alltoall(torch.frombuffer(data, dtype=torch.uint8), [len(data)] + [0] * (size() - 1), name)
    if rank() != 0:
        return []
    joined = bytearray(len(rows))
    torch.frombuffer(joined, dtype=torch.uint8).copy_(rows)
    ends = counts.cumsum(0).tolist()
    return [memoryview(joined)[start:end] for start, end in zip([0, *ends], ends)]
