"""Reduces the gradients of a step, for the tape and for the optimizers."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from hvdcpp import _native
from hvdcpp._core import Average, ProcessSet, global_process_set, id_of
from hvdcpp._core.compression import Compressor, NoneCompressor
from hvdcpp._core.ops import read_op
from hvdcpp.tensorflow import _ops, _xla
from hvdcpp.tensorflow._call import backing_variable
from hvdcpp.tensorflow._collectives import reduce_all, reduction
from hvdcpp.tensorflow._dispatch import can_send, query
from hvdcpp.tensorflow._marks import ByVariable, mark_reduced, number_of, was_reduced

__all__ = ["GradientReducer", "mark_reduced", "was_reduced"]

# A bucket leaves once it is this large. Smaller ones overlap more, and each costs a round of negotiation.
_BUCKET_BYTES = 4 << 20

# The places of a request's gradients in the list of all.
_Bucket = list[int]


def _read_groups(num_groups: int, groups: Any) -> int | list[list[Any]] | None:
    if num_groups != 0:
        warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=4)
        groups = num_groups if groups is None else groups
    if groups is None or (isinstance(groups, int) and groups > 0):
        return groups
    if isinstance(groups, list) and all(isinstance(group, (list, tuple)) for group in groups):
        return [list(group) for group in groups]
    raise ValueError(f"groups is {groups!r}. Pass a positive number, or a list of lists of variables.")


def _size_of(variable: Any) -> int:
    return int((tf.TensorShape(variable.shape).num_elements() or 0) * tf.as_dtype(variable.dtype).size)


def _by_size(places: list[int], variables: Sequence[Any]) -> Iterator[_Bucket]:
    """Backward reaches the last variables first, so the buckets are filled from the end."""
    bucket: _Bucket = []
    size = 0
    for place in reversed(places):
        bucket.append(place)
        size += _size_of(variables[place])
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    yield bucket


def _scaled(gradient: Any, scale: Any) -> Any:
    """`scale(gradient)`, for a sparse one too."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(scale(gradient.values), gradient.indices, gradient.dense_shape)
    return scale(gradient)


class GradientReducer:
    """The arguments are those of `DistributedGradientTape`. `name` must be the same on all ranks."""

    def __init__(
        self,
        name: str,
        compression: Compressor = NoneCompressor,
        sparse_as_dense: bool = False,
        op: int = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
        device_dense: str = "",
        device_sparse: str = "",
    ) -> None:
        self._op = read_op(op)
        if gradient_predivide_factor != 1.0 and self._op != Average:
            raise ValueError("gradient_predivide_factor works only with op=Average. Leave it at 1.")
        if not gradient_predivide_factor > 0:
            raise ValueError(
                f"gradient_predivide_factor is {gradient_predivide_factor}. Pass a positive number."
            )
        self._name = name
        self._compression = compression
        self._sparse_as_dense = sparse_as_dense
        self._predivide = float(gradient_predivide_factor)
        self._groups = _read_groups(num_groups, groups)
        self._process_set = process_set
        self._scales_local = scale_local_gradients
        self._devices = device_dense, device_sparse
        self._local: ByVariable[bool] = ByVariable()

    def register_local(self, variable: Any) -> None:
        self._local[variable] = True

    def is_local(self, variable: Any) -> bool:
        return bool(self._local.get(variable))

    def reduce(self, gradients: Sequence[Any], variables: Sequence[Any], compares: bool = True) -> list[Any]:
        """The reduced gradients. `compares` says whether this counts as a step for the replica check."""
        results = list(gradients)
        set_id = id_of(self._process_set)
        if self._process_set.included() is False and set_id != 0:
            return results
        variables = list(map(backing_variable, variables))
        shared = [place for place, variable in enumerate(variables) if not self.is_local(variable)]
        if any(results[place] is not None for place in shared):
            self._reduce_shared(results, variables, shared, compares)
        local = [
            i for i, variable in enumerate(variables) if self.is_local(variable) and results[i] is not None
        ]
        if local and self._scales_local:
            size = query(_ops.SIZE, set_id, None)
            for place in local:
                results[place] = _scaled(results[place], lambda values: values / tf.cast(size, values.dtype))
        return results

    def _reduce_shared(
        self, gradients: list[Any], variables: list[Any], shared: _Bucket, compares: bool
    ) -> None:
        weights = [variables[place] for place in shared if isinstance(variables[place], tf.Variable)]
        name = self._name
        if weights:
            name += f"_{number_of(weights[0], id_of(self._process_set))}"
        # An update overwrites a weight in place only if the check has let go of it by then.
        checks = (
            [self._compare(f"{name}.weights", weights, gradients, variables)] if compares and weights else []
        )
        with tf.control_dependencies([] if tf.executing_eagerly() else checks):
            for number, bucket in enumerate(self._buckets(shared, variables)):
                self._reduce_bucket(f"{name}.gradients_{number}", bucket, gradients)

    def _buckets(self, shared: _Bucket, variables: list[Any]) -> list[_Bucket]:
        """They follow from the variables alone, so that all ranks have the same."""
        if tf.executing_eagerly():
            return [shared]  # Backward is over, so there is nothing to overlap with.
        if self._groups is None:
            return list(_by_size(shared, variables))
        if isinstance(self._groups, int):
            ends = [len(shared) * number // self._groups for number in range(self._groups + 1)]
            return [shared[start:end] for start, end in zip(ends, ends[1:])]
        ungrouped = {id(variables[place]): place for place in shared}
        named = [[id(backing_variable(variable)) for variable in group] for group in self._groups]
        buckets = [[ungrouped.pop(key) for key in group if key in ungrouped] for group in named]
        grouped = {place for bucket in buckets for place in bucket}
        return [*buckets, *_by_size([place for place in shared if place not in grouped], variables)]

    def _reduce_bucket(self, name: str, bucket: _Bucket, gradients: list[Any]) -> None:
        present = [place for place in bucket if gradients[place] is not None]
        tensors = [gradients[place] for place in present]
        if self._sparse_as_dense:
            tensors = list(map(tf.convert_to_tensor, tensors))
        call = reduction(_native.ALLREDUCE, name, self._process_set, False, self._op, 1.0, 1.0)
        # Without this, ranks that lack different gradients of one shape would add up the wrong ones.
        if missing := [place for place in bucket if gradients[place] is None]:
            call = call._replace(terms=f"the sources whose gradient is None\n{missing}\n")
        results = reduce_all(call, tensors, self._compression, *self._devices, self._predivide)
        for place, result in zip(present, results):
            gradients[place] = result

    def _compare(self, name: str, weights: list[Any], gradients: list[Any], variables: list[Any]) -> Any:
        sparse = {id(v) for g, v in zip(gradients, variables) if isinstance(g, tf.IndexedSlices)}
        weights = [weight for weight in weights if can_send(weight.dtype)]
        # A plain read would copy a variable that is accessed sparsely.
        values = [
            weight.read_value_no_copy()
            if id(weight) in sparse and hasattr(weight, "read_value_no_copy") and not _xla.is_compiling()
            else tf.convert_to_tensor(weight)
            for weight in weights
        ]
        labels = "\n".join(weight.name.replace("\n", " ").removesuffix(":0") for weight in weights)
        way = _xla if _xla.takes_weights(values) else _ops
        with _xla.beside(values):
            return way.compare(name, values, labels, id_of(self._process_set))
