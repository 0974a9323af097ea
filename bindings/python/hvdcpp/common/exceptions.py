"""The exceptions that a training loop may catch."""

from __future__ import annotations

from hvdcpp._elastic.commits import HostsUpdatedInterrupt
from hvdcpp._native import HorovodInternalError, HorovodTimeoutError

__all__ = [
    "HorovodInternalError",
    "HorovodTimeoutError",
    "HorovodVersionMismatchError",
    "HostsUpdatedInterrupt",
    "get_version_mismatch_message",
]


def get_version_mismatch_message(name: str, version: str, installed_version: str | None) -> str:
    """The text of a `HorovodVersionMismatchError`."""
    return f"This was built for {name} {installed_version}, but runs with {version}. Build it again."


class HorovodVersionMismatchError(ImportError):
    """For programs that catch it. hvdcpp is compiled against no framework, and never raises it."""

    def __init__(self, name: str, version: str, installed_version: str | None) -> None:
        super().__init__(get_version_mismatch_message(name, version, installed_version), name=name)
        self.version = version
        self.installed_version = installed_version
