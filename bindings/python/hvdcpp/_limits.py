"""The limits that `ulimit` sets, as messages name them. The errors that they cause do not mention them."""

from __future__ import annotations

import errno
import resource
from typing import NamedTuple

UNLIMITED = resource.RLIM_INFINITY


class Limits(NamedTuple):
    """The soft limits of a process, in bytes."""

    address_space: int = UNLIMITED
    data: int = UNLIMITED
    file_size: int = UNLIMITED

    @classmethod
    def of(cls, pid: int = 0) -> Limits:
        """By default those of this process. Raises OSError for a process of another user."""
        kinds = (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE)
        return cls(*(resource.prlimit(pid, kind)[0] for kind in kinds))

    def on_memory(self) -> str:
        """A clause that names the tighter limit on memory. It is empty if there is none."""
        limits = [pair for pair in ((self.address_space, "-v"), (self.data, "-d")) if pair[0] != UNLIMITED]
        if not limits:
            return ""
        size, flag = min(limits)
        return f"`ulimit {flag}` limits a process to {_amount(size)} of memory"

    def on_files(self) -> str:
        """The same for the size of files."""
        return (
            "" if self.file_size == UNLIMITED else f"`ulimit -f` limits a file to {_amount(self.file_size)}"
        )

    def on_all(self) -> str:
        return " and ".join(filter(None, (self.on_memory(), self.on_files())))


def advice(clause: str) -> str:
    """What to append to a message, for a clause of `Limits`."""
    return f"; {clause}, so raise that limit" if clause else ""


def describe_error(error: OSError) -> str:
    """The system's words for an error of this process, and the limit that has caused it, if one has."""
    limits = Limits.of()
    clause = {errno.EFBIG: limits.on_files(), errno.ENOMEM: limits.on_memory()}.get(error.errno or 0, "")
    return f"{error.strerror}{advice(clause)}"


def _amount(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} bytes"
