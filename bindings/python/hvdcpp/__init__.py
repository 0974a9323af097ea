"""Data-parallel training with Horovod's API. Import the adapter of your framework, such as `hvdcpp.torch`."""

from typing import TYPE_CHECKING

from hvdcpp import _moved  # noqa: F401  Loading an old pickle may be what first imports hvdcpp.
from hvdcpp._as_horovod import as_horovod

__all__ = ["as_horovod", "run"]
__version__ = "0.2.0"

if TYPE_CHECKING:
    from hvdcpp.runner import run
else:

    def __getattr__(name: str) -> object:
        # hvdrun's agents import this package too, and must start quickly.
        if name != "run":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from hvdcpp.runner import run

        return run
