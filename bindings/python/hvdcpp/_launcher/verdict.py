"""Which rank is to blame for a failed job, and how to say so. No I/O happens here."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import NamedTuple, Union

from .protocol import Exited, StartFailed

_LINES_WITHOUT_TRACEBACK = 20
_TRACEBACK_HEADINGS = (b"Traceback (most recent call last)", b"Fatal Python error")


class Vanished(NamedTuple):
    """The rank's agent went away without a word."""


Ending = Union[Exited, StartFailed, Vanished]


class Verdict(NamedTuple):
    exit_code: int
    summary: str = ""
    evidence: Sequence[bytes] = ()

    def render(self) -> bytes:
        lines = [*self.evidence, _own_line(self.summary)] if self.summary else []
        return b"".join(line + b"\n" for line in lines)


class History:
    """What became of each rank, in the order in which hvdrun heard of it."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts
        self._endings: dict[int, Ending] = {}
        self._lost_peers: dict[int, int] = {}
        self._early_leavers: list[int] = []
        self._first_failed: int | None = None

    def note_lost_peer(self, rank: int, peer: int) -> None:
        # After the first failure ranks lose each other because hvdrun ends them.
        if self._first_failed is None and peer < len(self._hosts):
            self._lost_peers.setdefault(rank, peer)

    def note_ending(self, rank: int, ending: Ending) -> None:
        self._endings[rank] = ending
        if self._first_failed is not None:
            return
        if isinstance(ending, Exited) and ending.returncode == 0:
            self._early_leavers.append(rank)
        else:
            self._first_failed = rank

    def has_failed(self) -> bool:
        return self._first_failed is not None

    def culprit(self) -> int:
        return self._chain()[-1]

    def was_ended_from_outside(self) -> bool:
        """Whether the culprit went down with its agent, as when mpirun aborts a job."""
        ending = self._endings.get(self.culprit())
        return isinstance(ending, Vanished) or (isinstance(ending, Exited) and ending.ended_by == "others")

    def first_early_leaver(self) -> str | None:
        return self.name(self._early_leavers[0]) if self._early_leavers else None

    def judge(self, stderr_tails: Sequence[Sequence[bytes]]) -> Verdict:
        def evidence(rank: int) -> list[bytes]:
            return quote(f"rank {rank}'s stderr", stderr_tails[rank])

        chain = self._chain()
        culprit, ending = chain[-1], self._endings.get(chain[-1])
        if len(chain) == 1 or _failed_by_itself(ending):
            assert ending is not None
            return Verdict(_exit_code(ending), f"{self.name(culprit)} {_describe(ending)}", evidence(culprit))

        witness = chain[-2]
        exit_code = _exit_code(self._endings[chain[0]])
        if isinstance(ending, Exited) and ending.returncode == 0:
            summary = (
                f"{self.name(culprit)} exited with code 0 while rank {witness} still waited for it. "
                "Ranks that run out of data early should call hvd.join()."
            )
            return Verdict(exit_code, summary, evidence(witness))
        summary = f"{self.name(culprit)} left the job while rank {witness} still waited for it"
        return Verdict(exit_code, summary, evidence(witness) + evidence(culprit))

    def _chain(self) -> list[int]:
        """The first rank to fail, the peer that it had lost, the peer that that one had lost, ..."""
        assert self._first_failed is not None
        chain = [self._first_failed]
        while (peer := self._lost_peers.get(chain[-1])) is not None and peer not in chain:
            chain.append(peer)
        return chain

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}"


def quote(source: str, tail: Sequence[bytes]) -> list[bytes]:
    """The part of a tail worth repeating: the last traceback, or else the last few lines."""
    starts = [i for i, line in enumerate(tail) if any(heading in line for heading in _TRACEBACK_HEADINGS)]
    lines = tail[starts[-1] :] if starts else tail[-_LINES_WITHOUT_TRACEBACK:]
    return [_own_line(f"the end of {source}:"), *lines] if lines else []


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _own_line(text: str) -> bytes:
    return f"hvdrun: {text}".encode(errors="backslashreplace")


def _failed_by_itself(ending: Ending | None) -> bool:
    if isinstance(ending, Exited):
        return ending.returncode != 0 and ending.ended_by != "hvdrun"
    return ending is not None


def _exit_code(ending: Ending) -> int:
    if isinstance(ending, Exited):
        return ending.returncode if ending.returncode >= 0 else 128 - ending.returncode
    return ending.exit_code if isinstance(ending, StartFailed) else 1


def _describe(ending: Ending) -> str:
    if isinstance(ending, Vanished):
        return "is gone: its agent was killed, or its host went down"
    if isinstance(ending, StartFailed):
        return f"could not start: {ending.reason}"
    if ending.returncode >= 0:
        return f"exited with code {ending.returncode}"
    hint = " (out of memory?)" if ending.returncode == -signal.SIGKILL else ""
    return f"was killed by {signal_name(-ending.returncode)}{hint}"
