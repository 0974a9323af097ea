"""Notices an optimizer that combines several parameters into one number, as a global gradient norm does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hvdcpp.torch import _compat

# A tensor's origin is the index of the one parameter that it was computed from, or else this value.
_SEVERAL = -1


def watching_for_global_norm(
    parameters: Iterable[Tensor], on_found: Callable[[], None]
) -> contextlib.AbstractContextManager[object]:
    """Calls `on_found` at its end if such a number was computed inside it. Only tensors are followed."""
    if torch.compiler.is_compiling() or not _compat.CAN_WATCH_OPERATORS:
        return contextlib.nullcontext()
    return _Watch(parameters, on_found)


class _Watch(_compat.DispatchMode):
    def __init__(self, parameters: Iterable[Tensor], on_found: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_found = on_found
        self._has_found = False
        self._origins = WeakIdKeyDictionary()
        for index, parameter in enumerate(parameters):
            self._origins.update((tensor, index) for tensor in _tensors([parameter, parameter.grad]))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        if self._has_found:
            self._on_found()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _compat.is_foreach_operator(func):
            for index, output in enumerate(args[0] if result is None else result):
                self._derive(output, [arg[index] if isinstance(arg, (list, tuple)) else arg for arg in args])
        elif not self._takes_from_batch(func, args, result):
            self._derive(result, args[1:] if func is torch.ops.aten.copy_.default else args)
        return result

    def _takes_from_batch(self, func: Any, args: Any, result: object) -> bool:
        """A part of a batch may stem from one parameter, so its origin is unknown."""
        if not func.is_view or self._origins.get(args[0]) != _SEVERAL:
            return False
        return all(part.numel() < args[0].numel() for part in _tensors(result))

    def _derive(self, outputs: object, inputs: object) -> None:
        origins = {self._origins.get(tensor) for tensor in _tensors(inputs)} - {None}
        if not origins:
            return
        origin = origins.pop() if len(origins) == 1 else _SEVERAL
        for output in _tensors(outputs):
            self._origins[output] = origin
            # A larger tensor may only be a batch of parameters, each of which is still updated alone.
            self._has_found |= origin == _SEVERAL and output.numel() == 1


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
