"""Callbacks for `model.fit`. Those that broadcast or average communicate, so every rank must have them."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from hvdcpp import _core
from hvdcpp.keras import _variables
from hvdcpp.keras._callback import Callback, Logs
from hvdcpp.keras._distribution import distribution_of, shared_variables
from hvdcpp.keras._framework import backend_of, has_base, keras

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BroadcastGlobalVariablesCallback(Callback):
    """Gives all ranks the weights and the optimizer state of `root_rank` at the start of training.

    It broadcasts after the first batch, when all variables exist. Variables that exist earlier are also
    broadcast before that batch, so that all ranks compute its gradients from the same weights. It covers
    every optimizer among the model's attributes. `local_variables` are left as they are, and `device` is
    ignored.
    """

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._local_variables = list(local_variables or ())
        self._has_paused_check = False

    def register_local_var(self, var: Any) -> None:
        """Leave `var`, and the optimizer's state for it, as they are on each rank."""
        self._local_variables.append(var)

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.broadcast_done:
            return
        model = self.model
        # One rank alone may have loaded a checkpoint, and so have variables that the others still lack.
        has_same_weights, has_same_optimizer, *_ = self._which_exist_everywhere()
        if has_same_weights and _weights_of(model):
            if not has_same_optimizer:
                _variables.build(model.optimizer, model.trainable_weights)
            self._broadcast()
        # Weights that the first step creates differ until this callback is called again. The replica check
        # spares only that one step.
        needs_pause = not model.built and int(getattr(model, "steps_per_execution", 1) or 1) > 1
        if any(_core.allgather_object(needs_pause, "needs_pause")):
            self._pause_check(True)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self.broadcast_done:
            self._broadcast()
            self.broadcast_done = True
            if self._has_paused_check:
                self._pause_check(False)
                self.model.make_train_function(force=True)  # The traced one has no check.

    def _pause_check(self, is_paused: bool) -> None:
        self._has_paused_check = is_paused
        for optimizer in _variables.optimizers_of(self.model):
            if distribution := distribution_of(optimizer):
                distribution.compares = not is_paused

    def _groups(self) -> list[list[Any]]:
        """The model's weights, and the variables of each of its optimizers."""
        model, local = self.model, self._local_variables
        _variables.refresh(model)
        optimizers = _variables.optimizers_of(model)
        # `model.variables` would add the seeds of dropout, which should differ between ranks.
        groups = [_weights_of(model), *(shared_variables(optimizer, local) for optimizer in optimizers)]
        return [_variables.without(group, local) for group in groups]

    def _which_exist_everywhere(self) -> list[bool]:
        gathered = _core.allgather_object(list(map(len, self._groups())), "variable_counts")
        return [len(set(counts)) == 1 for counts in zip(*gathered)]

    def _broadcast(self) -> None:
        weights, compiled, *others = self._groups()
        # Only the script knows which weights a further optimizer serves, so it cannot be built here.
        ready = itertools.compress(others, self._which_exist_everywhere()[2:])
        variables = [*weights, *compiled, *itertools.chain(*ready)]
        backend_of(self.model).broadcast_variables(variables, self.root_rank)


def _weights_of(model: Any) -> list[Any]:
    try:
        return _variables.only_variables(model.weights)
    except ValueError:  # In tf_keras, the model is not built.
        return []


class MetricAverageCallback(Callback):
    """At the end of an epoch, replaces each number in the logs by its mean over the ranks that have it.

    List it before the callbacks that read the logs, such as EarlyStopping. `device` is ignored.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        own = {key: array for key, value in logs.items() if (array := _as_numbers(value)) is not None}
        gathered = _core.allgather_object(own, "MetricAverageCallback")
        for key in dict.fromkeys(key for metrics in gathered for key in metrics):
            arrays = [metrics[key] for metrics in gathered if key in metrics]
            if len(shapes := {array.shape for array in arrays}) > 1:
                raise ValueError(f"cannot average the metric {key!r}, whose shapes are {sorted(shapes)}.")
            mean = np.mean(arrays, axis=0)
            logs[key] = mean if mean.ndim else float(mean)


def _as_numbers(value: Any) -> Any:
    """A float64 array, or None for a value such as a text."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().double()
    if not (isinstance(value, (numbers.Real, list, tuple)) or hasattr(value, "__array__")):
        return None
    try:
        return np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError):
        return None


