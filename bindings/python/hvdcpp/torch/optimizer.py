"""`DistributedOptimizer`, where Horovod's scripts look for it."""

from hvdcpp.torch._optimizer.wrap import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
