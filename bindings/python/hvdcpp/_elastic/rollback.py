"""Makes a save take effect as a whole or not at all, though many objects each replace their own copy."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_undo_steps: ContextVar[list[Callable[[], object]] | None] = ContextVar("undo_steps", default=None)


@contextlib.contextmanager
def all_or_nothing() -> Iterator[None]:
    """If the block raises, or later a block around it, what it has passed to `on_failure` is called."""
    outer = _undo_steps.get()
    steps: list[Callable[[], object]] = []
    token = _undo_steps.set(steps)
    try:
        yield
    except BaseException:
        while steps:
            steps.pop()()
        raise
    finally:
        _undo_steps.reset(token)
    if outer is not None:
        outer += steps


def on_failure(undo: Callable[[], object]) -> None:
    if (steps := _undo_steps.get()) is not None:
        steps.append(undo)


def assign(owner: object, name: str, value: object) -> None:
    """Set an attribute, which a failure sets back."""
    on_failure(functools.partial(setattr, owner, name, getattr(owner, name, None)))
    setattr(owner, name, value)
