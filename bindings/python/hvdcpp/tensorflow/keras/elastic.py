"""`hvdcpp.keras.elastic`, under Horovod's other name for it."""

from hvdcpp.keras.elastic import *  # noqa: F403
