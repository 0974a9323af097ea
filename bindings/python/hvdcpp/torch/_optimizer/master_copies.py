"""Tells master copies from parameters that have really been replaced.

Mixed-precision code puts copies of the weights into the optimizer's groups. Autograd goes on writing the
gradients of the originals, so those must still be reduced.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvdcpp._core import ProcessSet
from hvdcpp.torch._collectives import Max, allreduce_

Groups = Sequence[Sequence[Tensor]]


class Replacement(NamedTuple):
    """Parameters of one group that have given way to others with as many elements."""

    originals: list[Tensor]
    copies: list[Tensor]


def _size(parameters: Sequence[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _candidates(old: Groups, new: Groups, ended: Sequence[Replacement]) -> list[Replacement]:
    """`ended` are master copies that have left the groups, perhaps for fresh ones."""
    before, now = ({parameter for group in groups for parameter in group} for groups in (old, new))
    found = []
    for old_group, new_group in zip(old, new):
        dropped = [parameter for parameter in old_group if parameter not in now]
        added = [parameter for parameter in new_group if parameter not in before]
        if dropped and added and _size(dropped) == _size(added):
            behind = (earlier.originals for earlier in ended if earlier.copies[0] is dropped[0])
            found.append(Replacement([p for p in next(behind, dropped) if p not in now], added))
    return found


def find_master_copies(
    old: Groups,
    new: Groups,
    known: Sequence[Replacement],
    reached: Collection[Tensor] | None,
    written: Collection[Tensor],
    process_set: ProcessSet,
) -> list[Replacement]:
    """All members call it together.

    `reached` has the leaves of the pass that is beginning, if one is. `written` has the parameters that this
    pass, or a local one before it, reaches.
    """
    now = {parameter for group in new for parameter in group}
    kept = [earlier for earlier in known if now.issuperset(earlier.copies)]
    candidates = _candidates(old, new, [earlier for earlier in known if not now.issuperset(earlier.copies)])
    if not candidates:
        return kept
    if reached is None:
        # A copy that no pass has reached can have a gradient only if the user gave it one.
        uses_originals = any(copy.grad is not None for each in candidates for copy in each.copies)
    else:
        uses_originals = any(original in reached for each in candidates for original in each.originals)
    uses_copies = [any(copy in written for copy in each.copies) for each in candidates]
    # Ranks may differ in what their passes reach, and must come to one answer.
    flags = torch.tensor([uses_originals, *uses_copies], device="cpu")
    allreduce_(flags, name="hvdcpp.master_copies", op=Max, process_set=process_set)
    uses_originals, *uses_copies = flags.tolist()
    return kept + [each for each, is_used in zip(candidates, uses_copies) if uses_originals and not is_used]
