"""The functions that make an optimizer distributed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from hvdcpp._core import Average, ProcessSet, global_process_set
from hvdcpp._core.compression import Compressor, NoneCompressor
from hvdcpp._core.ops import read_op
from hvdcpp.keras._framework import has_base, keras
from hvdcpp.keras._hooks import distribute
from hvdcpp.keras._options import Options
from hvdcpp.keras._variables import is_optimizer


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: Any = None,
    *,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Make `optimizer` data-parallel, in place, and return it. Call this before `model.compile()`.

    From now on it averages the gradients over the ranks before it unscales, clips or applies them.

    - `name` starts the names of its collectives, in errors and in the timeline. It defaults to
      `"DistributedOptimizer"`.
    - `compression` is a value of `Compression`, and `op` is `Average` or `Sum`.
    - `gradient_predivide_factor` divides the gradients before they are summed, and multiplies the average
      afterwards.
    - `backward_passes_per_step` is for gradient accumulation. With N, each rank sums the gradients of N
      calls, and the last of them reduces and applies the sum. `average_aggregated_gradients` divides that sum
      by N.
    - `process_set` has the ranks that train together. Any other rank trains on its own gradients.
    - `scale_local_gradients` divides the gradients of local weights, which are not reduced, by the number
      of ranks. The optimizer's `register_local_var(variable)` makes a weight local.
    - `sparse_as_dense` sends an embedding's gradient as a dense tensor on TensorFlow. The other backends
      always do.
    - `groups` and `num_groups` choose which gradients travel together on TensorFlow. The other backends send
      all in one group.
    - `device_dense` and `device_sparse` are ignored: a gradient is reduced on the device that has it.
    """
    if isinstance(optimizer, (str, dict)):
        optimizer = keras.optimizers.get(optimizer)
    if not is_optimizer(optimizer):
        given = f"the class {optimizer.__name__}" if isinstance(optimizer, type) else type(optimizer).__name__
        raise ValueError(f"DistributedOptimizer takes an optimizer of Keras 3 or tf_keras, not {given}.")
    options = Options(
        name=name or "DistributedOptimizer",
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=read_op(op),
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    return distribute(optimizer, options)


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A `DistributedOptimizer` that keeps the gradients of `local_layers`, which must be built, on this rank.

    With `scale_local_gradients` those are divided by the number of ranks.
    """
    layers = [] if local_layers is None else local_layers
    layers = layers if isinstance(layers, (list, tuple)) else [layers]
    for layer in layers:
        if not has_base(layer, "Layer"):
            raise ValueError(f"local_layers takes a layer or a list of layers, not {type(layer).__name__}.")
        if not layer.built:
            raise ValueError(f"the local layer {layer.name!r} is not built. Build the model first.")
    optimizer = DistributedOptimizer(
        optimizer,
        name,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for layer in layers:
        for variable in layer.trainable_weights:
            optimizer.register_local_var(variable)
    return optimizer


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Compressor = NoneCompressor,
    legacy_opts: bool = False,
) -> Any:
    """Load a saved model, and make its optimizer data-parallel. The optimizer keeps its saved state.

    `custom_optimizers` lists optimizer classes of your own. `legacy_opts` is ignored, since the file says
    which kind of optimizer it holds.
    """
    classes = {optimizer.__name__: optimizer for optimizer in custom_optimizers or ()}
    model = keras.models.load_model(filepath, custom_objects={**classes, **(custom_objects or {})})
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression)
    return model
