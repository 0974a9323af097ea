"""Which rank is to blame for a failed job, and how to say so. No I/O happens here."""

from __future__ import annotations

import signal
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Union

from hvdcpp._launcher.agent.protocol import Exited, Reported, StartFailed
from hvdcpp._launcher.supervision.hints import input_hint, limit_hint, torchrun_hint
from hvdcpp._limits import Limits

_LINES_WITHOUT_TRACEBACK = 20
_MOST_NAMES = 3
# Open MPI ends a process with this code, and prints nothing, when a peer's connection breaks.
_MPI_ABORT_CODE = 14
_TRACEBACK_HEADINGS = (b"Traceback (most recent call last)", b"Fatal Python error")
# Python puts one of these, between blank lines, before each later traceback of a chain.
_CHAIN_LINKS = (b"During handling of the above exception", b"The above exception was the direct cause")
_RUNTIME_ERROR = b"HorovodInternalError: "


class Vanished(NamedTuple):
    """The connection to the rank's agent ended before the agent had said how the rank ended."""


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

    def __init__(self, hosts: Sequence[str], stdin_rank: int = 0) -> None:
        self._hosts = hosts
        self._stdin_rank = stdin_rank
        self._limits: dict[int, Limits] = {}
        self._endings: dict[int, Ending] = {}
        self._lost_peers: dict[int, int] = {}
        self._arrivals = [0] * len(hosts)  # How often each rank has entered init().
        self._awaited_in_init: dict[int, list[int]] = {}
        self._stalled: set[int] = set()
        self._on_mpi: set[int] = set()
        self._reported_exit_codes: dict[int, int] = {}
        self._has_timed_out = False
        self._early_leavers: list[int] = []
        self._first_failed: int | None = None

    def note_report(self, rank: int, report: Reported) -> None:
        if report.event == "mpi":
            self._on_mpi.add(rank)
        elif report.event == "exiting" and report.numbers:
            self._reported_exit_codes[rank] = report.numbers[0]
        elif report.event == "limits":
            self._limits[rank] = Limits(*report.numbers[: len(Limits._fields)])
        if self._first_failed is not None:
            return  # After the first failure, ranks lose each other only because hvdrun ends them.
        if report.event == "arrived":
            self._arrivals[rank] += 1
        elif report.event == "timeout":
            self._first_failed, self._has_timed_out = rank, True
            if absent := self._not_yet_in_init(rank):
                self._lost_peers[rank], self._awaited_in_init[rank] = absent[0], absent
        elif report.event in ("lost", "stalled") and report.numbers and rank not in self._lost_peers:
            self._note_lost_peer(rank, report.numbers[0], is_stalled=report.event == "stalled")

    def _note_lost_peer(self, rank: int, peer: int, is_stalled: bool) -> None:
        if not 0 <= peer < len(self._hosts):
            return
        self._lost_peers[rank] = peer
        if is_stalled:
            self._stalled.add(rank)
        elif self._arrivals[peer] < self._arrivals[rank]:
            self._awaited_in_init[rank] = self._not_yet_in_init(rank)

    def _not_yet_in_init(self, rank: int) -> list[int]:
        return [peer for peer, arrivals in enumerate(self._arrivals) if arrivals < self._arrivals[rank]]

    def note_ending(self, rank: int, ending: Ending) -> None:
        self._endings[rank] = ending
        if self._first_failed is not None:
            return
        if isinstance(ending, Exited) and ending.returncode == 0:
            self._early_leavers.append(rank)
        else:
            self._first_failed = rank

    def note_exception(self, rank: int) -> None:
        """The rank counts as having exited with 1, however its process ends."""
        self._reported_exit_codes[rank] = 1
        if rank not in self._endings:
            self.note_ending(rank, Exited(1))

    def has_failed(self) -> bool:
        return self._first_failed is not None

    def culprit(self) -> int:
        """The rank whose failure, exit or absence caused the other failures."""
        return self._chain()[-1]

    def was_ended_from_outside(self) -> bool:
        """Whether the culprit went down with its agent, as when mpirun aborts a job."""
        if self._has_timed_out:
            return False
        ending = self._ending_of_culprit(self._chain())
        return isinstance(ending, Vanished) or (isinstance(ending, Exited) and ending.ended_by == "others")

    def was_terminated(self) -> bool:
        """Whether the failure looks like the work of a SIGTERM that hvdrun did not send."""
        ending = self._own_ending(self.culprit())
        died_of_it = ending is not None and _exit_code(ending) == 128 + signal.SIGTERM
        return died_of_it or self.was_ended_from_outside()

    def has_stalled(self) -> bool:
        """Whether the culprit is to blame for keeping another rank waiting past the stall limit."""
        chain = self._chain()
        return len(chain) > 1 and chain[-2] in self._stalled

    def first_early_leaver(self) -> str | None:
        return self.name(self._early_leavers[0]) if self._early_leavers else None

    def judge(self, stderr_tails: Sequence[Sequence[bytes]]) -> Verdict:
        def evidence(rank: int) -> list[bytes]:
            return quote(f"rank {rank}'s stderr", stderr_tails[rank])

        chain = self._chain()
        culprit, ending = chain[-1], self._ending_of_culprit(chain)
        if self._has_timed_out:
            return Verdict(1, self._explain_absence(chain[0]))
        if len(chain) == 1 or _failed_by_itself(ending):
            if _tracebacks_from_runtime(stderr_tails[culprit])[:1] == [True]:
                culprit = next(self._failed_before_runtime_did(stderr_tails), culprit)
                ending = ending if culprit == chain[-1] else self._own_ending(culprit)
            assert ending is not None
            hint = self._hint(culprit, _exit_code(ending), stderr_tails[culprit])
            summary = f"{self.name(culprit)} {_describe(ending)}{hint}"
            return Verdict(_exit_code(ending), summary, evidence(culprit))

        witness = chain[-2]  # The rank that reported losing the culprit.
        exit_code = _exit_code(self._own_ending(chain[0]) or Exited(1)) or 1
        if isinstance(ending, Exited) and ending.returncode == 0:
            advice = "Ranks that run out of data early should call hvd.join()."
            if witness in self._awaited_in_init:
                advice = "It did not reach init(), which every rank must call."
            summary = (
                f"{self.name(culprit)} exited with code 0 while rank {witness} still waited for it. {advice}"
            )
            return Verdict(exit_code, summary, evidence(witness))
        if witness in self._awaited_in_init:
            return Verdict(exit_code, self._explain_absence(witness))
        if witness in self._stalled:
            summary = f"{self.name(culprit)} kept rank {witness} waiting past the stall limit"
            return Verdict(exit_code, summary, evidence(culprit) + evidence(witness))
        summary = f"{self.name(culprit)} left the job while rank {witness} still waited for it"
        summary += self._hint(culprit, exit_code, stderr_tails[culprit])
        return Verdict(exit_code, summary, evidence(witness) + evidence(culprit))

    def _hint(self, rank: int, exit_code: int, stderr_tail: Sequence[bytes]) -> str:
        last_words = _last_words(stderr_tail)
        if rank != self._stdin_rank and (hint := input_hint(rank, last_words)):
            return hint
        limits = self._limits.get(rank, Limits())
        return torchrun_hint(last_words) or limit_hint(exit_code, last_words, limits)

    def _failed_before_runtime_did(self, stderr_tails: Sequence[Sequence[bytes]]) -> Iterator[int]:
        """The ranks whose own exception came before the runtime's.

        Such a rank ran a collective in a `finally` block, which then failed on all ranks at once.
        """
        for rank, tail in enumerate(stderr_tails):
            from_runtime = _tracebacks_from_runtime(tail)
            if any(from_runtime) and not from_runtime[0] and _failed_by_itself(self._own_ending(rank)):
                yield rank

    def _explain_absence(self, witness: int) -> str:
        advice = "within the start timeout; raise --start-timeout if the start is just slow"
        if not (absent := self._awaited_in_init.get(witness)):
            return f"all ranks reached init(), but MPI did not connect them {advice}"
        names = ", ".join(map(self.name, absent[:_MOST_NAMES]))
        more = f" and {len(absent) - _MOST_NAMES} more" if len(absent) > _MOST_NAMES else ""
        return f"{names}{more} did not reach init() {advice}"

    def _own_ending(self, rank: int) -> Ending | None:
        """How the rank would have ended, had MPI not held it up or aborted it. None if nobody knows."""
        if rank in self._reported_exit_codes:
            return Exited(self._reported_exit_codes[rank])
        ending = self._endings.get(rank)
        return None if rank in self._on_mpi and ending == Exited(_MPI_ABORT_CODE) else ending

    def _ending_of_culprit(self, chain: Sequence[int]) -> Ending | None:
        own = self._own_ending(chain[-1])
        return own if len(chain) > 1 or _failed_by_itself(own) else self._endings.get(chain[-1])

    def _chain(self) -> list[int]:
        """The first rank to fail, the peer that it had lost, the peer that that one had lost, ..."""
        assert self._first_failed is not None
        chain = [self._first_failed]
        if self._own_ending(chain[0]) != self._endings.get(chain[0]) and chain[0] not in self._lost_peers:
            # MPI can abort a rank before hvdrun has heard of the failure that was the cause.
            failed = (rank for rank in self._endings if _failed_by_itself(self._own_ending(rank)))
            chain = [next(failed, chain[0])]
        while (peer := self._lost_peers.get(chain[-1])) is not None and peer not in chain:
            chain.append(peer)
        return chain

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}"


def quote(source: str, tail: Sequence[bytes]) -> list[bytes]:
    """The part of a tail that is worth repeating, under a heading."""
    return [_own_line(f"the end of {source}:"), *_last_words(tail)] if tail else []


def _last_words(tail: Sequence[bytes]) -> Sequence[bytes]:
    """The last traceback with its causes, or else the last few lines."""
    starts = _starts_of_last_chain(tail)
    return tail[starts[0] :] if starts else tail[-_LINES_WITHOUT_TRACEBACK:]


def _starts_of_last_chain(tail: Sequence[bytes]) -> list[int]:
    starts: list[int] = []
    is_linked = False
    for index, line in enumerate(tail):
        if any(link in line for link in _CHAIN_LINKS):
            is_linked = True
        elif any(heading in line for heading in _TRACEBACK_HEADINGS):
            starts, is_linked = [*starts, index] if is_linked else [index], False
    return starts


def _tracebacks_from_runtime(tail: Sequence[bytes]) -> list[bool]:
    """For each traceback of the last chain, whether the runtime raised it."""
    starts = _starts_of_last_chain(tail)
    spans = zip(starts, [*starts[1:], len(tail)])
    return [any(_RUNTIME_ERROR in line for line in tail[start:end]) for start, end in spans]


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
