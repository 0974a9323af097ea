"""The runtime's group behind one process group: its calls on tensors, and its end."""

from __future__ import annotations

import atexit
import collections
import contextlib
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor

from hvdcpp import _native
from hvdcpp._core import sharing
from hvdcpp._core.call_sites import line_of_caller
from hvdcpp._native import ALLREDUCE, REDUCE, REDUCESCATTER, SEND
from hvdcpp.torch._collectives.tensors import collectives, resolved
from hvdcpp.torch._distributed import daemons
from hvdcpp.torch._distributed.errors import at_line
from hvdcpp.torch._distributed.reductions import SUM
from hvdcpp.torch._distributed.start import World
from hvdcpp.torch._distributed.work import FINISHED, AnyTransfer, FailedTransfer, Work

_export = collectives.export
_REDUCTIONS = (ALLREDUCE, REDUCE, REDUCESCATTER)
# How long the end of a group or of the program waits for collectives and sends that nobody has waited for.
_SECONDS_TO_DRAIN = 10.0
# The runtime reads a time limit of 0 as none.
_SHORTEST_TIME_LIMIT = 1e-3

_open: set[Communicator] = set()
# torch may give a new group the name of one that was destroyed.
_uses_of_key: collections.Counter[str] = collections.Counter()


def _export_detached(tensor: Tensor, reduces: bool) -> Any:
    """A capsule that keeps the memory alive even if the caller assigns to `tensor.data`."""
    return _export(tensor.detach(), reduces)


def time_limit(timeout: timedelta) -> float:
    return max(timeout.total_seconds(), _SHORTEST_TIME_LIMIT)


def _start(begin: Callable[..., _native.Transfer], *arguments: object) -> AnyTransfer:
    """A failure of the group goes to the Work, whether it came just before this call or just after."""
    try:
        return begin(*arguments)
    except _native.HorovodInternalError as error:
        return FailedTransfer(error)


