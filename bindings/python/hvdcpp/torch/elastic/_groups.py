"""Which parameters are trained. A `state_dict` says neither what an optimizer holds nor what is frozen."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Optional

from torch import Tensor, nn
from torch.optim import Optimizer

from hvdcpp._elastic.packing import Reference
from hvdcpp.torch._optimizer.wrapped import WrappedOptimizer
from hvdcpp.torch.elastic._references import References

Group = dict[str, Any]
# An optimizer's groups, with None for a parameter that is not in the state.
_Layout = list[list[Optional[Reference]]]


class SavedGroups:
    """The groups of the optimizers among `objects` as they are now, for `restore` in this process."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._groups = [
            (value, [{**group, "params": list(group["params"])} for group in value.param_groups])
            for value in objects.values()
            if isinstance(value, Optimizer)
        ]
        modules = [value for value in objects.values() if isinstance(value, nn.Module) and self._groups]
        self._frozen = [p for module in modules for p in module.parameters() if not p.requires_grad]

    def restore(self, objects: Mapping[str, Any]) -> None:
        for optimizer, groups in self._groups:
            if any(optimizer is value for value in objects.values()):
                dropped = _regroup(optimizer, groups)
                for parameter in dropped:
                    parameter.grad = None
                for parameter in dropped.intersection(self._frozen) if dropped else ():
                    parameter.requires_grad_(False)


class FirstGroups:
    """The groups and the frozen parameters as the script sets them up at each start.

    A commit holds only what has changed since. So a script that is edited between runs keeps its edits.
    """

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._layouts, self._requires_grad = _describe(objects)

    def had_place(self, key: str, group: int, position: int) -> bool:
        layout = self._layouts.get(key, [])
        return group < len(layout) and position < len(layout[group])

    def changes(self, objects: Mapping[str, Any], rebuilt_keys: set[str]) -> dict[str, Any] | None:
        layouts, requires_grad = _describe(objects)
        groups = {}
        for key, layout in layouts.items():
            if key not in rebuilt_keys and layout != self._layouts.get(key, layout):
                self._check_reachable(key, layout)
                pairs = zip(objects[key].param_groups, layout)
                groups[key] = [{**group, "params": references} for group, references in pairs]
        flags = {
            reference: flag
            for reference, flag in requires_grad.items()
            if reference[0] not in rebuilt_keys and flag != self._requires_grad.get(reference, flag)
        }
        return {"groups": groups, "requires_grad": flags} if groups or flags else None

    def _check_reachable(self, key: str, layout: _Layout) -> None:
        for group, references in enumerate(layout):
            if any(r is None and not self.had_place(key, group, at) for at, r in enumerate(references)):
                warnings.warn(f"a restart cannot resume from this commit: {_outside(key)}", stacklevel=1)


def apply_changes(objects: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    """Repeat what `FirstGroups.changes` found in another process. All ranks call it together."""
    references = References(objects)
    for reference, flag in changes["requires_grad"].items():
        references.resolve(reference).requires_grad_(flag)
    for key, groups in changes["groups"].items():
        for number, group in enumerate(groups):
            try:
                group["params"] = [
                    references.resolve(reference or (key, "group", number, position))
                    for position, reference in enumerate(group["params"])
                ]
            except IndexError:
                raise ValueError(_outside(key)) from None
        _regroup(references.resolve((key,)), groups)


def _outside(key: str) -> str:
    return (
        f"the optimizer {key!r} has gained a parameter that is not in the state. Put its module into the "
        "state, or add the group before the function under @hvd.elastic.run is called."
    )


def _describe(objects: Mapping[str, Any]) -> tuple[dict[str, _Layout], dict[Reference, bool]]:
    by_id: dict[int, Reference] = {}
    requires_grad: dict[Reference, bool] = {}
    for key, value in objects.items():
        if isinstance(value, Tensor):
            by_id.setdefault(id(value), (key,))
        elif isinstance(value, nn.Module):
            for name, parameter in value.named_parameters():
                by_id.setdefault(id(parameter), (key, "parameter", name))
                requires_grad[key, "parameter", name] = parameter.requires_grad
    layouts = {
        key: [[by_id.get(id(parameter)) for parameter in group["params"]] for group in value.param_groups]
        for key, value in objects.items()
        if isinstance(value, Optimizer)
    }
    return layouts, requires_grad


def _regroup(optimizer: Optimizer, groups: Sequence[Group]) -> set[Tensor]:
    """Give the optimizer the parameters of `groups`. Returns those that it no longer holds."""
    before, wanted = ([group["params"] for group in each] for each in (optimizer.param_groups, groups))
    if list(map(len, before)) == list(map(len, wanted)) and all(
        all(map(operator.is_, *pair)) for pair in zip(before, wanted)
    ):
        return set()
    del optimizer.param_groups[len(groups) :]
    for group, parameters in zip(optimizer.param_groups, wanted):
        group["params"] = list(parameters)
    for group in groups[len(optimizer.param_groups) :]:
        optimizer.add_param_group({**group, "params": list(group["params"])})
    if isinstance(optimizer, WrappedOptimizer):
        optimizer._registration.follow()
    return set().union(*before).difference(*wanted)
