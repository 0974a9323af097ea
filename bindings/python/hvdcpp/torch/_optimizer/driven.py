"""Optimizers that drive others, as Lookahead and SAM do."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from hvdcpp.torch import _compat
from hvdcpp.torch._optimizer.subclass import attributes_of
from hvdcpp.torch._optimizer.wrapped import WrappedOptimizer


def driven_optimizers(optimizer: Optimizer) -> Iterator[tuple[str, Optimizer]]:
    """The other optimizers that it holds, alone or in a list or dict, each with the attribute's name."""
    for name, value in attributes_of(optimizer).items():
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, (dict, list, tuple)) else [value]:
            if isinstance(item, Optimizer) and item is not optimizer:
                yield name, item


def follow_driven_steps(driver: WrappedOptimizer) -> list[RemovableHandle]:
    """Makes a step of a driven optimizer count as the driver's, if the driver's `step()` is not running.

    SAM's `second_step()` updates the weights that way, and the loop never calls `step()`.
    """
    reference = weakref.ref(driver)

    def bypassed(driven: Optimizer) -> WrappedOptimizer | None:
        driver = reference()
        if driver is None or driver._hvd_is_stepping or isinstance(driven, WrappedOptimizer):
            return None
        return driver

    def before(driven: Optimizer, args: Any, kwargs: Any) -> Any:
        if (driver := bypassed(driven)) is None:
            return None
        args, kwargs, has_closure = driver._hvd_begin_step(args[1:], kwargs)
        driver._hvd_before_driven_update(has_closure)
        return (driven, *args), kwargs

    def after(driven: Optimizer, *_: object) -> None:
        if (driver := bypassed(driven)) is not None:
            driver._hvd_after_driven_update()
            driver._registration.end_step()

    handles = []
    for driven in _hookable(driver, {id(driver)}):
        handles += [driven.register_step_pre_hook(before), driven.register_step_post_hook(after)]
    return handles


def _hookable(driver: Optimizer, seen: set[int]) -> Iterator[Optimizer]:
    """The nearest driven optimizers whose `step()` runs hooks, and that update the driver's parameters."""
    parameters = {parameter for group in driver.param_groups for parameter in group["params"]}
    for _, driven in driven_optimizers(driver):
        if id(driven) in seen or not any(p in parameters for g in driven.param_groups for p in g["params"]):
            continue
        seen.add(id(driven))
        if _compat.has_step_hooks(driven, type(driven)):
            yield driven
        else:
            yield from _hookable(driven, seen)
