"""DistributedOptimizer and DistributedTrainer. Both sum the gradients, and have the optimizer divide them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

import hvdcpp.numpy as host
from hvdcpp._core import ProcessSet, Sum, global_process_set, id_of, size
from hvdcpp._core.compression import Compressor, NoneCompressor, compressed
from hvdcpp._core.process_sets import registered_twin
from hvdcpp._core.replicas import compare_weights
from hvdcpp.mxnet._arrays import on_host
from hvdcpp.mxnet._collectives import grouped_allreduce_
from hvdcpp.mxnet._errors import mxnet_errors
from hvdcpp.mxnet._parameters import check_one_context


class _Reducer:
    def __init__(self, compression: Compressor, predivide_factor: float, process_set: ProcessSet) -> None:
        size()  # Raises before init().
        id_of(process_set)
        if not 0 < predivide_factor < math.inf:
            raise ValueError(f"gradient_predivide_factor is {predivide_factor}. Pass a number above 0.")
        self._compression = compression
        self._predivide_factor = predivide_factor
        self.process_set = process_set
        self.has_peers = bool(process_set.included()) and len(process_set.ranks) > 1
        # What turns the reduced gradients into the mean.
        self.scale = predivide_factor / len(process_set.ranks) if self.has_peers else 1.0

    def in_this_job(self) -> _Reducer:
        """One from a checkpoint may have been made on another rank, or in a job of another size."""
        return _Reducer(self._compression, self._predivide_factor, registered_twin(self.process_set))

    @mxnet_errors()
    def reduce(
        self, name: str, gradients: Sequence[Any], weights: Sequence[Any], labels: Sequence[str]
    ) -> None:
        def add_up(sent: list[Any]) -> list[Any]:
            prescale = 1 / self._predivide_factor
            return grouped_allreduce_(
                sent, name=name, prescale_factor=prescale, process_set=self.process_set, op=Sum
            )

        for gradient, result in zip(gradients, compressed(self._compression, gradients, add_up)):
            if result is not gradient:
                result.copyto(gradient)
        compare_weights(name, [on_host(weight) for weight in weights], labels, self.process_set)


class DistributedOptimizer(mx.optimizer.Optimizer):
    """Wraps an optimizer, whose updates then use the mean of the ranks' gradients.

    It divides the optimizer's `rescale_grad` by the number of ranks. `num_groups` has no effect, since the
    gradients of an update always travel together.
    """

    _optimizer: Any
    _reducer: _Reducer

    def __init__(
        self,
        optimizer: Any,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if not isinstance(optimizer, mx.optimizer.Optimizer) or isinstance(optimizer, DistributedOptimizer):
            raise ValueError(
                f"DistributedOptimizer cannot wrap a {type(optimizer).__name__}. Pass a plain optimizer, "
                "such as mx.optimizer.create('sgd')."
            )
        reducer = _Reducer(NoneCompressor, gradient_predivide_factor, process_set)
        self.__dict__.update(_optimizer=optimizer, _reducer=reducer)
        optimizer.rescale_grad *= reducer.scale

    # All settings live in the wrapped optimizer, so the base class's methods work on that one.
    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._optimizer, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _reducer=state["_reducer"].in_this_job())
        self._optimizer.rescale_grad *= self._reducer.scale / state["_reducer"].scale

    def create_state(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._reduce(index, weight, grad)
        self._optimizer.update(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._reduce(index, weight, grad)
        self._optimizer.update_multi_precision(index, weight, grad, state)

    def _reduce(self, index: Any, weight: Any, grad: Any) -> None:
        if not isinstance(index, (tuple, list)):
            index, weight, grad = [index], [weight], [grad]
        if self._reducer.has_peers:
            names = {key: parameter.name for key, parameter in self.param_dict.items()} | self.idx2name
            labels = [str(names.get(key, key)) for key in index]
            # The name has every index, since ranks that skip stale gradients may group different parameters.
            self._reducer.reduce(f"DistributedOptimizer.{','.join(map(str, index))}", grad, weight, labels)


class DistributedTrainer(mx.gluon.Trainer):
    """A gluon.Trainer whose steps use the mean of the ranks' gradients. `step` takes one rank's batch size.

    Give each of several trainers its own `prefix`. `num_groups` has no effect, since all gradients travel
    together.
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        compression: Compressor = NoneCompressor,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        self._reducer = _Reducer(compression, gradient_predivide_factor, process_set)
        self._name = f"{prefix or ''}DistributedTrainer"
        scale = self._reducer.scale
        if isinstance(optimizer, DistributedOptimizer):
            warnings.warn(
                "DistributedTrainer reduces by itself, so it has unwrapped its optimizer.", stacklevel=2
            )
            scale /= optimizer._reducer.scale
            optimizer = optimizer._optimizer
        super().__init__(params, optimizer, optimizer_params, kvstore=None)
        self._scale *= scale
        for parameter in self._params:
            check_one_context(parameter)

    @mxnet_errors()
    def _allreduce_grads(self) -> None:
        trained = [parameter for parameter in self._params if parameter.grad_req != "null"]
        if not trained or not self._reducer.has_peers:
            return
        weights, gradients = [each.data() for each in trained], [each.grad() for each in trained]
        # A parameter that only other ranks have used must be updated here too, and without its old gradient.
        fresh = np.array([weight._fresh_grad for weight in weights], np.uint8)
        name, process_set = f"{self._name}.fresh", self._reducer.process_set
        for index in np.flatnonzero(
            host.allreduce(fresh, name=name, op=host.Max, process_set=process_set) > fresh
        ):
            trained[index].zero_grad()
            weights[index]._fresh_grad = True
        self._reducer.reduce(self._name, gradients, weights, [each.name for each in trained])
