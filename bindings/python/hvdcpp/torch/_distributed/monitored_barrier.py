"""A barrier in which rank 0 names the ranks that did not come. Its errors keep Gloo's words."""

from __future__ import annotations

from datetime import timedelta

import torch

from hvdcpp._native import RECEIVE, SEND, HorovodInternalError
from hvdcpp.torch._distributed.communicator import Communicator, time_limit

_TAG = 2**31 - 1  # The largest one, which a program is the least likely to use.


def monitored_barrier(communicator: Communicator, timeout: timedelta, wait_all_ranks: bool) -> None:
    if communicator.rank == 0:
        _monitor(communicator, communicator.timeout if timeout.days < 0 else timeout, wait_all_ranks)
        return
    try:
        for kind in (SEND, RECEIVE):
            communicator.send_or_receive(kind, _token(), 0, _TAG, blocks=True)
    except HorovodInternalError as error:
        raise HorovodInternalError(
            f"Rank {communicator.rank} successfully reached monitoredBarrier, but received errors while "
            f"waiting for send/recv from rank 0.\n{error}"
        ) from None


def _token() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


def _monitor(communicator: Communicator, timeout: timedelta, wait_all_ranks: bool) -> None:
    others = range(1, communicator.size)
    if others and not timeout:
        raise HorovodInternalError("Rank 0 timed out in monitoredBarrier after 0 ms. Give it more time.")
    limit = time_limit(timeout)
    arrivals = [communicator.send_or_receive(RECEIVE, _token(), rank, _TAG, False, limit) for rank in others]
    errors = {}
    for rank, arrival in zip(others, arrivals):
        try:
            arrival.wait()
        except HorovodInternalError as error:
            errors[rank] = error
    if errors:
        first = min(errors)
        who = f"Ranks {', '.join(map(str, errors))}" if wait_all_ranks else f"Rank {first}"
        raise HorovodInternalError(
            f"[Rank 0]: {who} failed to pass monitoredBarrier in {limit * 1000:.0f} ms.\n{errors[first]}"
        )
    for release in [communicator.send_or_receive(SEND, _token(), rank, _TAG, False) for rank in others]:
        release.wait()
