"""The collectives, queries and process sets, where Horovod's scripts look for them."""

from hvdcpp.tensorflow import *  # noqa: F403