class LearningRateScheduleCallback(Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)`, and logs it as `lr`.

    It acts from `start_epoch` up to, but not including, `end_epoch`. If `multiplier` is a number m, it stands
    for `m ** (epoch - start_epoch)`. With `staircase=False`, the rate is set for each batch, and `epoch` has
    a fraction. `momentum_correction` scales the momentum of SGD and RMSprop by the ratio of the new rate to
    the old one, for one batch.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError(f"{type(self).__name__}: initial_lr is None. Pass a learning rate.")
        self.initial_lr = initial_lr
        self.multiplier: Callable[[float], float] = (
            multiplier if callable(multiplier) else lambda epoch: multiplier ** (epoch - start_epoch)
        )
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0
        self._steps = 1
        self._momentum_to_restore: Any = None

    def on_train_begin(self, logs: Logs = None) -> None:
        optimizer = self._optimizer()
        if has_base(vars(optimizer).get("_learning_rate"), "LearningRateSchedule") or not hasattr(
            optimizer.learning_rate, "assign"
        ):
            raise ValueError(
                f"{type(self).__name__} cannot set a learning rate that is a schedule or a function. Give "
                "the optimizer a number."
            )
        if not self.staircase:
            self._steps = self.steps_per_epoch or self.params.get("steps") or self._count_steps()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch = self.current_epoch
        is_active = self.start_epoch <= epoch and (self.end_epoch is None or epoch < self.end_epoch)
        if is_active and (batch == 0 or not self.staircase):
            self._set_rate(self.initial_lr * self.multiplier(epoch + batch / self._steps if batch else epoch))

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._momentum_to_restore is not None:
            optimizer = self._optimizer()
            _variables.write(optimizer, [optimizer.momentum], [self._momentum_to_restore])
            self._momentum_to_restore = None

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _count_steps(self) -> int:
        if not (self.params.get("samples") and self.params.get("batch_size")):  # Only in v1 graphs.
            raise ValueError(
                f"{type(self).__name__} cannot tell how long an epoch is. Pass it steps_per_epoch."
            )
        return int(-(-self.params["samples"] // self.params["batch_size"]))

    def _optimizer(self) -> Any:
        model = self.model
        _variables.refresh(model)
        return _variables.unscaled(model.optimizer)

    def _rate(self) -> float:
        optimizer = self._optimizer()
        return float(_variables.read(optimizer, [optimizer.learning_rate])[0])

    def _set_rate(self, rate: float) -> None:
        optimizer, old = self._optimizer(), self._rate()
        _variables.write(optimizer, [optimizer.learning_rate], [rate])
        if self.momentum_correction and old != 0 and (new := self._rate()) != old:
            self._scale_momentum(optimizer, new / old)

    def _scale_momentum(self, optimizer: Any, factor: float) -> None:
        momentum = getattr(optimizer, "momentum", 0)
        if hasattr(momentum, "assign"):
            (self._momentum_to_restore,) = _variables.read(optimizer, [momentum])
            _variables.write(optimizer, [momentum], [self._momentum_to_restore * factor])
        elif momentum and has_base(optimizer, "SGD", "RMSprop"):
            # A compiled step holds a plain number as a constant. Scaling what it multiplies does the same.
            for velocity in getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", ()):
                if velocity is not None:
                    velocity.assign(velocity * factor)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate from `initial_lr / size()` to `initial_lr`, evenly over `warmup_epochs`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            # It counts the batch itself, so that the warm-up's last batch has the full rate.
            progress = min(1, (epoch + 1 / self._steps) / warmup_epochs)
            return (1 + progress * (_core.size() - 1)) / _core.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        is_last = epoch < (self.end_epoch or 0) <= epoch + 1
        if is_last:
            # With steps_per_execution, the epoch's last batch may have had no callback.
            optimizer = self._optimizer()
            _variables.write(optimizer, [optimizer.learning_rate], [self.initial_lr])
        super().on_epoch_end(epoch, logs)
        if is_last and self.verbose and _core.rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")


_ModelCheckpoint: Any = keras.callbacks.ModelCheckpoint


class BestModelCheckpoint(_ModelCheckpoint, Callback):  # type: ignore[misc]
    """A ModelCheckpoint that saves only the best model. Set its `filepath` before `fit`."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        # Keras 3 checks the ending of the path at once.
        super().__init__(
            "unset.weights.h5" if save_weights_only else "unset.keras",
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        self.filepath: Any = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has no path. Set its filepath before fit().")
        super().on_train_begin(logs)
