"""`DistributedOptimizer(shard=True)`: each rank keeps and updates a part of the optimizer's state."""
