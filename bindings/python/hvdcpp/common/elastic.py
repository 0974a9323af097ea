"""The elastic states that need no framework."""

from hvdcpp._elastic import ObjectState, State

__all__ = ["ObjectState", "State"]
