"""How long hvdrun waits for hosts. Many hosts start more slowly, as they share a network and a disk."""

from __future__ import annotations

from typing import NamedTuple

from hvdcpp._launcher.command_line.options import Options
from hvdcpp._settings import SETTINGS

# The runtime has the same two, in core/options.cpp.
_START_SECONDS_PER_HOST = 1
_LONGEST_DEFAULT_START_SECONDS = 600

_PREFLIGHT_SECONDS = 8
_PREFLIGHT_SECONDS_PER_HOST = 0.5
_LONGEST_PREFLIGHT_SECONDS = 24 * 3600  # A wait for a subprocess overflows after 24 days.


class StartLimits(NamedTuple):
    preflight_seconds: float
    start_seconds: float  # From when mpirun starts until every agent has come.


def start_limits(options: Options, host_count: int) -> StartLimits:
    """A start timeout that the user has set holds for both. Raises UsageError."""
    seconds = options.value("start_timeout")
    if options.setting(SETTINGS["start_timeout"].variable):
        return StartLimits(min(seconds, _LONGEST_PREFLIGHT_SECONDS), seconds)
    more_hosts = host_count - 1
    return StartLimits(
        min(_PREFLIGHT_SECONDS + more_hosts * _PREFLIGHT_SECONDS_PER_HOST, _LONGEST_DEFAULT_START_SECONDS),
        min(seconds + more_hosts * _START_SECONDS_PER_HOST, _LONGEST_DEFAULT_START_SECONDS),
    )
