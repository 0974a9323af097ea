"""Ways to tell an elastic job on Ray which hosts it may use."""

from __future__ import annotations

import abc
from collections.abc import Mapping

__all__ = ["FixedHosts", "HostDiscovery"]


class HostDiscovery(abc.ABC):
    """Subclass it to tell an elastic job on Ray which nodes it may use, by their addresses."""

    @abc.abstractmethod
    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """How many ranks may run on each host now. A job asks about once a second."""


class FixedHosts(HostDiscovery):
    """A `HostDiscovery` that answers with `host_slots`, a dict of each host's number of slots."""

    def __init__(self, host_slots: Mapping[str, int]) -> None:
        self.set(host_slots)

    def set(self, host_slots: Mapping[str, int]) -> None:
        """Change the answer."""
        self._host_slots = dict(host_slots)

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        return dict(self._host_slots)
