"""Notices when a backward pass ends or raises."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.hooks import RemovableHandle

from hvdcpp import _native
from hvdcpp._core import on_shutdown
from hvdcpp._core.session import session
from hvdcpp.torch import _compat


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
    """Notices when a backward pass ends or raises, and tells the runtime's optimizers."""

    # The native hook reads `is_watched` for every gradient, and a slot is the quickest to read.
    __slots__ = ("_callback", "_registry", "_relays", "is_watched")

    def __init__(self) -> None:
        self.is_watched = False
        self._callback: weakref.ref[_EndOfGraph] | None = None
        self._registry: _native.OptimizerRegistry | None = None
        self._relays: list[RemovableHandle] = []

    def registry(self) -> _native.OptimizerRegistry:
        if self._registry is None:
            self._registry = _native.OptimizerRegistry(session())
        return self._registry

    @property
    def is_under_way(self) -> bool:
        return self.is_watched or bool(self._relays)

    def before_pass(self) -> None:
        if self._registry is not None:
            self._registry.before_pass()

    def watch(self, *_: Any) -> None:
        """Asks autograd to report the end of the graph. Call it from within backward."""
        if self.is_watched:
            return
        self.is_watched = True
        callback = _EndOfGraph(self)
        self._callback = weakref.ref(callback)
        _compat.call_at_end_of_graph(callback)

    def on_end_of_graph(self) -> None:
        self._stop_watching()
        enclosing = _compat.current_autograd_node()
        if enclosing is not None:
            # A reentrant checkpoint's inner graph has ended. Watch again from a node of the outer one: old
            # versions of torch do not call a hook that is put on the running node.
            following = (node for node, _ in enclosing.next_functions if node is not None)
            self._relays = [
                enclosing.register_hook(self.watch),
                *(n.register_prehook(self.watch) for n in following),
            ]
            return
        self._end()

    @contextlib.contextmanager
    def outside_autograd(self) -> Iterator[None]:
        """The hooks that are called inside it make up one pass."""
        self.is_watched = True
        try:
            yield
        except BaseException:
            self.abandon()
            raise
        self.is_watched = False
        self._end()

    def _end(self) -> None:
        try:
            if self._registry is not None:
                self._registry.end_pass()
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        self._stop_watching()
        if self._registry is not None:
            self._registry.abandon_pass()

    def abandon_if_over(self) -> None:
        """Catches a pass that raised while autograd held no callback to drop, or has not dropped it yet."""
        if self.is_under_way and not _compat.is_in_backward():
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
        registry, self._registry = self._registry, None
        if registry is not None:
            registry.close()


passes = Passes()
on_shutdown(passes.reset)
