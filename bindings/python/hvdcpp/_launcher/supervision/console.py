"""Merges the output of many ranks into whole, tagged lines."""

from __future__ import annotations

import collections
import contextlib
import errno
import math
import os
import re
import threading
import time
from typing import Callable

from hvdcpp._launcher.agent.protocol import STDERR, STDOUT
from hvdcpp._launcher.base.writer import writer_for
from hvdcpp._launcher.supervision.logs import FILE_NAMES, LogFile, Output, timestamp

# Longer lines are broken, so that binary output cannot use up the memory.
MAX_LINE_BYTES = 64 << 20
_TAIL_LINES = 60
_TAIL_LINE_BYTES = 2000
_ERASE_LINE = b"\r\x1b[K"
_BRIEF_SECONDS = 0.3
_DROPPED = b"hvdrun: some output was dropped, since nothing read it while the job was ending\n"


class _Screen:
    """A file, pipe or terminal. At most one stream has an unfinished line on it."""

    def __init__(self, fd: int) -> None:
        self.is_terminal = os.isatty(fd)
        self.writer = writer_for(fd)
        self.lock = threading.Lock()
        self.unfinished: Stream | None = None


class Console:
    """hvdrun's stdout and stderr. The callbacks run on any thread.

    `on_hangup` is called when the terminal has closed, and `on_error` when a write fails for another reason.
    """

    def __init__(
        self, on_error: Callable[[OSError], None], on_hangup: Callable[[], None], output: Output
    ) -> None:
        self._output = output
        self._on_error = on_error
        self._on_hangup = on_hangup
        stdout = _Screen(STDOUT)
        stderr = stdout if os.path.sameopenfile(STDOUT, STDERR) else _Screen(STDERR)
        self._screens = {STDOUT: stdout, STDERR: stderr}
        self._may_drop = False
        self._has_dropped = False
        self._is_closed = False
        self._written_at = -math.inf

    def open_stream(self, kind: int, tag: str, rank: int | None = None) -> Stream:
        shows_time, folders = self._output
        log = None
        if folders and rank is not None:
            log = LogFile(os.path.join(folders[rank], FILE_NAMES[kind]), shows_time, self._warn)
        return Stream(
            self._screens[kind], lambda data: self._write(kind, data), tag.encode(), shows_time, log
        )

    def has_written_within(self, seconds: float) -> bool:
        is_writing = any(screen.lock.locked() for screen in self._screens.values())
        return is_writing or time.monotonic() < self._written_at + seconds

    def drop_when_blocked(self) -> None:
        """From now on, output that nobody reads is dropped, so that it holds up neither a rank nor hvdrun."""
        self._may_drop = True

    def close(self) -> None:
        """Print nothing more of the ranks."""
        self._is_closed = True
        stderr = self._screens[STDERR]
        text = b"\n" if stderr.unfinished else b""
        if self._has_dropped:
            text += _DROPPED
        if text:
            _print_briefly(text)

    def _warn(self, text: str) -> None:
        self.open_stream(STDERR, "hvdrun: ").feed(f"{text}\n".encode(errors="backslashreplace"))

    def _write(self, kind: int, data: bytes) -> None:
        screen = self._screens[kind]

        def drops() -> bool:
            return self._may_drop and screen.writer.is_blocked()

        try:
            if data and not self._is_closed and (drops() or not screen.writer.write(kind, data, drops)):
                self._has_dropped = True
        except OSError as error:
            if screen.is_terminal and error.errno == errno.EIO:
                self._on_hangup()
            else:
                self._on_error(error)
        self._written_at = time.monotonic()


def print_ending(text: bytes, has_succeeded: bool, is_interrupted: bool) -> None:
    """Print the last lines of a job. Only one that has succeeded waits for a blocked reader."""
    if not text:
        return
    if is_interrupted:
        _print_briefly(text)
        return
    writer = writer_for(STDERR)
    with contextlib.suppress(OSError):
        writer.write(STDERR, text, lambda: not has_succeeded and writer.is_blocked())


def _print_briefly(text: bytes) -> None:
    writer, deadline = writer_for(STDERR), time.monotonic() + _BRIEF_SECONDS
    with contextlib.suppress(OSError):
        writer.write(STDERR, text, lambda: writer.is_blocked() or time.monotonic() > deadline)


class Stream:
    """The stdout or the stderr of one rank, fed by one thread.

    A line is held back until it is whole. One that contains a carriage return is a progress bar,
    and each state of it shows at once.
    """

    def __init__(
        self,
        screen: _Screen,
        write: Callable[[bytes], None],
        tag: bytes,
        shows_time: bool,
        log: LogFile | None,
    ) -> None:
        self._screen = screen
        self._write = write
        self._tag = tag
        self._shows_time = shows_time
        self._log = log
        self._tail: collections.deque[bytes] = collections.deque(maxlen=_TAIL_LINES)
        self._line = bytearray()
        self._shown_bytes = 0
        self._is_bar = False
        self._is_at_margin = False  # After a carriage return: more text replaces the line.

    def feed(self, chunk: bytes) -> None:
        if self._log:
            self._log.write(chunk)
        self._print(chunk)

    def _print(self, chunk: bytes) -> None:
        with self._screen.lock:
            output = bytearray()
            for piece in re.split(rb"([\r\n])", chunk):
                if piece == b"\n":
                    output += self._end_line()
                elif piece == b"\r":
                    self._is_bar = self._is_at_margin = True
                    output += self._show_line()
                elif piece:
                    self._append(piece)
            if len(self._line) > MAX_LINE_BYTES:
                output += self._end_line()
            elif self._is_bar:
                output += self._show_line()
            self._write(bytes(output))

    def holds_prompt(self) -> bool:
        """Whether a person at a terminal is waiting to see an unfinished line, such as `(Pdb) `."""
        return self._screen.is_terminal and len(self._line) > self._shown_bytes

    def show_prompt(self) -> None:
        if self.holds_prompt():
            with self._screen.lock:
                self._write(self._show_line())

    def close(self) -> None:
        if self._line:
            self._print(b"\n")
        if self._log:
            self._log.close()

    def tail(self) -> list[bytes]:
        """The last lines, tagged."""
        return [self._tag + line for line in self._tail.copy()]

    def _append(self, text: bytes) -> None:
        if self._is_at_margin:
            self._line.clear()
            self._shown_bytes = 0
            self._is_at_margin = False
        self._line += text

    def _show_line(self) -> bytes:
        return self._draw() if len(self._line) > self._shown_bytes else b""

    def _end_line(self) -> bytes:
        output = self._draw() + b"\n"
        self._tail.append(bytes(self._line[:_TAIL_LINE_BYTES]))
        self._line.clear()
        self._shown_bytes = 0
        self._is_bar = self._is_at_margin = False
        self._screen.unfinished = None
        return output

    def _draw(self) -> bytes:
        """What to write so that the screen ends with the current line."""
        previous, self._screen.unfinished = self._screen.unfinished, self
        shown, self._shown_bytes = self._shown_bytes, len(self._line)
        if previous is self and shown:
            return bytes(self._line[shown:])
        if previous is None:
            clear = b""
        elif previous._is_bar and self._screen.is_terminal:
            clear = _ERASE_LINE
        else:
            clear = b"\r" if previous is self else b"\n"
        return clear + (timestamp() if self._shows_time else b"") + self._tag + self._line
