"""The state directory: commits as numbered files, each written whole or not at all.

docs/elastic.md describes the format, which every later release must read.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import struct
import zlib
from pathlib import Path
from typing import Callable, NamedTuple

from hvdcpp._elastic.memory import allocate
from hvdcpp._launcher.base.errors import LaunchError

VERSION = 2

_MAGIC = b"HVDCOMIT"
_HEADER = struct.Struct("<8sIIQ")  # magic, version, CRC-32 of the body, length of the body
_NAME = re.compile(r"commit-([0-9]{12,})\.hvd")
_UNFINISHED = "commit.tmp"
_KEPT_FILES = 2


class Commit(NamedTuple):
    body: memoryview
    origin: str  # Where it came from, for messages.


class _DamageError(Exception):
    """What is wrong with a file."""


class StateDirectory:
    """Holds the directory's lock until `close`, or until this process ends. Raises LaunchError."""

    def __init__(self, path: str) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = self._take_lock()
            self._owner = self._try_writing()
        except OSError as error:
            reason = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise LaunchError(f"cannot use {self.path} as --state-dir: {reason}") from None

    def close(self) -> None:
        os.close(self._lock)

    def load(self, report: Callable[[str], None]) -> Commit | None:
        """The newest whole commit. Damaged files that are newer are reported, and set aside."""
        damaged: dict[Path, _DamageError] = {}
        for path in reversed(self._files().values()):
            try:
                body = self._read(path)
            except _DamageError as damage:
                damaged[path] = damage
                continue
            for bad, reason in damaged.items():
                report(f"{bad} is damaged ({reason}); using the commit before it")
                with contextlib.suppress(OSError):
                    bad.rename(bad.with_suffix(".damaged"))
            return Commit(body, str(path))
        if damaged:
            reasons = "; ".join(f"{path} is damaged ({reason})" for path, reason in damaged.items())
            raise LaunchError(
                f"no whole commit is left: {reasons}. Restore a copy, or remove them to start over"
            )
        return None

    def write(self, body: bytes | memoryview) -> None:
        """Returns once the commit is on disk. Raises OSError, and then the older commits are as they were."""
        older = self._files()
        unfinished = self.path / _UNFINISHED
        try:
            with open(self._create(unfinished), "wb") as file:
                file.write(_HEADER.pack(_MAGIC, VERSION, zlib.crc32(body), len(body)))
                file.write(body)
                file.flush()
                os.fsync(file.fileno())
            unfinished.rename(self.path / f"commit-{max(older, default=0) + 1:012}.hvd")
        finally:
            with contextlib.suppress(OSError):
                unfinished.unlink()
        self._sync_directory()
        for path in list(older.values())[: 1 - _KEPT_FILES]:
            path.unlink(missing_ok=True)

    def _files(self) -> dict[int, Path]:
        """The commit files by their numbers, oldest first."""
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
        return dict(sorted((int(match[1]), self.path / match[0]) for match in matches))

    def _read(self, path: Path) -> memoryview:
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                # Loading a commit unpickles it, which runs whatever its author chose.
                if status.st_uid not in (self._owner, os.geteuid(), 0):
                    raise LaunchError(
                        f"{path} belongs to another user; if you trust it, use a copy of your own"
                    )
                checksum, length = _check_header(path, file.read(_HEADER.size), status.st_size)
                body = allocate(length)
                file.readinto(body)
        except OSError as error:
            if error.errno == errno.EIO:
                raise _DamageError(error.strerror) from None
            raise LaunchError(f"cannot read {path}: {error.strerror}") from None
        if zlib.crc32(body) != checksum:
            raise _DamageError("its checksum is wrong")
        return body

    def _take_lock(self) -> int:
        lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(lock)
            if isinstance(error, BlockingIOError):
                raise LaunchError(
                    f"{self.path} is in use by another job; end that job, or give another --state-dir"
                ) from None
            raise
        return lock

    def _try_writing(self) -> int:
        """Returns the owner that new files get, which on some network file systems is not this user."""
        probe = self.path / _UNFINISHED
        with open(self._create(probe), "wb") as file:
            owner = os.fstat(file.fileno()).st_uid
        probe.unlink()
        return owner

    def _create(self, path: Path) -> int:
        path.unlink(missing_ok=True)  # A job that was killed may have left it.
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def _sync_directory(self) -> None:
        directory = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(directory)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some file systems cannot sync a directory, and need not.
                raise
        finally:
            os.close(directory)


def _check_header(path: Path, header: bytes, file_size: int) -> tuple[int, int]:
    """Returns the checksum and the length of the body."""
    # A later version need keep only the first two fields, so its header may be shorter.
    magic, version, checksum, length = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    if magic != _MAGIC or version == 0:
        raise _DamageError("it does not start as a commit does")
    if version > VERSION:
        raise LaunchError(
            f"{path} has format version {version}, newer than the version {VERSION} that this hvdcpp reads; "
            "upgrade hvdcpp. If no newer one wrote the file, it is damaged: remove it"
        )
    if len(header) < _HEADER.size:
        raise _DamageError("it is cut short")
    if file_size != _HEADER.size + length:
        raise _DamageError(f"it has {file_size} bytes, and should have {_HEADER.size + length}")
    return checksum, length
