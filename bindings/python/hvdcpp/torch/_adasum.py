"""Where Adasum is defined."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from hvdcpp._process_sets import ProcessSet
from hvdcpp._runtime import id_of, session


def check_adasum(process_set: ProcessSet, tensors: Sequence[Tensor]) -> None:
    """Refuses what Horovod does: in an uneven tree, some ranks would count for more than others."""
    job = session()
    if id_of(process_set) != 0:
        raise NotImplementedError("Adasum does not support non-global process sets. Use op=Average there.")
    count, units = job.size, "ranks"
    if count & (count - 1):
        raise NotImplementedError(
            f"Running Adasum with non-power of 2 {units} is not supported, and this job has {count}. "
            f"Use op=Average, or {1 << (count.bit_length() - 1)} {units}."
        )
