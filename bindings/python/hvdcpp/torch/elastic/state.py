"""`TorchState`, and the registry of handlers for the objects in it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hvdcpp._core import rank
from hvdcpp._elastic.commits import Parts
from hvdcpp._elastic.packing import unpack
from hvdcpp._elastic.saved import Saved
from hvdcpp._elastic.state import ObjectState, broadcast_packed, compare_names, named_blocks
from hvdcpp.torch.elastic._handlers import (
    ModelStateHandler,
    OptimizerStateHandler,
    SamplerStateHandler,
    StateHandler,
    fallback_handler,
)
from hvdcpp.torch.elastic.sampler import ElasticSampler

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]

_OBJECT_PREFIX, _ATTRIBUTES_PREFIX = "object/", "attributes/"

_registry: list[tuple[type, type[StateHandler]]] = [
    (nn.Module, ModelStateHandler),
    (Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> list[tuple[type, type[StateHandler]]]:
    """Pairs of a type and the handler class for its objects. The first match wins."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    """Replace the registry. States that exist already keep their handlers."""
    global _registry
    entries = list(registry)
    for _, handler in entries:
        if not (isinstance(handler, type) and issubclass(handler, StateHandler)):
            raise ValueError(f"set_handler_registry: {handler!r} is not a subclass of StateHandler.")
    _registry = entries


def _handler_class(value: object) -> type[StateHandler] | None:
    return next((handler for kind, handler in _registry if isinstance(value, kind)), fallback_handler(value))


class TorchState(ObjectState):
    """The state of a training loop. Keywords become attributes, and it saves when it is built.

    Modules, optimizers, samplers, random number generators, parameters and whatever has a `state_dict` are
    restored in place, and assigning another one to its attribute saves that. The rest return as copies.
    """

    def __init__(
        self, model: nn.Module | None = None, optimizer: Optimizer | None = None, **kwargs: Any
    ) -> None:
        entries = {"model": model, "optimizer": optimizer, **kwargs}
        self._check_names(entries)
        self._handlers: dict[str, StateHandler] = {}
        for name, value in entries.items():
            if handler_class := _handler_class(value):
                setattr(self, name, value)
                self._handlers[name] = handler_class(value)
        values = {name: value for name, value in entries.items() if name not in self._handlers}
        super().__init__(broadcast_packed, rank, **values)
        for handler in self._handlers.values():
            if handler._packed_copy is None:
                handler.save()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def _commit_parts(self) -> Parts:
        holders: dict[str, Saved | None] = {}
        for name, handler in self._handlers.items():
            holders[_OBJECT_PREFIX + name] = handler._packed_copy
            holders[_ATTRIBUTES_PREFIX + name] = handler._saved_attributes()
        return {**super()._commit_parts(), **named_blocks(holders)}

    def _adopt_parts(self, parts: Parts) -> None:
        compare_names([name.partition("/")[2] for name in parts if "/" in name], self._handlers)
        super()._adopt_parts(parts)
        for name, handler in self._handlers.items():
            if handler._packed_copy and _OBJECT_PREFIX + name in parts:
                handler._packed_copy.block = parts[_OBJECT_PREFIX + name]
            if _ATTRIBUTES_PREFIX + name in parts:
                handler._adopt_attributes(unpack(parts[_ATTRIBUTES_PREFIX + name].view))

    def _counter_holders(self) -> list[object]:
        held = [value for handler in self._handlers.values() for value in handler._counter_holders()]
        return [*super()._counter_holders(), *held]

    def _own_state(self) -> dict[str, Any]:
        return {name: handler._own_state() for name, handler in self._handlers.items()}

    def _resume_own(self, own: dict[str, Any]) -> None:
        for name, handler in self._handlers.items():
            handler._resume_own(own.get(name))
