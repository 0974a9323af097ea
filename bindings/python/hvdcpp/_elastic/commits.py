"""Commits that outlive the process. Rank 0 gathers each rank's own part, and hands on the whole."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable, Mapping
from types import TracebackType

from hvdcpp import _core
from hvdcpp._core.session import is_child_of_rank
from hvdcpp._elastic import agent_link, failures, layout, peers, rollback
from hvdcpp._elastic.protocol import socket_name
from hvdcpp._elastic.saved import Block
from hvdcpp._ipc import report

# What one state puts into a commit, by the names that docs/elastic.md lists.
Parts = dict[str, Block]

RANKS_PART = "ranks"

# Up to this size, a commit crosses a network about as fast as it is packed, so rank 0 waits for its arrival.
_AWAITED_BYTES = 1 << 20
_GO_ON, _LEAVE, _NOT_ON_DISK, _FAILED = range(4)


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

    def have_hosts_changed(self) -> bool:
        if self._link:
            self._link.read_pending()
        has_changed = self._link is not None and self._link.hosts_have_changed
        return bool(peers.broadcast_number(int(has_changed), "hvdcpp.check_host_updates"))

    def make(
        self,
        number: int,
        save: Callable[[], tuple[bytearray, int]],
        shared_parts: Callable[[], Parts],
        *,
        may_leave: bool = False,
        waits: bool = False,
        is_baseline: bool = False,
    ) -> None:
        """Commit the state of this number. No rank returns before the uploader holds the commit.

        `save` returns this rank's own part and its counters. Only rank 0 calls `shared_parts`. If either
        raises on any rank, all ranks raise and keep the commit before. With `may_leave`, all ranks raise
        HostsUpdatedInterrupt if the hosts have changed. With `waits`, they return once the commit is on disk.
        """
        outcome, error = _GO_ON, "rank 0's error says why"
        with rollback.all_or_nothing():
            own_parts, counters = self._save_everywhere(save)
            failure = next(filter(failures.is_description, own_parts), None)
            if self._link and failure is None:
                try:
                    parts = {**shared_parts(), RANKS_PART: Block(layout.join(own_parts))}
                    rollback.assign(self, "_parts", {**self._parts, number: parts})
                    if self._offer(self._link, counters, is_baseline, may_leave):
                        outcome = _LEAVE
                    elif waits and (error := self._link.await_storage()):
                        outcome = _NOT_ON_DISK
                except Exception as own_error:
                    _share_outcome(_FAILED, failures.describe(own_error))
                    raise
            outcome, failure = _share_outcome(_FAILED if failure else outcome, failure)
            if failure:
                raise failures.rebuild(failure)
        self.is_fresh = False
        if outcome == _NOT_ON_DISK:
            raise OSError(f"commit(wait=True): the commit is made, but it is not on disk: {error}")
        if outcome == _LEAVE:
            self.has_left = True
            raise HostsUpdatedInterrupt

    def _save_everywhere(self, save: Callable[[], tuple[bytearray, int]]) -> tuple[list[layout.Bytes], int]:
        """Rank 0 gets every rank's own part, or in its place the description of that rank's error."""
        try:
            if self._link:
                self._link.read_pending()  # This frees the memory of commits that have been uploaded.
            own_part, counters = save()
        except Exception as error:
            parts = peers.gather_bytes(failures.describe(error), "hvdcpp.commit.ranks")
            _share_outcome(_FAILED, next(filter(failures.is_description, parts), None))
            raise
        return peers.gather_bytes(own_part, "hvdcpp.commit.ranks"), counters

    def _offer(self, link: agent_link.AgentLink, counters: int, is_baseline: bool, may_leave: bool) -> bool:
        """Returns whether the ranks are to leave for other hosts."""
        blocks = _assemble(self._parts)
        link.read_pending()
        is_last = may_leave and link.hosts_have_changed
        link.offer(blocks, counters, is_baseline, is_last)
        if is_last or (link.resume.is_remote and sum(len(b.view) for b in blocks) <= _AWAITED_BYTES):
            link.await_receipt()
        return is_last


def _share_outcome(outcome: int, failure: layout.Bytes | None) -> tuple[int, layout.Bytes | None]:
    """Returns rank 0's arguments."""
    outcome = peers.broadcast_number(outcome, "hvdcpp.commit")
    if outcome != _FAILED:
        return outcome, None
    return outcome, peers.broadcast_bytes(bytearray(failure or b""), "hvdcpp.commit.failure")


_commits: Commits | None = None


def has_uploader() -> bool:
    """Whether this is rank 0 of a job whose commits hvdrun keeps."""
    return bool(socket_name()) and not is_child_of_rank()


def connect() -> Commits | None:
    """All ranks call it together. It returns None if hvdrun does not keep this job's commits."""
    global _commits
    if _commits is None:
        link = _open_link() if peers.rank() == 0 and has_uploader() else None
        restarts = peers.broadcast_number(link.resume.restarts if link else -1, "hvdcpp.restarts")
        _commits = Commits(link, restarts) if restarts >= 0 else None
        if _commits is not None:
            _report_uncaught_exceptions()
    return _commits


def _report_uncaught_exceptions() -> None:
    """Lets hvdrun restart the job at once, and not after Python's teardown, which takes most of a second."""
    show, pid = sys.excepthook, os.getpid()

    def show_and_report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        show(kind, error, trace)
        if isinstance(error, Exception) and not sys.flags.inspect and os.getpid() == pid:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            if (culprit := failures.rank_behind(error)) is not None:
                report("lost", culprit)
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
