from hvdcpp._launcher.base.hosts import merge_local_names

__all__ = ["merge_local_names"]
