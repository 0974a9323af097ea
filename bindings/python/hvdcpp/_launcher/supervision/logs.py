"""The copies of the ranks' output that --output-filename keeps."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Sequence
from typing import BinaryIO, Callable, NamedTuple

from hvdcpp._launcher.agent.protocol import STDERR, STDOUT
from hvdcpp._launcher.base.errors import UsageError
from hvdcpp._limits import describe_error

FILE_NAMES = {STDOUT: "stdout", STDERR: "stderr"}


class Output(NamedTuple):
    """What becomes of the ranks' lines, besides being tagged."""

    shows_time: bool = False
    log_folders: Sequence[str] = ()  # By rank.


def timestamp() -> bytes:
    return time.strftime("%Y-%m-%d %H:%M:%S ").encode()


class LogDirectory:
    """A file is emptied when first used, so a job whose ranks are started again keeps their earlier lines."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._used: set[str] = set()

    def prepare(self, size: int) -> list[str]:
        """Make a folder for each rank. The numbers are padded, so that the names sort."""
        width = len(str(size - 1))
        folders = [os.path.join(self._path, f"rank.{rank:0{width}}") for rank in range(size)]
        try:
            for folder in folders:
                os.makedirs(folder, exist_ok=True)
                for name in FILE_NAMES.values():
                    open(os.path.join(folder, name), "ab" if folder in self._used else "wb").close()
        except OSError as error:
            raise UsageError(
                f"--output-filename: cannot write {error.filename!r}: {error.strerror}"
            ) from None
        self._used.update(folders)
        return folders


class LogFile:
    """One stream of one rank. A full disk ends the log with a warning, and the job goes on."""

    def __init__(self, path: str, shows_time: bool, warn: Callable[[str], None]) -> None:
        self._path = path
        self._shows_time = shows_time
        self._warn = warn
        self._is_at_line_start = True
        self._has_failed = False
        self._file: BinaryIO | None = None

    def write(self, chunk: bytes) -> None:
        if self._has_failed or not chunk:
            return
        try:
            self._file = self._file or open(self._path, "ab")  # noqa: SIM115
            self._file.write(self._stamped(chunk) if self._shows_time else chunk)
            self._file.flush()
        except OSError as error:
            self._has_failed = True
            self._warn(f"cannot write {self._path!r} ({describe_error(error)}); that log ends here")

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # `write` has reported it.
                self._file.close()

    def _stamped(self, chunk: bytes) -> bytes:
        now = timestamp()
        start = now if self._is_at_line_start else b""
        self._is_at_line_start = chunk.endswith(b"\n")
        return start + re.sub(rb"\n(?!\Z)", b"\n" + now, chunk)
