"""What a rank can ask about the Spark task that it runs in."""

from __future__ import annotations

import os

__all__ = ["get_available_devices"]

_GPUS_VARIABLE = "HVDCPP_SPARK_GPUS"


def get_available_devices() -> list[str]:
    """Return the addresses of the GPUs that Spark has assigned to this rank's task, as strings."""
    return [address for address in os.environ.get(_GPUS_VARIABLE, "").split(",") if address]
