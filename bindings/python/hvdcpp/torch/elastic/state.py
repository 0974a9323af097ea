"""`TorchState`, and the registry of handlers for the objects in it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hvdcpp._core import rank
from hvdcpp._elastic import peers, rollback
from hvdcpp._elastic.commits import Parts
from hvdcpp._elastic.layout import Bytes
from hvdcpp._elastic.packing import pack, unpack
from hvdcpp._elastic.saved import Block, Saved
from hvdcpp._elastic.state import ObjectState, broadcast_packed, compare_names, named_blocks
from hvdcpp.torch.elastic import _handlers
from hvdcpp.torch.elastic._groups import FirstGroups, apply_changes
from hvdcpp.torch.elastic._handlers import (
    ModelStateHandler,
    OptimizerStateHandler,
    SamplerStateHandler,
    StateHandler,
    handler_class_for,
)
from hvdcpp.torch.elastic._nested_module import NestedModuleHandler
from hvdcpp.torch.elastic._objects import Objects, is_nested, warn_of_rebuilt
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
_REBUILT_PART, _CHANGES_PART = "rebuilt", "changes"


def get_handler_registry() -> list[tuple[type, type[StateHandler]]]:
    """Pairs of a type and the handler class for its objects. The first match wins."""
    return _handlers.registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    """Replace the registry. States that exist already keep their handlers."""
    entries = list(registry)
    for _, handler in entries:
        if not (isinstance(handler, type) and issubclass(handler, StateHandler)):
            raise ValueError(f"set_handler_registry: {handler!r} is not a subclass of StateHandler.")
    _handlers.registry = entries


class TorchState(ObjectState):
    """The training state of a PyTorch loop: its model, its optimizer, and whatever you pass by keyword.

    Each keyword becomes an attribute, as in `TorchState(model, optimizer, epoch=0)`. The state is saved for
    the first time when it is made.

    Modules, optimizers, samplers, random number generators, parameters and whatever has a `state_dict` are
    restored in place, so your own references to them stay valid. If you assign another such object to the
    attribute, that one is saved. Except for generators, these objects may also be inside another value, such
    as a list, or replace an attribute that was None. All other values come back as copies.
    """

    def __init__(
        self, model: nn.Module | None = None, optimizer: Optimizer | None = None, **kwargs: Any
    ) -> None:
        entries = {"model": model, "optimizer": optimizer, **kwargs}
        self._check_names(entries)
        self._handlers: dict[str, StateHandler] = {}
        for name, value in entries.items():
            if handler_class := handler_class_for(value):
                setattr(self, name, value)
                self._handlers[name] = handler_class(value)
        values = {name: value for name, value in entries.items() if name not in self._handlers}
        super().__init__(broadcast_packed, rank, **values)
        for handler in self._handlers.values():
            if handler._packed_copy is None:
                handler.save()
        self._live_objects.save_groups()

    @functools.cached_property
    def _live_objects(self) -> Objects:
        """It is made on demand, since a state that release 0.1.0 has pickled lacks it."""
        return Objects(self._handlers)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._live_objects.replace(name, value)
        super().__setattr__(name, value)

    def save(self) -> None:
        with rollback.all_or_nothing():
            # A sharded optimizer is saved by all ranks together, so one failure must not skip the rest.
            errors: list[Exception] = []
            _collect_error(super().save, errors)
            for handler in self._live_objects.handlers().values():
                _collect_error(handler.save, errors)
            if errors:
                raise errors.pop(0)
            self._live_objects.save_groups()

    def restore(self) -> None:
        self._live_objects.restore_groups()
        for handler in self._live_objects.handlers().values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        self._store_values(self._named_values())
        self._live_objects.sync_nested()
        for handler in self._live_objects.handlers().values():
            handler.sync()
        super().sync()

    def _store_values(self, values: dict[str, Any]) -> None:
        self._live_objects.store_values(self._packed_values, values)

    def _unpack_values(self, packed: Bytes) -> Any:
        return unpack(packed, self._live_objects.references())

    def _broadcast_values(self) -> Any:
        own = self._packed_values.load(lambda packed: packed)
        packed = peers.broadcast_bytes(own, "hvdcpp.sync")
        return self._named_values() if peers.rank() == 0 else self._unpack_values(packed)

    def _begin_run(self) -> None:
        objects = self._live_objects
        if objects.first_groups is None:
            self._store_values(self._named_values())
            objects.first_groups = FirstGroups(objects.by_key())
        super()._begin_run()

    def _commit_parts(self) -> Parts:
        self._warn_of_unsaved_objects()
        objects = self._live_objects
        rebuilt_keys = objects.keys_to_rebuild()
        holders: dict[str, Saved | None] = {_REBUILT_PART: objects.pack_whole(rebuilt_keys)}
        for key, handler in objects.handlers().items():
            is_module = type(handler) in (ModelStateHandler, NestedModuleHandler)
            if not (is_module and key in rebuilt_keys):  # A rebuilt module has its weights.
                holders[_OBJECT_PREFIX + key] = handler._packed_copy
            holders[_ATTRIBUTES_PREFIX + key] = handler._saved_attributes()
        parts = {**super()._commit_parts(), **named_blocks(holders)}
        if changes := objects.first_groups and objects.first_groups.changes(objects.by_key(), rebuilt_keys):
            parts[_CHANGES_PART] = Block(pack(changes))
        return parts

    def _warn_of_unsaved_objects(self) -> None:
        if type(self).save is not TorchState.save:
            return  # The subclass may save them itself.
        for name, value in vars(self).items():
            is_keyword = name in self._handlers or name in self._value_names
            is_stateful = isinstance(value, (nn.Module, Optimizer, LRScheduler, ElasticSampler))
            if is_stateful and not is_keyword and not self._live_objects.references().refer(value):
                warnings.warn(
                    f"state.{name} will not survive a restart, because only the keywords of TorchState are "
                    f"saved. Pass {name}=None, or the object itself, when the state is built.",
                    stacklevel=1,
                )

    def _adopt_parts(self, parts: Parts) -> None:
        objects = self._live_objects
        rebuilt = objects.rebuild(parts[_REBUILT_PART].view) if _REBUILT_PART in parts else {}
        warn_of_rebuilt(list(rebuilt))
        keys = [*rebuilt, *(name.partition("/")[2] for name in parts if "/" in name)]
        compare_names([key for key in keys if not is_nested(key)], self._handlers)
        self._set_values({key: value for key, value in rebuilt.items() if not is_nested(key)})
        if _CHANGES_PART in parts:
            apply_changes(objects.by_key(), unpack(parts[_CHANGES_PART].view))
        super()._adopt_parts(parts)
        for key, handler in objects.handlers().items():
            if handler._packed_copy and _OBJECT_PREFIX + key in parts:
                handler._packed_copy.block = parts[_OBJECT_PREFIX + key]
            if _ATTRIBUTES_PREFIX + key in parts:
                handler._adopt_attributes(unpack(parts[_ATTRIBUTES_PREFIX + key].view))
        objects.save_groups()

    def _adopt_values(self, values: dict[str, Any]) -> None:
        relink = self._live_objects.relink
        super()._adopt_values({name: relink(value, getattr(self, name)) for name, value in values.items()})

    def _counter_holders(self) -> list[object]:
        handlers = self._live_objects.handlers().values()
        return [*super()._counter_holders(), *(held for each in handlers for held in each._counter_holders())]

    def _own_state(self) -> dict[str, Any]:
        return {key: handler._own_state() for key, handler in self._live_objects.handlers().items()}

    def _resume_own(self, own: dict[str, Any]) -> None:
        for key, handler in self._live_objects.handlers().items():
            handler._resume_own(own.get(key))


def _collect_error(save: Callable[[], None], errors: list[Exception]) -> None:
    try:
        save()
    except Exception as error:
        errors.append(error)
