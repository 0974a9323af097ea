"""The collectives on variables and objects, where Horovod's scripts look for them."""

from hvdcpp.tensorflow._objects import allgather_object, broadcast_object, broadcast_object_fn
from hvdcpp.tensorflow._variables import broadcast_variables

__all__ = ["allgather_object", "broadcast_object", "broadcast_object_fn", "broadcast_variables"]
