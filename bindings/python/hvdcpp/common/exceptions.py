"""The exceptions that a training loop may catch."""

from hvdcpp._elastic.commits import HostsUpdatedInterrupt
from hvdcpp._native import HorovodInternalError

__all__ = ["HorovodInternalError", "HostsUpdatedInterrupt"]
