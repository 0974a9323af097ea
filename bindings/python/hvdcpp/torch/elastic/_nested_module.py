"""The handler of a module that lies inside a value of a `TorchState`.

The rest of the value comes back whole, and so must the data that such a module keeps outside its
`state_dict`, such as a metric's running totals.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from hvdcpp._elastic import peers, rollback
from hvdcpp._elastic.packing import pack, unpack
from hvdcpp._elastic.state import broadcast_packed
from hvdcpp.torch.elastic._handlers import ModelStateHandler

# By the name of the submodule and that of its attribute.
_Attributes = dict[tuple[str, str], Any]

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = (list, tuple, set, dict, collections.deque)
_TORCHS_NAMES = vars(nn.Module()).keys() - {"training"}


class NestedModuleHandler(ModelStateHandler):
    """A number or a text is carried only once it has changed, since a setting may differ between ranks."""

    def __init__(self, value: nn.Module) -> None:
        super().__init__(value)
        self.settings = {key: item for key, item in _plain_attributes(value) if type(item) in _SCALARS}
        self._packed_attributes = pack(self._attributes())
        self._carried_names = {"_packed_attributes"}

    def save(self) -> None:
        super().save()
        rollback.assign(self, "_packed_attributes", pack(self._attributes()))

    def restore(self) -> None:
        super().restore()
        self._assign(unpack(self._packed_attributes))

    def sync(self) -> None:
        super().sync()
        self._assign(broadcast_packed(self._attributes()))

    def _counter_holders(self) -> list[object]:
        return []  # These rise even when a script repeats committed work.

    def _own_state(self) -> dict[Any, Any]:
        """The attributes join the buffers, whose keys are no pairs."""
        return {} if peers.rank() == 0 else {**super()._own_state(), **self._attributes()}

    def _resume_own(self, own: dict[Any, Any] | None) -> None:
        if own is not None and peers.rank() != 0:
            self._assign({key: item for key, item in own.items() if isinstance(key, tuple)})
            self.save()
        super()._resume_own(own)

    def _attributes(self) -> _Attributes:
        return {
            key: item
            for key, item in _plain_attributes(self.value)
            if not (key in self.settings and _is_same(self.settings[key], item))
        }

    def _assign(self, attributes: _Attributes) -> None:
        """What is equal already stays the same object, which others may share."""
        modules = dict(self.value.named_modules())
        present = dict(_plain_attributes(self.value))
        for key, item in {**self.settings, **attributes}.items():
            module, name = modules.get(key[0]), key[1]
            # An attribute that has become more than data, such as a submodule, is left alone.
            is_due = not _is_same(present[key], item) if key in present else not hasattr(module, name)
            if module is not None and is_due:
                setattr(module, name, item)


def _plain_attributes(model: nn.Module) -> Iterator[tuple[tuple[str, str], Any]]:
    for prefix, module in model.named_modules():
        for name, item in vars(module).items():
            if name not in _TORCHS_NAMES and _is_plain(item, set()):
                yield (prefix, name), item


def _is_plain(value: Any, seen: set[int]) -> bool:
    """Whether `value` is mere data, of which a copy serves as well."""
    if type(value) in _SCALARS or id(value) in seen:
        return True
    if isinstance(value, Tensor):
        return type(value) is Tensor and not value.requires_grad
    if isinstance(value, _CONTAINERS) and type(value).__module__ in ("builtins", "collections"):
        seen.add(id(value))
        items = (*value, *value.values()) if isinstance(value, dict) else value
        return all(_is_plain(item, seen) for item in items)
    numpy = sys.modules.get("numpy")
    return bool(numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and not value.dtype.hasobject)


def _is_same(first: object, second: object) -> bool:
    if type(first) is not type(second):
        return False
    return first == second if type(first) in _SCALARS else pack(first) == pack(second)
