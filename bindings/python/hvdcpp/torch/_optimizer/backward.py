"""Notices when a backward pass ends or is abandoned, and tells the reducers."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from hvdcpp import _native
from hvdcpp._core import on_shutdown
from hvdcpp._core.session import session


class _EndOfGraph:
    """The callback that autograd runs when a graph ends. If backward raises, autograd drops it uncalled."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._on_drop = weakref.finalize(self, passes.abandon)
        self._on_drop.atexit = False

    def __call__(self) -> None:
        if self._on_drop.detach() is not None:
            self._passes.on_end_of_graph()

    def cancel(self) -> None:
        self._on_drop.detach()


class Passes:
    """The backward pass under way, if any, and the reducers that hear of it."""

    def __init__(self) -> None:
        self.is_watched = False
        self._callback: weakref.ref[_EndOfGraph] | None = None
        self._groups: dict[int, _native.ReducerGroup] = {}
        self._relays: list[RemovableHandle] = []

    def group(self, process_set_id: int) -> _native.ReducerGroup:
        if process_set_id not in self._groups:
            self._groups[process_set_id] = _native.ReducerGroup(session(), process_set_id)
            # Ranks wait for one set at a time, so all must take the sets in one order.
            self._groups = dict(sorted(self._groups.items()))
        return self._groups[process_set_id]

    def watch(self, *_: Any) -> None:
        """Call it from within backward, unless `is_watched`."""
        if self.is_watched:
            return
        self.is_watched = True
        callback = _EndOfGraph(self)
        self._callback = weakref.ref(callback)
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    def on_end_of_graph(self) -> None:
        self._stop_watching()
        enclosing = torch._C._current_autograd_node()
        if enclosing is not None:
            # A reentrant checkpoint's inner graph has ended. Watch again from a node of the outer one: old
            # versions of torch do not call a hook that is put on the running node.
            following = (node for node, _ in enclosing.next_functions if node is not None)
            self._relays = [
                enclosing.register_hook(self.watch),
                *(n.register_prehook(self.watch) for n in following),
            ]
            return
        try:
            for group in self._groups.values():
                group.end_pass()
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        self._stop_watching()
        for group in self._groups.values():
            group.abandon_pass()

    def abandon_if_over(self) -> None:
        """Catches a pass that raised while autograd held no callback to drop, or has not dropped it yet."""
        if (self.is_watched or self._relays) and torch._C._current_graph_task_id() == -1:
            self.abandon()

    def _stop_watching(self) -> None:
        self.is_watched = False
        callback = None if self._callback is None else self._callback()
        if callback is not None:
            callback.cancel()
        while self._relays:
            self._relays.pop().remove()

    def reset(self) -> None:
        self._stop_watching()
        self._groups = {}


passes = Passes()
on_shutdown(passes.reset)
