"""`hvdcpp.keras.callbacks`, under Horovod's other name for it."""

from hvdcpp.keras.callbacks import *  # noqa: F403
