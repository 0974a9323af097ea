"""`DistributedOptimizer`: the autograd hooks, and what the wrapper adds to an optimizer's class."""

# Pickles of release 0.1.0 name the function here.
from hvdcpp.torch._optimizer.wrap import DistributedOptimizer  # noqa: F401
