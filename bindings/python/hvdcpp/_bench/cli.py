"""The hvdbench command."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence

from hvdcpp._bench import flags


def main(arguments: Sequence[str] | None = None) -> int:
    options = flags.parse(arguments)
    try:
        from hvdcpp._bench.run import run
    except ImportError as error:
        print(f"hvdbench: {error}", file=sys.stderr)
        return 1
    try:
        return run(options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
