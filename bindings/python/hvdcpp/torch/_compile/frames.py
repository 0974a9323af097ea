"""Keeps Dynamo out of hvdcpp's own code, which it could not compile, and would break its graph in."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from hvdcpp._core.collectives import Collectives
from hvdcpp.torch._compile import _compat
from hvdcpp.torch._compile._compat import set_frame_callback, skip_function


def hide_training_code() -> None:
    """Hides what autograd calls, which it does also when a compiled function has started the pass."""
    names = ("following", "gradients", "overlaps", "passes", "registration")
    hide_modules(*(f"hvdcpp.torch._optimizer.{name}" for name in names))
    if not _compat.CAN_SKIP_CALLEES:
        hide_modules("hvdcpp.torch._compat")
    if not _compat.CAN_TRACE_NATIVE_PROPERTIES:
        hide_modules("hvdcpp._core.session")


def hide_eager_calls() -> None:
    """Hides the calls that are no operators, so that a compiled function runs them as they are written."""
    skip_function(Collectives.submit, with_callees=True)
    hide_modules("hvdcpp._core.handles", "hvdcpp._core.objects")
    if not _compat.CAN_SKIP_CALLEES:
        # Such a Dynamo would trace what `submit` calls, and never finish the range check of an integer.
        hide_modules(*(f"hvdcpp.torch._collectives.{name}" for name in ("holds", "numbers", "tensors")))


def hide_modules(*names: str) -> None:
    """Hides the functions of these imported modules, and all that they call."""
    for name in names:
        module = sys.modules[name]
        for function in _functions_in(module, name):
            function = inspect.unwrap(function)  # The code of a decorator is not ours alone.
            skip_function(function, with_callees=True)


def _functions_in(owner: object, module_name: str) -> Iterator[FunctionType]:
    for member in vars(owner).values():
        value = member.fget if isinstance(member, property) else member
        value = value.__func__ if isinstance(value, staticmethod) else value
        if isinstance(value, (FunctionType, type)) and value.__module__ == module_name:
            yield from _functions_in(value, module_name) if isinstance(value, type) else [value]


@skip_function
def call_with(callback: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` under a callback that `set_frame_callback` has returned, as its caller would have."""
    previous = set_frame_callback(callback)
    try:
        return function(*args, **kwargs)
    finally:
        set_frame_callback(previous)
