"""The gradient tapes that reduce."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from hvdcpp._core import Average, ProcessSet, global_process_set
from hvdcpp._core.compression import Compressor, NoneCompressor
from hvdcpp.tensorflow._gradients import GradientReducer, mark_reduced
from hvdcpp.tensorflow._marks import mark_backward_pass

_Pairs = list[tuple[Any, Any]]

_plain_gradient = tf.GradientTape.gradient


@functools.wraps(_plain_gradient)
def _noted_gradient(self: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    mark_backward_pass(tf.nest.flatten(sources))
    return _plain_gradient(self, target, sources, *args, **kwargs)


# Otherwise an optimizer would take a plain tape's gradients for those that an earlier tape has reduced.
tf.GradientTape.gradient = _noted_gradient


class _Distributed:
    """What a distributed tape adds to the class of the tape that it wraps."""

    __slots__ = ()
    _hvdcpp_reducer: GradientReducer
    # A persistent tape may be asked for many gradients. Those of the same sources are one step.
    _hvdcpp_compared: set[tuple[int, ...]]

    def __enter__(self) -> Any:
        self._hvdcpp_compared.clear()
        return super().__enter__()  # type: ignore[misc]

    def register_local_source(self, source: Any) -> None:
        """Leave this source's gradient on its rank. `scale_local_gradients` divides it by the size."""
        self._hvdcpp_reducer.register_local(source)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        **kwargs: Any,
    ) -> Any:
        """The reduced gradients, in the structure of `sources`. Names never follow those of the sources."""
        own = super().gradient(target, sources, output_gradients, **kwargs)  # type: ignore[misc]
        variables = tf.nest.flatten(sources)
        key = tuple(map(id, variables))
        is_step = key not in self._hvdcpp_compared
        self._hvdcpp_compared.add(key)
        reduced = self._hvdcpp_reducer.reduce(tf.nest.flatten(own), variables, is_step)
        mark_reduced(reduced, variables)
        return tf.nest.pack_sequence_as(own, reduced)

    def get_local_and_global_gradients(
        self, target: Any, sources: Any, output_gradients: Any = None, use_generic_names: bool = False
    ) -> tuple[_Pairs, _Pairs]:
        """As `gradient`, but as two lists of (source, gradient): the local sources, and the others."""
        flat = tf.nest.flatten(sources)
        pairs = list(zip(flat, self.gradient(target, flat, output_gradients)))
        is_local = self._hvdcpp_reducer.is_local
        return [pair for pair in pairs if is_local(pair[0])], [
            pair for pair in pairs if not is_local(pair[0])
        ]


@functools.cache
def _distributed_class(tape_class: type) -> Any:
    # Slots keep these two out of the dictionary that a tape shares with the one that it wraps.
    members = {"__module__": "hvdcpp.tensorflow", "__slots__": ("_hvdcpp_reducer", "_hvdcpp_compared")}
    return type(tape_class.__name__, (_Distributed, tape_class), members)


def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wrap the `tf.GradientTape` `gradtape`, so that its `gradient` averages over the ranks.

    In a graph, gradients are sent in buckets while the backward pass still runs.

    - `op` and `compression` are as for `allreduce`.
    - `sparse_as_dense` makes `tf.IndexedSlices` dense before they are sent.
    - `gradient_predivide_factor` divides the gradients before they are summed, and multiplies the average
      afterwards. That keeps a sum in float16 from overflowing.
    - `groups` chooses the buckets. It is their number, or a list of variables for each. `num_groups` is its
      old name.
    - `process_set` has the ranks that train together. Any other rank keeps its own gradients.
    - `scale_local_gradients` divides the gradients of local variables, which are not reduced, by the number
      of ranks. The tape's `register_local_source(variable)` makes a variable local.
    """
    if not isinstance(gradtape, tf.GradientTape):
        raise ValueError(f"gradtape is {type(gradtape).__name__}. Pass a tf.GradientTape.")
    if isinstance(gradtape, _Distributed):
        raise ValueError("gradtape is distributed already, and would reduce twice. Wrap the plain tape once.")
    tape_class: type = type(gradtape)
    tape = object.__new__(_distributed_class(tape_class))
    # The two share their state, so a tape may be wrapped before, inside or after its `with` block.
    tape.__dict__ = gradtape.__dict__
    tape._hvdcpp_reducer = GradientReducer(
        "DistributedGradientTape", compression, sparse_as_dense, op, gradient_predivide_factor, num_groups,
        groups, process_set, scale_local_gradients, device_dense, device_sparse,
    )  # fmt: skip
    tape._hvdcpp_compared = set()
    return tape


def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A `DistributedGradientTape` that leaves the gradients of `local_layers` on their rank."""
    layers = local_layers if isinstance(local_layers, (list, tuple)) else [local_layers]
    if local_layers is None:
        layers = []
    if not all(hasattr(layer, "trainable_weights") for layer in layers):
        raise ValueError(f"local_layers is {local_layers!r}. Pass a Keras layer, or a list of them.")
    tape = DistributedGradientTape(
        gradtape, device_dense, device_sparse, compression, sparse_as_dense, op, gradient_predivide_factor,
        num_groups, groups, process_set, scale_local_gradients,
    )  # fmt: skip
    for layer in layers:
        for weight in layer.trainable_weights:
            tape.register_local_source(weight)
    return tape
