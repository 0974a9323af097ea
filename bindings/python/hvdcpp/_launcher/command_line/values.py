"""Parsers of the flags' values. Each raises ValueError with what it expected."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shlex
from typing import Callable

from hvdcpp._launcher.base.hosts import MAX_SLOTS
from hvdcpp._settings import FilePath, Kind, OneOf, Switch, Text, parse_number

_LARGEST_AMOUNT = 1e9
_LONGEST_COOLDOWN = 3600


def parser_for(kind: Kind) -> tuple[str | None, Callable[[str], object] | None]:
    """What the help calls the value of a setting's flag, and its parser. A switch has neither.

    A parser returns what the setting's variable is to hold. Whoever reads the variable checks its range.
    """
    if isinstance(kind, Switch):
        return None, None
    if isinstance(kind, OneOf):
        return "NAME", kind.parse
    if isinstance(kind, Text):
        return ("FILE", parse_path) if isinstance(kind, FilePath) else ("TEXT", kind.parse)
    parsers: dict[str, tuple[str, Callable[[str], object]]] = {
        "count": ("N", whole_number(0)),
        "bytes": ("MIB", lambda text: int(_amount(text, "MiB") * 2**20)),
        "seconds": ("SECONDS", parse_seconds if kind.allows_zero else parse_timeout),
        "milliseconds": ("MS", lambda text: _amount(text, "milliseconds")),
        "fraction": ("VALUE", _parse_fraction),
    }
    return parsers[kind.unit]


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text) or not least <= int(text) <= most:
            bounds = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"expected a whole number {bounds}, got {text!r}")
        return int(text)

    return parse


def _amount(text: str, unit: str) -> float:
    amount = parse_number(text)
    if not 0 <= amount <= _LARGEST_AMOUNT:
        raise ValueError(f"expected a number of {unit} such as 30 or 0.5, got {text!r}")
    return amount


def parse_seconds(text: str) -> float:
    seconds = _amount(text, "seconds")
    return int(seconds) if seconds.is_integer() else seconds


def parse_timeout(text: str) -> float:
    if (seconds := parse_seconds(text)) == 0:
        raise ValueError(f"expected more than 0 seconds, got {text!r}")
    return seconds


def parse_cooldown_range(text: str) -> tuple[float, float]:
    seconds = [parse_seconds(word) for word in text.split()]
    if len(seconds) != 2 or not 1 <= seconds[0] <= seconds[1] <= _LONGEST_COOLDOWN:
        raise ValueError(f"expected seconds with 1 <= MIN <= MAX <= {_LONGEST_COOLDOWN}, got {text!r}")
    return seconds[0], seconds[1]


def _parse_fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ValueError(f"expected a number from 0 to 1, got {text!r}")


def parse_ranks_per_host(text: str) -> int | str:
    if text in ("cpu", "gpu", "auto"):
        return text
    try:
        return whole_number(1, MAX_SLOTS)(text)
    except ValueError:
        raise ValueError(f"expected a number from 1 to {MAX_SLOTS}, cpu, gpu or auto, got {text!r}") from None


def parse_host_count(text: str) -> int:
    """torchrun also takes MIN:MAX."""
    least, *most = map(whole_number(1), text.split(":", 1))
    if most not in ([], [least]):
        raise ValueError(
            f"expected one number, got {text!r}; for hosts that come and go, use --host-discovery-script"
        )
    return least


def parse_word(text: str) -> str:
    if not text or text.startswith("-"):
        raise ValueError(f"expected a name, got {text!r}")
    return text


def parse_command(text: str) -> str:
    if not text.strip():
        raise ValueError(f"expected a script or a shell command, got {text!r}")
    return text


def parse_module(text: str) -> str:
    if "/" in text or (text.endswith(".py") and os.path.isfile(text)):
        raise ValueError(
            f"{text!r} is a path; leave out this flag to run a file, or write it as package.module"
        )
    if not re.match(r"\w", text):
        raise ValueError(f"expected a module such as package.train, after all other flags, got {text!r}")
    return text


def parse_path(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError(f"expected a path, got {text!r}")
    return os.path.expanduser(text)


def parse_export(text: str) -> list[tuple[str, str]]:
    name, has_value, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"expected NAME or NAME=VALUE, got {text!r}")
    if has_value:
        return [(name, value)]
    # Launch scripts list variables that only some sites set, and mpirun lets them.
    return [(name, os.environ[name])] if name in os.environ else []


def parse_interfaces(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(re.fullmatch(r"\w[\w.:-]*", name, re.ASCII) for name in names):
        raise ValueError(f"expected names such as eth0,eth1, got {text!r}")
    return names


def parse_existing_file(text: str) -> str:
    path = os.path.abspath(os.path.expanduser(text))
    if not os.path.isfile(path):
        raise ValueError(f"no such file: {text!r}")
    return path


def parse_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise ValueError(f"a quote or an escape is not closed in {text!r}") from None
