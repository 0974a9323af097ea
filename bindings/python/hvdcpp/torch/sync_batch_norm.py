"""`SyncBatchNorm`, where Horovod's scripts look for it."""

from hvdcpp.torch._sync_batch_norm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
