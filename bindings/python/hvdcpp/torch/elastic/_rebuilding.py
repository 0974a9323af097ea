"""Packs whole objects for a process that lacks them, such as an optimizer that training has created."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import functools
import warnings
from collections.abc import Callable, Collection, Mapping
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hvdcpp._elastic.layout import Bytes
from hvdcpp._elastic.packing import unpack
from hvdcpp._elastic.saved import Saved
from hvdcpp.torch import _compat
from hvdcpp.torch._optimizer.wrap import DistributedOptimizer
from hvdcpp.torch._optimizer.wrapped import WrappedOptimizer, is_added_attribute
from hvdcpp.torch.elastic._references import References


def kind_of(value: object) -> tuple[object, ...]:
    """What two objects must have alike for one to load the state of the other."""
    parameters = value.named_parameters() if isinstance(value, nn.Module) else ()
    shapes = [
        (name, None if is_lazy(parameter) else tuple(parameter.shape)) for name, parameter in parameters
    ]
    return type(value).__name__, *shapes


def build_of(value: object) -> tuple[object, object]:
    """What two objects must have alike to also act the same. A scheduler's state lacks its functions."""
    return kind_of(value), _formula_of(value) if isinstance(value, LRScheduler) else None


def _formula_of(value: object) -> object:
    """The code of the functions in `value`, with the numbers that are bound to them."""
    if isinstance(value, LRScheduler):
        return type(value), [formula for item in vars(value).values() if (formula := _formula_of(item))]
    if isinstance(value, list):
        return [formula for item in value if (formula := _formula_of(item))]
    if isinstance(value, functools.partial):
        return _formula_of(value.func), _numbers_among([*value.args, *value.keywords.values()])
    if isinstance(value, FunctionType):
        bound = list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                bound.append(cell.cell_contents)
        code = value.__code__
        return code.co_code, code.co_names, _numbers_among([*code.co_consts, *bound])
    return None


def _numbers_among(values: list[object]) -> list[object]:
    return [value for value in values if isinstance(value, (int, float))]


def store_objects(
    saved: Saved,
    objects: Mapping[str, Any],
    keys: Collection[str],
    had_place: Callable[[str, int, int], bool],
) -> None:
    """Pack those of `objects` that have these keys. They keep referring to the others.

    `had_place(key, group, position)` tells whether the other process's optimizer has a parameter there.
    """
    packed = {key: value for key, value in objects.items() if key in keys}
    links = _Links({key: value for key, value in objects.items() if key not in keys}, packed.values())
    for key, value in objects.items():
        if isinstance(value, Optimizer) and key not in keys:
            for number, group in enumerate(value.param_groups):
                for position, parameter in enumerate(group["params"]):
                    if had_place(key, number, position):
                        links.by_id.setdefault(id(parameter), (key, "group", number, position))
    known = References(objects).by_id.keys() | links.by_id.keys()
    stranded = [
        key
        for key, value in packed.items()
        if isinstance(value, Optimizer)
        and not all(id(parameter) in known for group in value.param_groups for parameter in group["params"])
    ]
    for key in stranded:
        warnings.warn(f"after a restart, {_trains_copies(key)}", stacklevel=1)
    # Pickling the objects fills the list of wraps, so it comes after them.
    saved.store({"objects": packed, "wraps": links.wraps, "stranded": stranded}, links)


def rebuild_objects(packed: Bytes, objects: Mapping[str, Any]) -> dict[str, Any]:
    """The optimizers come back with an empty state, and wrapped as they were, which the ranks do together."""
    found = unpack(packed, References(objects))
    for key in found["stranded"]:
        if any(optimizer is found["objects"][key] for optimizer, _ in found["wraps"]):
            raise ValueError(_trains_copies(key))
    for optimizer, options in found["wraps"]:
        DistributedOptimizer(optimizer, **options)
    return dict(found["objects"])


def _trains_copies(key: str) -> str:
    return (
        f"the optimizer {key!r} would train copies of its parameters, because they are not in the state. "
        "Put their module into the same TorchState."
    )


class _Links(References):
    def __init__(self, objects: Mapping[str, Any], packed: Collection[object]) -> None:
        super().__init__(objects)
        self._packed_ids = set(map(id, packed))
        self.wraps: list[tuple[Optimizer, dict[str, Any]]] = []

    def reduce(self, value: object) -> Any:
        """torch pickles only three of an optimizer's attributes, but a subclass may need more."""
        if not isinstance(value, Optimizer):
            return NotImplemented
        plain_class: type = type(value)
        attributes = {name: item for name, item in vars(value).items() if not _is_added(name)}
        if isinstance(value, WrappedOptimizer):
            plain_class = value._plain_class
            if not any(value is optimizer for optimizer, _ in self.wraps):
                self.wraps.append((value, _options_of(value)))
        if id(value) in self._packed_ids and "state" in attributes:  # Its handler has the state.
            attributes["state"] = collections.defaultdict(dict)
        return copyreg._reconstructor, (plain_class, object, None), attributes  # type: ignore[attr-defined]


def _is_added(name: str) -> bool:
    """Whether the attribute is one that the wrap, a scheduler or a hook has put on the optimizer."""
    return name == "step" or is_added_attribute(name) or _compat.is_hook_table(name)


def _options_of(optimizer: WrappedOptimizer) -> dict[str, Any]:
    settings = optimizer._registration.settings
    return {
        "compression": settings.compression,
        "backward_passes_per_step": optimizer.backward_passes_per_step,
        "op": settings.op,
        "gradient_predivide_factor": settings.predivide,
        "sparse_as_dense": settings.sparse_as_dense,
        "process_set": settings.process_set,
        "shard": "force" if vars(optimizer).get("_hvd_is_forced") else settings.is_sharded,
    }
