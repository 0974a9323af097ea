"""`DistributedOptimizer` and the type of its result, where Horovod's scripts look for them."""

from hvdcpp.torch._optimizer.adasum import AdasumOptimizer as _DistributedAdasumOptimizer
from hvdcpp.torch._optimizer.wrap import DistributedOptimizer
from hvdcpp.torch._optimizer.wrapped import WrappedOptimizer

# Horovod's names for the classes. Libraries import them for annotations and for isinstance().
_DistributedOptimizer = WrappedOptimizer
"""Horovod's name for `WrappedOptimizer`."""

__all__ = ["DistributedOptimizer", "WrappedOptimizer", "_DistributedAdasumOptimizer", "_DistributedOptimizer"]
