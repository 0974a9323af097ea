"""The collectives, queries and process sets, where Horovod's scripts look for them."""

from hvdcpp.torch import *  # noqa: F403
