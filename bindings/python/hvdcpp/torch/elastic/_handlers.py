"""How each kind of object in a `TorchState` is saved, restored in place and synced."""

from __future__ import annotations

import copy
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from hvdcpp._elastic import counters, generators, peers, rollback, tensors
from hvdcpp._elastic.packing import unpack_in_place
from hvdcpp._elastic.restorable import Restorable
from hvdcpp._elastic.saved import Saved
from hvdcpp._elastic.state import broadcast_packed
from hvdcpp.torch import _compat
from hvdcpp.torch._optimizer.adasum import AdasumOptimizer
from hvdcpp.torch._optimizer.wrapped import WrappedOptimizer
from hvdcpp.torch._state import broadcast_optimizer_state, broadcast_parameters
from hvdcpp.torch.elastic.sampler import ElasticSampler

# The counters in these rise even when a script repeats committed work, so they are no sign of progress.
_CHANGED_BY_ANY_STEP = (nn.Module, Optimizer, LRScheduler, ReduceLROnPlateau, torch.amp.GradScaler)


class StateHandler(Restorable):
    """Saves, restores and synchronizes one object of a `TorchState`, which it has as `self.value`.

    To support a type of your own, define `save`, `restore` and `sync` in a subclass, and register it with
    `set_handler_registry`. What `save` puts into attributes of the handler is there again when `restore` is
    called, even in a new process.
    """

    _packed_copy: Saved | None = None

    def __init__(self, value: Any) -> None:
        self.value = value

    def set_value(self, value: Any) -> None:
        """Look after another object, and save it."""
        self.value = value
        self.save()

    def _own_state(self) -> Any:
        """What differs between ranks, and must be put back after `sync` has overwritten it."""
        return None

    def _resume_own(self, own: Any) -> None:
        """Put back what `_own_state` gave on this rank before the restart. A new rank gets None."""


class StateDictHandler(StateHandler):
    """For whatever has `state_dict` and `load_state_dict`, such as schedulers and `GradScaler`."""

    _packed_copy: Saved

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._packed_copy = Saved()
        self._packed_copy.store(self._get())
        self._counters = 0

    def save(self) -> None:
        state = self._get()
        self._packed_copy.store(state)
        if not isinstance(self.value, _CHANGED_BY_ANY_STEP):
            rollback.assign(self, "_counters", counters.checksum([state]))

    def restore(self) -> None:
        self._set(self._packed_copy.load())

    def sync(self) -> None:
        self._set(broadcast_packed(self._get()))

    def _counter_holders(self) -> list[object]:
        return [*super()._counter_holders(), self._counters]

    def _get(self) -> Any:
        return self.value.state_dict()

    def _set(self, state: Any) -> None:
        self.value.load_state_dict(state)


class ModelStateHandler(StateDictHandler):
    """The handler of a module. After a restart each rank has its own buffers back, such as BatchNorm's."""

    def restore(self) -> None:
        state = self._packed_copy.load(unpack_in_place)
        # These tensors are views of the saved copy. `load_state_dict` copies parameters, but a module may
        # hold on to anything else, such as its extra state, so the rest is copied here.
        weights = dict(self.value.named_parameters(remove_duplicate=False))
        state.update(copy.deepcopy({name: entry for name, entry in state.items() if name not in weights}))
        self._set(state)

    def sync(self) -> None:
        dense, others = {}, {}
        for name, entry in self._get().items():
            if _is_dense(entry) and not _compat.is_extra_state(name):
                dense[name] = entry
            elif not is_lazy(entry):
                others[name] = entry
        broadcast_parameters(dense, root_rank=0)
        if others:
            self.value.load_state_dict(broadcast_packed(others), strict=False)

    def _own_state(self) -> dict[str, Tensor]:
        return {} if peers.rank() == 0 else dict(_stored_buffers(self.value))

    @torch.no_grad()
    def _resume_own(self, own: dict[str, Tensor] | None) -> None:
        for name, buffer in _stored_buffers(self.value):
            if own and name in own:
                buffer.copy_(own[name])
        if own:
            self.save()


