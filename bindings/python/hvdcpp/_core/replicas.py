"""The replica check, for an optimizer whose steps run in Python and that has no gradient reducer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hvdcpp import _native
from hvdcpp._core.process_sets import ProcessSet, global_process_set, id_of


def compare_weights(
    name: str, weights: Sequence[Any], labels: Sequence[str], process_set: ProcessSet = global_process_set
) -> None:
    """Every member calls this before each update, with DLPack capsules or buffers of dense weights.

    They are read only now and then, and not in the first step of a `name`. If they differ, it raises
    HorovodInternalError or warns, as HVDCPP_CHECK_REPLICAS says.
    """
    _native.compare_weights(name, weights, labels, id_of(process_set))
