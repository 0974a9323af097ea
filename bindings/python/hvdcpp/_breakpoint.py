"""What `breakpoint()` calls on the ranks that `hvdrun --stdin-rank` has left without standard input."""

from __future__ import annotations

import os
import sys

_mentioned: set[str] = set()


def skip(*_arguments: object, **_options: object) -> None:
    """Go on, since a debugger would end the job for want of input. Says so once for each line."""
    caller = sys._getframe(1)
    place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    if place not in _mentioned:
        _mentioned.add(place)
        flag = f"--stdin-rank {os.environ.get('HOROVOD_RANK')}"
        print(f"hvdcpp: this rank skips the breakpoint at {place}; {flag} would stop there", file=sys.stderr)