class OptimizerStateHandler(StateDictHandler):
    """The handler of an optimizer. With `shard=True`, all ranks must save together."""

    def sync(self) -> None:
        broadcast_optimizer_state(self.value, root_rank=0)

    def _get(self) -> Any:
        if not isinstance(self.value, WrappedOptimizer):
            return super()._get()
        self.value._hvd_consolidate(None)
        state = super()._get()
        if (held := self.value._registration.residuals) is not None:
            # Each rank commits its own. Copies from the script's consolidation would be counted twice.
            held.drop_others_from(state)
        return state

    def _set(self, state: Any) -> None:
        """Undoes torch's cast of each state to its parameter's dtype, which would round float32 moments."""
        super()._set(state)
        parameters = [parameter for group in self.value.param_groups for parameter in group["params"]]
        for index, parameter in enumerate(parameters):
            loaded = self.value.state.get(parameter, {})
            for key, exact in state.get("state", {}).get(index, {}).items():
                if isinstance(exact, Tensor) and isinstance(loaded.get(key), Tensor):
                    loaded[key] = exact.to(loaded[key].device)

    def _own_state(self) -> Any:
        """A rank's own are its int8 residuals, or with Adasum, where it steps alone, all of its state."""
        if not isinstance(self.value, WrappedOptimizer) or peers.rank() == 0:
            return None
        registration = self.value._registration
        if registration.residuals is not None:
            return registration.residuals.save(registration.in_groups(), with_others=False) or None
        return self._get() if isinstance(self.value, AdasumOptimizer) else None

    def _resume_own(self, own: Any) -> None:
        if own is not None and "state" in own:
            self._set({**self._get(), "state": own["state"]})
            self.save()
        elif isinstance(self.value, WrappedOptimizer) and (held := self.value._registration.residuals):
            held.resume_own(self.value._registration.in_groups(), own or {})
            self.save()  # On all ranks, as sharding needs.


class SamplerStateHandler(StateDictHandler):
    """The handler of an `ElasticSampler`, which after a restart yields only the rest of its epoch."""

    def _own_state(self) -> Any:
        return self.value._position() if isinstance(self.value, ElasticSampler) else None

    def _resume_own(self, own: Any) -> None:
        # All ranks take rank 0's position, since a new rank has none of its own.
        if (position := broadcast_packed(own)) and isinstance(self.value, ElasticSampler):
            self.value._resume(position)


class ParameterHandler(StateDictHandler):
    """For a tensor that an optimizer may hold."""

    def _get(self) -> Any:
        return self.value.detach()

    def _set(self, state: Any) -> None:
        self.value.detach().copy_(state)


class GeneratorHandler(StateDictHandler):
    """For random number generators, of which each rank keeps its own."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._fresh = self._get()

    def sync(self) -> None:
        pass

    def _counter_holders(self) -> list[object]:
        return []

    def _own_state(self) -> Any:
        return self._get()

    def _resume_own(self, own: Any) -> None:
        """`restore` gave every rank the state of rank 0. A new rank keeps it if the two were seeded alike."""
        is_seeded_alike = generators.are_equal(self._fresh, broadcast_packed(self._fresh))
        if own is not None or not is_seeded_alike:
            self._set(self._fresh if own is None else own)
            self.save()

    def _get(self) -> Any:
        if isinstance(self.value, random.Random):
            return self.value.getstate()
        return (
            self.value.bit_generator.state if hasattr(self.value, "bit_generator") else self.value.get_state()
        )

    def _set(self, state: Any) -> None:
        if isinstance(self.value, random.Random):
            self.value.setstate(state)
        elif hasattr(self.value, "bit_generator"):
            self.value.bit_generator.state = state
        else:
            self.value.set_state(state)


registry: list[tuple[type, type[StateHandler]]] = [
    (nn.Module, ModelStateHandler),
    (Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def handler_class_for(value: object) -> type[StateHandler] | None:
    return next((handler for kind, handler in registry if isinstance(value, kind)), _fallback_handler(value))


def _fallback_handler(value: object) -> type[StateHandler] | None:
    """The handler for an object that the registry does not know, or None if it may come back as a copy."""
    generator_types: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy_random := sys.modules.get("numpy.random"):
        generator_types += (numpy_random.Generator, numpy_random.RandomState)
    if isinstance(value, generator_types):
        return GeneratorHandler
    if isinstance(value, Tensor) and value.requires_grad and value.is_leaf:
        return ParameterHandler
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return StateDictHandler
    return None


def _is_dense(entry: object) -> bool:
    return isinstance(entry, Tensor) and not is_lazy(entry) and tensors.is_dense(entry)


def _stored_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The buffers that are part of the model's `state_dict`."""
    for prefix, module in model.named_modules():
        for name, buffer in _compat.persistent_buffers(module):
            if _is_dense(buffer):
                yield f"{prefix}.{name}" if prefix else name, buffer
