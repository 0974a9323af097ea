"""Parsers of the flags' values. Each raises ValueError with what it expected."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shlex
from typing import Callable

BACKENDS = ("auto", "shm", "mpi")
LOG_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text) or not least <= int(text) <= most:
            bounds = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"expected a whole number {bounds}, got {text!r}")
        return int(text)

    return parse


def _amount(text: str, unit: str) -> float:
    if not re.fullmatch(r"([0-9]{1,9}(\.[0-9]*)?|\.[0-9]+)(e-[0-9]+)?", text):
        raise ValueError(f"expected a number of {unit} such as 30 or 0.5, got {text!r}")
    return float(text)


def parse_seconds(text: str) -> float:
    seconds = _amount(text, "seconds")
    return int(seconds) if seconds.is_integer() else seconds


def parse_timeout(text: str) -> float:
    if (seconds := parse_seconds(text)) == 0:
        raise ValueError(f"expected more than 0 seconds, got {text!r}")
    return seconds


def parse_mebibytes(text: str) -> int:
    return int(_amount(text, "MiB") * 2**20)


def parse_milliseconds(text: str) -> float:
    return _amount(text, "milliseconds")


def parse_fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ValueError(f"expected a number from 0 to 1, got {text!r}")


def parse_backend(text: str) -> str:
    if text.lower() not in BACKENDS:
        raise ValueError(f"expected one of {', '.join(BACKENDS)}, got {text!r}")
    return text.lower()


def parse_log_level(text: str) -> str:
    if text.upper() not in LOG_LEVELS:
        raise ValueError(f"expected one of {', '.join(LOG_LEVELS)}, got {text!r}")
    return text.upper()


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
