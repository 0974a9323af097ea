"""Causes of a rank's failure that lie in how it was started, and that its own message does not name."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence

from hvdcpp._limits import Limits, advice

TORCHRUN_HINT = "; it lacks a variable that torchrun sets, so add --as-torchrun"

# What Python, C++, the dynamic loader, OpenMP and BLAS print when they get no more memory.
_OUT_OF_MEMORY = re.compile(
    rb"MemoryError|bad_alloc|allocate memory|out of memory|allocation.*failed|failed to map segment"
    rb"|cannot map zero-fill|can't start new thread|thread creation failed|pthread_create|memory exhausted",
    re.IGNORECASE,
)
_FILE_TOO_LARGE = re.compile(rb"File too large|File size limit exceeded")
# How pdb and input() end when there is nothing to read.
_NO_INPUT = re.compile(rb"\bBdbQuit\b|EOFError: EOF when reading a line")
# How a script, or torch's init_process_group(), ends without the variables of torchrun.
_NO_TORCHRUN = re.compile(
    rb"(KeyError: '|environment variable )((LOCAL_)?(RANK|WORLD_SIZE)|MASTER_ADDR|MASTER_PORT)\b"
)
# A program that does not check its allocations dies of one of these.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS)


def limit_hint(exit_code: int, stderr_tail: Sequence[bytes], limits: Limits) -> str:
    """What to append to the verdict on a rank that has failed. A signal counts as 128 + its number."""
    text = b"\n".join(stderr_tail)
    if exit_code == 128 + signal.SIGXFSZ:
        return advice(limits.on_files() or "`ulimit -f` limits the size of its files")
    if exit_code == 128 + signal.SIGXCPU:
        return advice("`ulimit -t` limits its processor time")
    if _FILE_TOO_LARGE.search(text):
        return advice(limits.on_files())
    if _OUT_OF_MEMORY.search(text):
        return advice(limits.on_memory())
    # Libraries word a failed write in many ways, as torch.save does with "unexpected pos".
    suspects = limits.on_all() if exit_code - 128 in _CRASHES else limits.on_files()
    return f" (note that {suspects})" if suspects else ""


def torchrun_hint(stderr_tail: Sequence[bytes]) -> str:
    """The same, for a script that was written for torchrun."""
    return TORCHRUN_HINT if any(_NO_TORCHRUN.search(line) for line in stderr_tail) else ""


def input_hint(rank: int, stderr_tail: Sequence[bytes]) -> str:
    """The same, for a rank that had no standard input."""
    if not any(_NO_INPUT.search(line) for line in stderr_tail):
        return ""
    return f"; it had no standard input, which a debugger or a prompt needs, so add --stdin-rank {rank}"
