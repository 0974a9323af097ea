"""`hvdcpp.keras` under Horovod's other name for it, where `DistributedOptimizer` has another signature."""

from __future__ import annotations

from typing import Any

from hvdcpp import keras as _keras
from hvdcpp._core import Average, ProcessSet, global_process_set
from hvdcpp._core.compression import Compressor, NoneCompressor
from hvdcpp.keras import *  # noqa: F403

__all__ = _keras.__all__


def DistributedOptimizer(  # type: ignore[no-redef]
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Make `optimizer` data-parallel, in place, and return it. See `hvdcpp.keras.DistributedOptimizer`."""
    return _keras.DistributedOptimizer(**locals())
