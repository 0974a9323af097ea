"""Divides parameters among ranks, and finds those that must stay together."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import torch
from torch import Tensor

# Past this multiple of an equal share, a better division is looked for.
_TOLERATED_LOAD = 1.02
_MOST_TRADES = 64


def size_of(parameter: Tensor) -> int:
    return parameter.numel() * parameter.element_size()


def divide(sizes: Sequence[int], loads: Sequence[int]) -> list[int]:
    """A member for each size, so that their `loads` end up as equal as may be. The same on every rank."""
    totals = list(loads)
    shares: list[list[int]] = [[] for _ in loads]
    lightest = sorted((load, member) for member, load in enumerate(loads))
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        member = lightest[0][1]
        shares[member].append(item)
        totals[member] += sizes[item]
        heapq.heapreplace(lightest, (totals[member], member))
    # Placing the largest first can leave a load a third above the optimum, so members then trade.
    for _ in range(_MOST_TRADES):
        if max(totals) * len(totals) <= _TOLERATED_LOAD * sum(totals) or not _trade(sizes, shares, totals):
            break
    owners = {item: member for member, share in enumerate(shares) for item in share}
    return [owners[item] for item in range(len(sizes))]


def _trade(sizes: Sequence[int], shares: list[list[int]], totals: list[int]) -> bool:
    """Makes the swap or gift that relieves the heaviest member most. False if none does."""
    giver = totals.index(max(totals))
    offers = {sizes[item]: item for item in shares[giver]}
    best, trade = totals[giver], None
    for taker, share in enumerate(shares):
        returns: dict[int, int | None] = {0: None, **{sizes[item]: item for item in share}}
        for offered_size, offered in offers.items():
            for returned_size, returned in returns.items():
                moved = offered_size - returned_size
                heavier = max(totals[giver] - moved, totals[taker] + moved)
                if heavier < best:
                    best, trade = heavier, (taker, offered, returned)
    if trade is None:
        return False
    taker, offered, returned = trade
    for item, source, target in ((offered, giver, taker), (returned, taker, giver)):
        if item is not None:
            shares[source].remove(item)
            shares[target].append(item)
            totals[source] -= sizes[item]
            totals[target] += sizes[item]
    return True


def alias_groups(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Groups tensors whose memory may overlap, as after `a.data = b.data`. All ranks get one order."""
    leaders = list(range(len(tensors)))
    spans = sorted((*span, index) for index, span in enumerate(map(_span, tensors)) if span is not None)
    leader = reach = 0
    for start, end, index in spans:
        if start >= reach:
            leader = index
        leaders[index], reach = leader, max(reach, end)
    groups: dict[int, list[Tensor]] = {}
    for leader, tensor in zip(leaders, tensors):
        groups.setdefault(leader, []).append(tensor)
    return list(groups.values())


def _span(tensor: Tensor) -> tuple[int, int] | None:
    if tensor.layout != torch.strided or tensor.numel() == 0 or not (start := tensor.data_ptr()):
        return None
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return start, start + (last + 1) * tensor.element_size()
