"""`DistributedOptimizer`, and its wrappers for v1 optimizers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from hvdcpp import _core
from hvdcpp._core import Adasum, Average, ProcessSet, global_process_set
from hvdcpp._core.compression import Compressor, NoneCompressor
from hvdcpp._core.ops import read_op
from hvdcpp.tensorflow._gradients import GradientReducer, mark_reduced
from hvdcpp.tensorflow._marks import ByVariable

_Pairs = Iterable[tuple[Any, Any]]


def _local_zeros(shape: Any, dtype: Any, name: str) -> Any:
    """A variable that no checkpoint holds. In a v1 graph, `local_variables_initializer` sets it."""
    with tf.init_scope():
        return tf.compat.v1.Variable(
            lambda: tf.zeros(shape, dtype.base_dtype),
            trainable=False,
            collections=[tf.compat.v1.GraphKeys.LOCAL_VARIABLES],
            name=name,
            use_resource=True,
        )


def _after(ops: Iterable[Any], function: Callable[[], Any]) -> Any:
    with tf.control_dependencies([op for op in ops if op is not None]):
        return function()


class _Wrapper(tf.compat.v1.train.Optimizer):
    """Forwards to a v1 optimizer, and counts the backward passes of a step."""

    def __init__(
        self, optimizer: Any, name: str, use_locking: bool, reducer: GradientReducer, passes: int
    ) -> None:
        super().__init__(name=name, use_locking=use_locking)
        self._optimizer = optimizer
        self._reducer = reducer
        self._passes = passes
        self._counter: Any = None
        self._buffers: ByVariable[Any] = ByVariable()
        if isinstance(optimizer, tf.__internal__.tracking.Trackable):
            self._track_trackable(optimizer, "optimizer")

    def register_local_var(self, var: Any) -> None:
        """Leave this variable's gradient on its rank."""
        self._reducer.register_local(var)

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot_names(*args, **kwargs)

    def variables(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.variables(*args, **kwargs)

    def _buffer_for(self, variable: Any) -> Any:
        if self._buffers.get(variable) is None:
            self._buffers[variable] = _local_zeros(variable.shape, variable.dtype, "hvdcpp_buffer")
        return self._buffers.get(variable)

    def _count_pass(self) -> Any:
        """How many passes of this step there have been, with this one. It is 0 at the last."""
        if self._counter is None:
            self._counter = _local_zeros([], tf.int32, "hvdcpp_passes")
        return tf.identity(self._counter.assign((self._counter + 1) % self._passes))


class _GradientWrapper(_Wrapper):
    """Reduces in `compute_gradients`. With several passes, it sums them locally and applies the last."""

    averages_passes = False
    sparse_as_dense = False

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        pairs = list(self._optimizer.compute_gradients(*args, **kwargs))
        gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        reduce = self._reducer.reduce if self._passes == 1 else self._accumulate
        reduced = reduce(gradients, variables)
        mark_reduced(reduced, variables)
        return list(zip(reduced, variables))

    def _accumulate(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        if not self.sparse_as_dense and any(isinstance(g, tf.IndexedSlices) for g in gradients):
            raise ValueError(
                "sparse gradients cannot be summed over backward_passes_per_step. Pass sparse_as_dense=True."
            )
        present = [place for place, gradient in enumerate(gradients) if gradient is not None]
        buffers = [self._buffer_for(variables[place]) for place in present]
        sums = [buffer + tf.convert_to_tensor(gradients[place]) for buffer, place in zip(buffers, present)]

        def finish_step() -> list[Any]:
            own = [total / self._passes for total in sums] if self.averages_passes else sums
            reduced = self._reducer.reduce(own, [variables[place] for place in present])
            cleared = _after(reduced, lambda: [b.assign(tf.zeros_like(t)) for b, t in zip(buffers, sums)])
            return list(_after(cleared, lambda: tf.identity_n(reduced)))

        def keep_sums() -> list[Any]:
            return [tf.identity(buffer.assign(total)) for buffer, total in zip(buffers, sums)]

        results = list(gradients)
        is_last = tf.equal(self._count_pass(), 0)
        for place, result in zip(present, tf.nest.flatten(tf.cond(is_last, finish_step, keep_sums))):
            results[place] = result
        return results

    def apply_gradients(
        self, grads_and_vars: _Pairs, global_step: Any = None, name: str | None = None
    ) -> Any:
        """`global_step` counts every pass, and not only those that update."""
        if self._counter is None:
            return self._optimizer.apply_gradients(grads_and_vars, global_step=global_step, name=name)
        pairs = list(grads_and_vars)

        def update() -> Any:
            return _after([self._optimizer.apply_gradients(pairs, name=name)], lambda: tf.constant(True))

        is_last = _after([gradient for gradient, _ in pairs], lambda: tf.equal(self._counter.read_value(), 0))
        done = tf.cond(is_last, update, lambda: tf.constant(False))
        return _after([done], lambda: tf.group(done if global_step is None else global_step.assign_add(1)))


class _AdasumWrapper(_Wrapper):
    """Each rank updates on its own. After the passes of a step, Adasum combines how far they have moved."""

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.compute_gradients(*args, **kwargs)

    def apply_gradients(
        self, grads_and_vars: _Pairs, global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        variables = [v for gradient, v in pairs if gradient is not None and not self._reducer.is_local(v)]
        starts = list(map(self._buffer_for, variables))
        count = self._count_pass()

        def assign_all(targets: list[Any], values: list[Any]) -> Any:
            return _after(map(lambda t, v: t.assign(v), targets, values), lambda: tf.constant(True))

        def combine() -> Any:
            moves = [variable.read_value() - start.read_value() for variable, start in zip(variables, starts)]
            combined = self._reducer.reduce(moves, starts)
            return assign_all(variables, [start.read_value() + move for start, move in zip(starts, combined)])

        def nothing() -> Any:
            return tf.constant(False)

        is_first = tf.equal(count, 1 % self._passes)
        saved = tf.cond(is_first, lambda: assign_all(starts, [v.read_value() for v in variables]), nothing)
        update = _after(
            [saved], lambda: self._optimizer.apply_gradients(pairs, global_step=global_step, name=name)
        )
        return tf.group(_after([update], lambda: tf.cond(tf.equal(tf.identity(count), 0), combine, nothing)))


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """An optimizer that reduces the gradients over the ranks before it applies them.

    A `tf.compat.v1.train.Optimizer` reduces in `compute_gradients`. Any other optimizer is passed to
    `hvdcpp.keras.DistributedOptimizer`.
    """
    options: dict[str, Any] = {
        "device_dense": device_dense,
        "device_sparse": device_sparse,
        "compression": compression,
        "sparse_as_dense": sparse_as_dense,
        "op": op,
        "gradient_predivide_factor": gradient_predivide_factor,
        "num_groups": num_groups,
        "groups": groups,
        "process_set": process_set,
        "scale_local_gradients": scale_local_gradients,
    }
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        from hvdcpp import keras

        return keras.DistributedOptimizer(
            optimizer,
            name=name,
            backward_passes_per_step=backward_passes_per_step,
            average_aggregated_gradients=average_aggregated_gradients,
            **options,
        )
    if isinstance(optimizer, _Wrapper):
        raise ValueError(
            "the optimizer is distributed already, and would reduce twice. Wrap the plain one once."
        )
    if not isinstance(backward_passes_per_step, int) or backward_passes_per_step < 1:
        raise ValueError(f"backward_passes_per_step is {backward_passes_per_step!r}. Pass 1 or more.")
    name = name or f"Distributed{type(optimizer).__name__}"
    arguments = optimizer, name, use_locking, GradientReducer(name, **options), backward_passes_per_step
    if read_op(op) == Adasum:
        _core.check_adasum(process_set, False)
        return _AdasumWrapper(*arguments)
    wrapper = _GradientWrapper(*arguments)
    wrapper.averages_passes = average_aggregated_gradients
    wrapper.sparse_as_dense = sparse_as_dense
    return wrapper
