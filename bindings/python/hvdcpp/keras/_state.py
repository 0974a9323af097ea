"""The elastic state of a Keras model and its optimizer."""

from __future__ import annotations

from typing import Any

from hvdcpp._elastic import rollback
from hvdcpp._elastic.commits import Parts
from hvdcpp._elastic.packing import unpack
from hvdcpp._elastic.saved import Saved
from hvdcpp._elastic.state import ObjectState, named_blocks
from hvdcpp.keras import _variables
from hvdcpp.keras._distribution import distribution_of, shared_variables
from hvdcpp.keras._framework import has_base

_PART = "keras"
# A snapshot is {"version": 1, kind: [NumPy arrays, in Keras's order], ...}. It holds no object of hvdcpp's.
_VERSION = 1

_Groups = dict[str, list[Any]]


class KerasState(ObjectState):
    """A training state of a model's weights, its optimizer's variables, and any values given by keyword.

    The model must be built. The optimizer is by default the model's, and is built if it is not yet.
    """

    __module__ = "hvdcpp.keras.elastic"  # The public name, for pickles.

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not has_base(model, "Layer"):
            raise ValueError(f"{type(self).__name__} takes a Keras model, not {type(model).__name__}.")
        if not model.built:
            raise ValueError(f"{type(self).__name__}: the model is not built. Call model.build() first.")
        compiled = getattr(model, "optimizer", None)
        self.model = model
        self.optimizer = compiled if optimizer is None else optimizer
        # The loss scale that `compile()` has added belongs to the state too.
        self._outer_optimizer = compiled if _variables.unscaled(compiled) is optimizer else None
        self._saved_shared, self._saved_own = Saved(), Saved()
        super().__init__(**kwargs)
        self._save_variables()

    def save(self) -> None:
        with rollback.all_or_nothing():
            self._save_variables()
            super().save()

    def restore(self) -> None:
        self._load(self._shared(), self._saved_shared.load())
        self._load(self._own(), self._saved_own.load())
        super().restore()

    def sync(self) -> None:
        self._load(self._shared(), self._bcast_object(self._snapshot(self._shared())))
        super().sync()

    def _save_variables(self) -> None:
        self._saved_shared.store(self._snapshot(self._shared()))
        self._saved_own.store(self._snapshot(self._own()))

    def _built_optimizer(self) -> Any:
        """It is built at once, since its variables could not be set back to a time before they existed."""
        optimizer = self.optimizer
        if _variables.unscaled(self._outer_optimizer) is optimizer:
            optimizer = self._outer_optimizer
        if optimizer is not None:
            _variables.build(optimizer, self.model.trainable_weights)
        return optimizer

    def _shared(self) -> _Groups:
        _variables.refresh(self.model)
        local = self._own()["local weights"]
        return {
            "weights": _variables.without(_variables.only_variables(self.model.weights), local),
            "optimizer variables": shared_variables(self._built_optimizer(), local),
        }

    def _own(self) -> _Groups:
        """The variables that differ between ranks."""
        distribution = distribution_of(self._built_optimizer())
        accumulator = distribution and distribution.accumulator
        local = distribution.local_variables if distribution else []
        metrics = getattr(self.model, "metrics_variables", [])
        return {
            "seeds": _variables.without(self.model.variables, [*self.model.weights, *metrics]),
            "local weights": local,
            "optimizer variables of local weights": _variables.slots_of(self.optimizer, local),
            "gradient sums": accumulator.sums_for(self.model.trainable_weights) if accumulator else [],
        }

    def _snapshot(self, groups: _Groups) -> dict[str, Any]:
        values = {kind: _variables.read(self.model, variables) for kind, variables in groups.items()}
        return {"version": _VERSION, **values}

    def _load(self, groups: _Groups, snapshot: dict[str, Any]) -> None:
        if snapshot["version"] > _VERSION:
            raise ValueError(f"its Keras state has version {snapshot['version']}, which needs a later hvdcpp")
        for kind, variables in groups.items():
            if len(values := snapshot[kind]) != len(variables):
                raise ValueError(f"the state holds {len(values)} {kind}, but this rank has {len(variables)}")
            for variable, value in zip(variables, values):
                if tuple(variable.shape) != value.shape:
                    name = getattr(variable, "path", variable.name)
                    raise ValueError(
                        f"{name} has shape {tuple(variable.shape)}, but {value.shape} in the state"
                    )
        for kind, variables in groups.items():
            _variables.write(self.model, variables, snapshot[kind])

    def _commit_parts(self) -> Parts:
        return {**super()._commit_parts(), **named_blocks({_PART: self._saved_shared})}

    def _adopt_parts(self, parts: Parts) -> None:
        super()._adopt_parts(parts)
        if _PART not in parts:
            raise ValueError("it holds no Keras model")
        self._saved_shared.store(unpack(parts[_PART].view))

    def _own_state(self) -> dict[str, Any]:
        return {**super()._own_state(), _PART: self._saved_own.load()}

    def _resume_own(self, own: dict[str, Any]) -> None:
        super()._resume_own(own)
        if _PART in own:
            self._load(self._own(), own[_PART])
            self._saved_own.store(own[_PART])


class TensorFlowKerasState(KerasState):
    """A `KerasState`, under the name that `hvdcpp.tensorflow.elastic` has for it. `backend` is ignored."""

    __module__ = "hvdcpp.tensorflow.elastic"

    def __init__(self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, **kwargs)
