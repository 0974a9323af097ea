"""hvdrun's view of one rank: its link, and the threads that read from it."""

from __future__ import annotations

import select
import time
from typing import Callable

from hvdcpp._launcher.agent.protocol import STDERR, STDOUT, Link, Message, Signal
from hvdcpp._launcher.base.loop import start_thread
from hvdcpp._launcher.supervision.console import Console

# `print` writes a line in pieces. A line that stays unfinished for this long is taken for a prompt.
_PROMPT_SECONDS = 0.2


class Rank:
    def __init__(self, number: int, tag: Callable[[int, int], str], console: Console) -> None:
        """`tag` is `JobSpec.tag`."""
        self.number = number
        self._link: Link | None = None
        self._streams = {
            kind: console.open_stream(kind, tag(number, kind), number) for kind in (STDOUT, STDERR)
        }

    @property
    def is_attached(self) -> bool:
        return self._link is not None

    def attach(
        self, link: Link, on_message: Callable[[Message | None], None], on_output_end: Callable[[], None]
    ) -> None:
        """Start reading. The callbacks run on other threads, and `on_message` gets None at the end."""
        self._link = link
        start_thread(self._read_messages, link, on_message)
        start_thread(self._print_output, link, on_output_end)

    def send_signal(self, number: int) -> None:
        if self._link:
            self._link.control.send(Signal(number))

    def dismiss(self) -> None:
        """Tell the agent to exit. It first kills whatever is left of the rank."""
        if self._link:
            self._link.control.finish_sending()

    def close(self) -> None:
        for channel in self._link.channels() if self._link else ():
            channel.socket.close()

    def stderr_tail(self) -> list[bytes]:
        return self._streams[STDERR].tail()

    def _read_messages(self, link: Link, on_message: Callable[[Message | None], None]) -> None:
        while (message := link.control.receive()) is not None:
            on_message(message)
        on_message(None)

    def _print_output(self, link: Link, on_output_end: Callable[[], None]) -> None:
        incoming = select.poll()
        incoming.register(link.streams.socket, select.POLLIN)
        prompt_due: float | None = None
        while True:
            if not any(stream.holds_prompt() for stream in self._streams.values()):
                prompt_due = None
            elif prompt_due is None:
                prompt_due = time.monotonic() + _PROMPT_SECONDS
            if prompt_due is not None:
                wait = prompt_due - time.monotonic()
                if wait <= 0 or not incoming.poll(wait * 1000):
                    for stream in self._streams.values():
                        stream.show_prompt()
                    continue
            frame = link.streams.receive_frame()
            if frame is None:
                break
            self._streams[frame[0]].feed(frame[1])
        for stream in self._streams.values():
            stream.close()
        on_output_end()
