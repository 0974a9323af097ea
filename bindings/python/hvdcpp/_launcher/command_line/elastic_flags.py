"""The flags of elastic training."""

from __future__ import annotations

from hvdcpp._launcher.command_line import values
from hvdcpp._launcher.command_line.flag import Flag

TIMEOUT_VARIABLE = "HOROVOD_ELASTIC_TIMEOUT"

_LONGEST_COOLDOWN = 3600
_parse_size = values.whole_number(1, 1 << 20)


def _parse_command(text: str) -> str:
    if not text.strip():
        raise ValueError(f"expected a script or a shell command, got {text!r}")
    return text


def _parse_cooldown_range(text: str) -> tuple[float, float]:
    seconds = [values.parse_seconds(word) for word in text.split()]
    if len(seconds) != 2 or not 1 <= seconds[0] <= seconds[1] <= _LONGEST_COOLDOWN:
        raise ValueError(f"expected seconds with 1 <= MIN <= MAX <= {_LONGEST_COOLDOWN}, got {text!r}")
    return seconds[0], seconds[1]


# fmt: off
EVERYDAY_ELASTIC_FLAGS = (
    Flag(("--min-np", "--min-num-proc"), "restart after a failure, on at least N ranks",
         "N", _parse_size, field="elastic.min_size"),
    Flag(("--host-discovery-script",), "follow the hosts that it prints, as HOST:N lines",
         "COMMAND", _parse_command, field="elastic.discovery_script"),
    Flag(("--state-dir",), "keep commits on disk, and resume from them",
         "DIR", values.parse_path, field="elastic.state_directory"),
)

FURTHER_ELASTIC_FLAGS = (
    Flag(("--max-np", "--max-num-proc"), "use at most N slots (all)",
         "N", _parse_size, field="elastic.max_size"),
    Flag(("--slots-per-host",), "slots of a discovered host that names none (1)",
         "N", values.whole_number(1, 1 << 16), field="elastic.slots_per_host"),
    Flag(("--elastic-timeout",), "how long to wait for enough slots (600)",
         "SECONDS", values.parse_timeout, variable=TIMEOUT_VARIABLE),
    Flag(("--reset-limit",), "most restarts, for failures and changes of hosts (no limit)",
         "N", values.whole_number(0), field="elastic.reset_limit"),
    Flag(("--blacklist-cooldown-range",), "seconds until a failed host is used again (never)",
         "MIN MAX", _parse_cooldown_range, words=2, field="elastic.cooldown_range"),
)
# fmt: on
