from hvdcpp._launcher.base.errors import LaunchError, UsageError, say

__all__ = ["LaunchError", "UsageError", "say"]
