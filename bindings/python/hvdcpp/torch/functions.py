"""The collectives on state and objects, where Horovod's scripts look for them."""

from hvdcpp._core import allgather_object, broadcast_object
from hvdcpp.torch._state import broadcast_optimizer_state, broadcast_parameters

__all__ = ["allgather_object", "broadcast_object", "broadcast_optimizer_state", "broadcast_parameters"]
