"""Commits that outlive the process. Rank 0 gathers each rank's own part, and gives the whole to its agent."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable, Mapping
from types import TracebackType

from hvdcpp import _core
from hvdcpp._elastic import agent_link, layout, peers
from hvdcpp._elastic.protocol import socket_name
from hvdcpp._elastic.saved import Block
from hvdcpp._ipc import report

# What one state puts into a commit, by the names that docs/elastic.md lists.
Parts = dict[str, Block]

RANKS_PART = "ranks"

# Up to this size, a commit crosses a network about as fast as it is packed, so rank 0 waits for its arrival.
_AWAITED_BYTES = 1 << 20
_GO_ON, _LEAVE, _NOT_ON_DISK = range(3)


class HostsUpdatedInterrupt(RuntimeError):
    """The job moves to other hosts, and the state has been committed. Let it reach `hvd.elastic.run`."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__("the hosts of the job have changed; let this reach hvd.elastic.run")
        self.skip_sync = skip_sync


class Commits:
    """A rank's side of the commits that hvdrun keeps. All ranks call its methods together.

    A script may have several states, which are numbered in the order of their first runs. Each commit holds
    the latest parts of all of them. Only rank 0 has a `link`.
    """

    def __init__(self, link: agent_link.AgentLink | None, restarts: int) -> None:
        self.restarts = restarts
        self.origin = link.resume.origin if link else "the last commit"
        self.has_left = False
        self._link = link
        self._states = 0
        body = peers.broadcast_bytes(link.receive_commit() if link else bytearray(), "hvdcpp.resume")
        self._parts = _parse(body) if body else {}
        self.is_fresh = not self._parts

    def register_state(self) -> tuple[int, Parts]:
        """Give the script's next state its number, and the parts to resume from, if there are any."""
        number = self._states
        self._states += 1
        return number, self._parts.get(number, {}) if self._link else self._parts.pop(number, {})

    def free_memory_of(self, number: int) -> None:
        """Call this before saving a state again, so that the memory of its last copy can be reused."""
        self._parts.pop(number, None)
        if self._link:
            self._link.read_pending()

    def have_hosts_changed(self) -> bool:
        if self._link:
            self._link.read_pending()
        has_changed = self._link is not None and self._link.hosts_have_changed
        return bool(peers.broadcast_number(int(has_changed), "hvdcpp.check_host_updates"))

    def make(
        self,
        number: int,
        shared_parts: Callable[[], Parts],
        own_part: bytearray,
        counters: int,
        *,
        may_leave: bool = False,
        waits: bool = False,
        is_baseline: bool = False,
    ) -> None:
        """Commit the state of this number. No rank returns before rank 0's agent holds the commit.

        Only rank 0 calls `shared_parts`. With `may_leave`, all ranks raise HostsUpdatedInterrupt if the hosts
        have changed. With `waits`, they return only once the commit is on disk.
        """
        self.is_fresh = False
        own_parts = peers.gather_bytes(own_part, "hvdcpp.commit.ranks")
        outcome, error = _GO_ON, "rank 0's error says why"
        if link := self._link:
            self._parts[number] = {**shared_parts(), RANKS_PART: Block(layout.join(own_parts))}
            blocks = _assemble(self._parts)
            link.read_pending()
            is_last = may_leave and link.hosts_have_changed
            link.offer(blocks, counters, is_baseline, is_last)
            if is_last or (link.resume.is_remote and sum(len(b.view) for b in blocks) <= _AWAITED_BYTES):
                link.await_receipt()
            if is_last:
                outcome = _LEAVE
            elif waits and (error := link.await_storage()):
                outcome = _NOT_ON_DISK
        outcome = peers.broadcast_number(outcome, "hvdcpp.commit")
        if outcome == _NOT_ON_DISK:
            raise OSError(f"commit(wait=True): hvdrun holds the commit, but it is not on disk: {error}")
        if outcome == _LEAVE:
            self.has_left = True
            raise HostsUpdatedInterrupt


_commits: Commits | None = None


def connect() -> Commits | None:
    """All ranks call it together. It returns None if hvdrun does not keep this job's commits."""
    global _commits
    if _commits is None:
        link = _open_link() if peers.rank() == 0 and socket_name() else None
        restarts = peers.broadcast_number(link.resume.restarts if link else -1, "hvdcpp.restarts")
        _commits = Commits(link, restarts) if restarts >= 0 else None
        if _commits is not None:
            _report_uncaught_exceptions()
    return _commits


def _report_uncaught_exceptions() -> None:
    """Lets hvdrun restart the job at once, and not after Python's teardown, which takes most of a second."""
    show = sys.excepthook

    def show_and_report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        show(kind, error, trace)
        if isinstance(error, Exception) and not sys.flags.inspect:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            report("raised")

    sys.excepthook = show_and_report


def _open_link() -> agent_link.AgentLink:
    if os.environ.get("HOROVOD_SIZE") != "1":
        _core.size()  # This raises if `init` has not been called, in which case only rank 0 would resume.
    return agent_link.AgentLink()


def _assemble(states: Mapping[int, Parts]) -> list[Block]:
    """The body of a commit, as blocks to be laid end to end. docs/elastic.md describes the format."""
    names = [[number, name] for number in sorted(states) for name in states[number]]
    blocks = [block for number in sorted(states) for block in states[number].values()]
    index = json.dumps(names).encode()
    table = layout.table([len(index), *(len(block.view) for block in blocks)])
    return [Block(table + layout.padded(index)), *blocks]


def _parse(body: layout.Bytes) -> dict[int, Parts]:
    """The parts of each state, as views of `body`."""
    index, *items = layout.split(body)
    states: dict[int, Parts] = {}
    for (number, name), item in zip(json.loads(bytes(index)), items):
        states.setdefault(number, {})[name] = Block(item)
    return states
