"""An embeddable runtime for data-parallel training. The PyTorch API is `hvdcpp.torch`."""

from typing import TYPE_CHECKING

from hvdcpp._as_horovod import as_horovod

__all__ = ["as_horovod", "run"]
__version__ = "0.1.0"

if TYPE_CHECKING:
    from hvdcpp.runner import run
else:

    def __getattr__(name: str) -> object:
        # hvdrun's agents import this package too, and must start quickly.
        if name != "run":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from hvdcpp.runner import run

        return run
