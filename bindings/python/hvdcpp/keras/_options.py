"""The arguments of `DistributedOptimizer`, checked."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

from hvdcpp._core import Average, ProcessSet, Sum
from hvdcpp._core.compression import Compressor


@dataclass(frozen=True)
class Options:
    name: str
    compression: Compressor
    sparse_as_dense: bool
    gradient_predivide_factor: float
    op: int
    backward_passes_per_step: int
    average_aggregated_gradients: bool
    num_groups: int
    groups: Any
    process_set: ProcessSet
    scale_local_gradients: bool

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise ValueError(f"DistributedOptimizer: {problem}")

    def _problem(self) -> str | None:
        factor, passes = self.gradient_predivide_factor, self.backward_passes_per_step
        if self.op not in (Average, Sum):
            return "op must be hvd.Average or hvd.Sum."
        if not (isinstance(factor, numbers.Real) and 0 < factor < float("inf")):
            return f"gradient_predivide_factor is {factor!r}. Pass a positive number."
        if factor != 1 and self.op != Average:
            return "gradient_predivide_factor needs op=hvd.Average."
        if not _is_count(passes):
            return f"backward_passes_per_step is {passes!r}. Pass an integer of 1 or more."
        if not (self.groups is None or isinstance(self.groups, list) or _is_count(self.groups)):
            return f"groups is {self.groups!r}. Pass a positive integer or a list of lists of variables."
        if not (self.num_groups == 0 or _is_count(self.num_groups)):
            return f"num_groups is {self.num_groups!r}. Pass an integer of 0 or more."
        if not hasattr(self.compression, "compress"):
            return f"compression is {self.compression!r}. Pass one such as hvd.Compression.fp16."
        if not isinstance(self.process_set, ProcessSet):
            return f"process_set is {self.process_set!r}. Pass what hvd.add_process_set() returns."
        return None


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and int(value) > 0
