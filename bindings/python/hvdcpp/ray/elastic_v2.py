"""Horovod's other module for `RayHostDiscovery`."""

from hvdcpp.ray._discovery import RayHostDiscovery

__all__ = ["RayHostDiscovery"]
