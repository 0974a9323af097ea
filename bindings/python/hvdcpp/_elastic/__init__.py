"""Elastic state, as far as it needs no framework. `_launcher.elastic` is the other side."""

from hvdcpp._elastic.commits import HostsUpdatedInterrupt
from hvdcpp._elastic.state import ObjectState, State, run

__all__ = ["HostsUpdatedInterrupt", "ObjectState", "State", "run"]
