"""Lets a packed value refer to a state's live objects, so that it does not come back with copies of them.

A reference is a tuple that starts with the key of an object's handler:

| reference                          | means                                      |
| ---------------------------------- | ------------------------------------------ |
| `(key,)`                           | the object itself                          |
| `(key, "module", name)`            | a submodule                                |
| `(key, "parameter", name)`         | a module's parameter                       |
| `(key, "group", group, position)`  | a parameter that only an optimizer holds   |
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from hvdcpp._elastic.packing import Links, Packer, Reference
from hvdcpp.torch.elastic._handlers import GeneratorHandler, handler_class_for


def needs_handler(value: object) -> bool:
    """Whether an object inside a value is restored in place. A generator there stays part of the value."""
    return type(value).__module__ != "builtins" and handler_class_for(value) not in (None, GeneratorHandler)


class References(Links):
    """Refers to `objects`, which are given by their keys, and to their parts."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects

    @functools.cached_property
    def by_id(self) -> dict[int, Reference]:
        found: dict[int, Reference] = {}
        for key, value in self._objects.items():
            found.setdefault(id(value), (key,))
        for key, value in self._objects.items():
            if isinstance(value, nn.Module):
                for name, module in value.named_modules():
                    found.setdefault(id(module), (key, "module", name))
                for name, parameter in value.named_parameters():
                    found.setdefault(id(parameter), (key, "parameter", name))
        return found

    def refer(self, value: object) -> Reference | None:
        return self.by_id.get(id(value))

    def resolve(self, reference: Reference) -> Any:
        key, *path = reference
        if key not in self._objects:
            raise ValueError(f"it holds {key!r}, which the state lacks")
        value = self._objects[key]
        if not path:
            return value
        if path[0] == "group":
            return value.param_groups[path[1]]["params"][path[2]]
        return value.get_submodule(path[1]) if path[0] == "module" else value.get_parameter(path[1])


class Search(References):
    """Also notes what a value holds. A value that holds `unknown` objects must be packed again."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        super().__init__(objects)
        self.used_keys: set[str] = set()
        self.found: dict[int, Any] = {}  # In the order of the pickle.
        self.unknown: dict[int, Any] = {}

    def refer(self, value: object) -> Reference | None:
        if not isinstance(value, nn.Parameter):
            is_plain_tensor = isinstance(value, Tensor) and not value.requires_grad
            if is_plain_tensor or handler_class_for(value) is None:
                return None
        if reference := super().refer(value):
            self.used_keys.add(reference[0])
        elif needs_handler(value):
            self.unknown[id(value)] = value
            reference = ("",)
        else:
            return None
        self.found[id(value)] = value
        return reference

    def through(self, value: object) -> Search:
        Packer(value, self)
        return self
