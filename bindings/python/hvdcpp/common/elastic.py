"""The elastic states that need no framework."""

from hvdcpp._elastic.state import ObjectState, State

__all__ = ["ObjectState", "State"]