class Communicator:
    """`ranks` are the members' ranks in torch's world, and `rank` is this process's place among them."""

    def __init__(
        self, world: World, name: str, ranks: Sequence[int], rank: int, timeout: timedelta, owns_world: bool
    ) -> None:
        self.rank, self.size, self.timeout = rank, len(ranks), timeout
        self.global_rank = ranks[rank]
        self.collectives_called = 0
        self._world, self._ranks, self._owns_world = world, ranks, owns_world
        key = world.key(f"{name}/{hash(tuple(ranks))}")
        _uses_of_key[key] += 1
        key += f"/{_uses_of_key[key]}"
        try:
            self._group = _native.Group(world.session, key, world.ranks_of(ranks), time_limit(timeout))
        except _native.HorovodInternalError as error:
            readable = type(error)(str(error).replace(key, name))
            raise at_line(readable, self.global_rank, line_of_caller()) from None
        self._started: collections.deque[AnyTransfer] = collections.deque()
        # Sends end in any order, so a slow one must not keep the tensors of later calls alive.
        self._sends: dict[AnyTransfer, None] = {}
        self._lock = threading.Lock()
        # torch destroys its groups in any order, and each needs the runtime to its end.
        sharing.hold(world.session)
        _open.add(self)
        # A child of `multiprocessing` skips `atexit`.
        self._at_exit = multiprocessing.util.Finalize(None, _drain_at_exit, exitpriority=1)
        daemons.wait_at_exit(os.getpid())

    def split(self, name: str, members: Sequence[int], timeout: timedelta) -> Communicator:
        """A group of some members, given by their places. This process is one of them."""
        ranks = [self._ranks[member] for member in members]
        return Communicator(self._world, name, ranks, members.index(self.rank), timeout, owns_world=False)

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(time_limit(timeout))
        self.timeout = timeout

    def collective(
        self,
        kind: int,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        options: Any,
        op: int = SUM,
        root: int = 0,
        splits: list[int] | None = None,
        received_splits: list[int] | None = None,
        results: list[Any] | None = None,
        finish: Callable[[], None] | None = None,
    ) -> Any:
        """Runs or starts it, as c10d's `options` say, and returns its Work. With no outputs it is in place.

        `finish` is called once the outputs are written. The future gives `results`, or else the outputs.
        """
        self.collectives_called += 1
        reduces = kind in _REDUCTIONS
        # An older torch lacks the flag in most options. Its C++ then mostly waits at once.
        is_async = getattr(options, "asyncOp", None)
        timeout = options.timeout
        limit = 0.0 if timeout.days < 0 else time_limit(timeout)
        try:
            export = _export if is_async is False else _export_detached
            sources = [export(tensor, reduces) for tensor in inputs]
            targets = [export(tensor, reduces) for tensor in outputs]
            # torch resolves conjugate and negative views, except in lists of lists.
            if None in sources:
                sources = [export(resolved(tensor), reduces) for tensor in inputs]
            if None in targets:
                raise ValueError("cannot write a result into a conjugate or negative view. Pass a clone().")
            if is_async is False:
                self._group.run(kind, sources, targets, op, 1.0, root, 0, splits, received_splits, limit)
                if finish is not None:
                    finish()
                return FINISHED
            begin = self._group.start if is_async else self._group.start_soon
            transfer = _start(begin, kind, sources, targets, op, 1.0, root, 0, splits, received_splits, limit)
        except (ValueError, _native.HorovodInternalError) as error:
            raise at_line(error, self.global_rank, line_of_caller()) from None
        self._started.append(transfer)
        self.forget_finished()
        return Work(self, transfer, list(outputs or inputs) if results is None else results, finish)

    def send_or_receive(
        self, kind: int, tensor: Tensor, peer: int, tag: int, blocks: bool, limit: float = 0.0
    ) -> Any:
        """`kind` is SEND or RECEIVE. `limit` is in seconds, and 0 stands for the group's."""
        try:
            capsules = [(_export if blocks else _export_detached)(tensor, False)]
            if blocks:
                self._group.run(kind, capsules, (), SUM, 1.0, peer, tag, None, None, limit)
                return FINISHED
            transfer = _start(self._group.start, kind, capsules, (), SUM, 1.0, peer, tag, None, None, limit)
        except (ValueError, _native.HorovodInternalError) as error:
            raise at_line(error, self.global_rank, line_of_caller()) from None
        if kind == SEND:
            self.forget_finished()
            with self._lock:
                self._sends[transfer] = None
        return Work(self, transfer, [tensor])

    def forget_finished(self, finished: AnyTransfer | None = None) -> None:
        """Lets go of `finished` and of the oldest calls that are done, and so of their tensors."""
        with self._lock:
            if finished is not None:
                self._sends.pop(finished, None)
            while self._sends and (oldest := next(iter(self._sends))).poll():
                del self._sends[oldest]
            while self._started and self._started[0].poll():
                self._started.popleft()

    def drain(self) -> None:
        """Lets the started collectives and sends finish, since other ranks may be waiting for them."""
        deadline = time.monotonic() + _SECONDS_TO_DRAIN
        for transfer in self._take_started():
            with contextlib.suppress(ValueError, RuntimeError):  # The error belongs to the Work.
                transfer.wait(max(deadline - time.monotonic(), _SHORTEST_TIME_LIMIT))

    def _take_started(self) -> list[AnyTransfer]:
        with self._lock:
            transfers = [*self._started, *self._sends]
            self._started.clear()
            self._sends.clear()
        return transfers

    def close(self) -> None:
        """Fails what is pending. The runtime ends with its last user. May be called twice."""
        if self not in _open:
            return
        _open.remove(self)
        self._at_exit.cancel()
        self._group.close()
        self._take_started()
        if self._owns_world:
            self._world.close()
        sharing.release(self._world.session)


@atexit.register
def _drain_at_exit() -> None:
    daemons.note_callers()
    if not hasattr(sys, "last_value"):  # After an uncaught exception, the other ranks should learn of it.
        for communicator in list(_open):
            communicator.drain()


os.register_at_fork(after_in_child=_open.clear)
