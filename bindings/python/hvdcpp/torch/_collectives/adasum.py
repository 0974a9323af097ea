"""Where Adasum is defined."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from hvdcpp._core import ProcessSet, id_of, is_homogeneous, nccl_built
from hvdcpp._core.session import session


def check_adasum(process_set: ProcessSet, tensors: Sequence[Tensor]) -> None:
    """Refuses what Horovod does: in an uneven tree, some ranks would count for more than others."""
    job = session()
    if id_of(process_set) != 0:
        raise NotImplementedError("Adasum does not support non-global process sets. Use op=Average there.")
    count, units = job.size, "ranks"
    if any(tensor.is_cuda for tensor in tensors) and nccl_built():
        # The ranks of each host are averaged first.
        if not is_homogeneous():
            raise NotImplementedError(
                "Running GPU Adasum on a heterogeneous cluster is not supported. Start equally many ranks on "
                "every host, or use op=Average."
            )
        count, units = job.cross_size, "hosts"
    if count & (count - 1):
        raise NotImplementedError(
            f"Running Adasum with non-power of 2 {units} is not supported, and this job has {count}. "
            f"Use op=Average, or {1 << (count.bit_length() - 1)} {units}."
        )
