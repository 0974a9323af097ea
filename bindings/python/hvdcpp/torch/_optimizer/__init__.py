"""`DistributedOptimizer`: the autograd hooks, and what the wrapper adds to an optimizer's class."""
