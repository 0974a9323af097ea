"""A backward pass under compiled autograd, which traces the hooks and drops the callback for its end.

So the hooks only note what the pass has reached, and the reducer hears of it afterwards.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hvdcpp.torch._optimizer.gradients import Gradients
from hvdcpp.torch._optimizer.passes import passes

_accumulated: list[Tensor] = []


def _note(parameter: Tensor) -> None:
    _accumulated.append(parameter)


def _do_nothing(_: Tensor) -> None:
    return


def _replace(handle: RemovableHandle, hook: Any, undo: contextlib.ExitStack) -> Any:
    """Returns the hook that was there. The replacement keeps its place among the user's."""
    hooks: Any = handle.hooks_dict_ref()
    original, hooks[handle.id] = hooks[handle.id], hook
    undo.callback(hooks.__setitem__, handle.id, original)
    return original


@contextlib.contextmanager
def without_guards(all_gradients: Sequence[Gradients]) -> Iterator[None]:
    """A guard is native code, at which the graph would break."""
    with contextlib.ExitStack() as undo:
        for gradients in all_gradients:
            for _, _, guard in gradients.handles():
                if guard is not None:
                    _replace(guard, _do_nothing, undo)
        yield


@contextlib.contextmanager
def compiled_pass(all_gradients: Sequence[Gradients], reached: set[Tensor]) -> Iterator[None]:
    """`reached` has the leaves into which the pass may accumulate."""
    reports: dict[Tensor, list[Any]] = {}
    with without_guards(all_gradients), contextlib.ExitStack() as undo:
        for gradients in all_gradients:
            for index, hook, guard in gradients.handles():
                parameter = gradients.parameters[index]
                reports.setdefault(parameter, []).append(_replace(hook, _note, undo))
                if guard is not None and parameter in reached:
                    gradients.prepare(index)
        _accumulated.clear()
        undo.callback(_accumulated.clear)
        yield
        accumulated = dict.fromkeys(_accumulated)
    with passes.outside_autograd():
        for parameter in accumulated:
            for report in reports[parameter]:
                report(parameter)
