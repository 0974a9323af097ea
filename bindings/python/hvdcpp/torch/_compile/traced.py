"""The blocking collectives as Dynamo and torch.func see them: as calls of the operators in operators.py."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hvdcpp._core.compression import is_int8
from hvdcpp._core.process_sets import ProcessSet, id_of
from hvdcpp.torch._collectives.autograd import compressed_tensors, refuse_gradient
from hvdcpp.torch._collectives.tensors import collectives
from hvdcpp.torch._compile import _compat
from hvdcpp.torch.compression import Compressor, NoneCompressor


def _operator(name: str) -> Any:
    # Dynamo runs an import while it traces, so a job that never needs the operators does not register them.
    import hvdcpp.torch._compile.operators  # noqa: F401

    return getattr(torch.ops.hvdcpp, name)


def _call(operator: str, values: list[Any], *arguments: Any, reduction: Any = (None, False)) -> list[Any]:
    """`reduction` has the op, and whether there is a scale factor, which decide the dtype of a number."""
    is_dense = [isinstance(value, Tensor) and value.layout == torch.strided for value in values]
    if _compat.CAN_ORDER_OPERATORS and values and all(is_dense):
        return list(_operator(operator)(values, *arguments))
    return _call_outside_a_graph(operator, values, arguments, reduction)


@_compat.without_dynamo
def _call_outside_a_graph(operator: str, values: list[Any], arguments: Any, reduction: Any) -> list[Any]:
    if not values:
        return []
    device = next((value.device for value in values if collectives.is_on_gpu(value)), "cpu")
    tensors = [
        v if isinstance(v, Tensor) else collectives.convert(v, False, *reduction).to(device) for v in values
    ]
    results = _operator(operator)(tensors, *arguments)
    return [*map(collectives.restore, values, results), *results[len(values) :]]


def _place_in(process_set: ProcessSet) -> tuple[int, int]:
    """The number of members, and this rank's position. The runtime refuses the call of any other rank."""
    if not process_set.included():
        return max(len(process_set.ranks), 1), 0
    return len(process_set.ranks), process_set.ranks.index(process_set._own_rank)


def _outputs(values: list[Any], out: Iterable[Tensor] | None) -> list[Tensor] | None:
    if out is None:
        return None
    outputs = list(out)
    if len(outputs) != len(refuse_gradient(values)):
        raise ValueError(
            f"out has {len(outputs)} tensors, but the group has {len(values)}. Pass one for each input."
        )
    return outputs


def _deliver(results: list[Any], outputs: list[Tensor] | None) -> list[Any]:
    if outputs is None:
        return results
    for output, result in zip(outputs, results):
        if not isinstance(output, Tensor):
            raise ValueError(f"cannot write a result into this {type(output).__name__}. Pass a tensor.")
        if not isinstance(result, Tensor):
            output.detach().fill_(result)
        elif (output.dtype, output.shape, output.device) != (result.dtype, result.shape, result.device):
            raise ValueError(
                f"out is {collectives.describe(output)}, but the result is {collectives.describe(result)}. "
                "Pass one that fits."
            )
        elif _is_trainable_leaf(output):
            output.detach().copy_(result.detach())
        else:
            output.copy_(result)
    return outputs


def _is_trainable_leaf(value: Any) -> bool:
    """Autograd does not follow a write into such a tensor, as when a parameter is broadcast."""
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf


def allreduce(
    tensors: Iterable[Any],
    name: str | None,
    compression: Compressor,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    out: Iterable[Tensor] | None = None,
    in_place: bool = False,
) -> list[Any]:
    values = list(tensors)
    outputs = values if in_place else _outputs(values, out)
    arguments = (name, id_of(process_set), int(op), prescale, postscale, is_int8(compression))
    reduction = (int(op), prescale != 1 or postscale != 1)
    results = compressed_tensors(
        NoneCompressor if is_int8(compression) else compression,
        values,
        lambda inputs: _call("allreduce", inputs, *arguments, reduction=reduction),
    )
    return _deliver(results, outputs)


def broadcast(
    tensor: Any,
    root: int,
    name: str | None,
    process_set: ProcessSet,
    out: Tensor | None = None,
    in_place: bool = False,
) -> Any:
    outputs = [tensor] if in_place else _outputs([tensor], None if out is None else [out])
    results = _call(
        "broadcast", [tensor], name, id_of(process_set), root, bool(root == process_set._own_rank)
    )
    return _deliver(results, outputs)[0]


def _as_rows(value: Any) -> Tensor:
    """A number or a scalar is one row."""
    tensor = value if isinstance(value, Tensor) else _tensor_of(value)
    return tensor if tensor.dim() else tensor.unsqueeze(0)


@_compat.without_dynamo
def _tensor_of(number: Any) -> Tensor:
    return collectives.convert(number, False, None, False)


def _rows_of(output: Any) -> int:
    """0 for what `_deliver` will refuse."""
    return output.shape[0] if isinstance(output, Tensor) and output.dim() else 0


def allgather(
    tensors: Iterable[Any],
    name: str | None,
    process_set: ProcessSet,
    gradient_op: int,
    out: Iterable[Tensor] | None,
) -> list[Tensor]:
    values = [_as_rows(value) for value in tensors]
    outputs = _outputs(values, out)
    rows = None if outputs is None else [_rows_of(output) for output in outputs]
    arguments = (name, id_of(process_set), int(gradient_op), *_place_in(process_set), rows)
    return _deliver(_call("allgather", values, *arguments), outputs)


def _check_has_rows(operator: str, value: Any) -> None:
    if not isinstance(value, Tensor) or not value.dim():
        raise ValueError(f"{operator} divides the first dimension, so it needs a tensor that has one.")


def reducescatter(
    tensors: Iterable[Tensor],
    name: str | None,
    compression: Compressor,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    out: Iterable[Tensor] | None,
) -> list[Tensor]:
    values = list(tensors)
    for value in values:
        _check_has_rows("reducescatter", value)
    outputs = _outputs(values, out)
    arguments = (name, id_of(process_set), int(op), prescale, postscale, *_place_in(process_set))
    results = compressed_tensors(
        compression, values, lambda inputs: _call("reducescatter", inputs, *arguments)
    )
    return _deliver(results, outputs)


def alltoall(
    tensor: Tensor, splits: Any, name: str | None, process_set: ProcessSet, out: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    _check_has_rows("alltoall", tensor)
    outputs = _outputs([tensor], None if out is None else [out])
    if splits is not None and not isinstance(splits, Tensor):
        splits = torch.tensor(collectives.splits_to_list(splits), dtype=torch.int32, device="cpu")
    arguments = (name, id_of(process_set), _place_in(process_set)[0], None if out is None else _rows_of(out))
    result, received = _call("alltoall", [tensor] if splits is None else [tensor, splits], *arguments, False)
    output: Tensor = _deliver([result], outputs)[0]
    return output if splits is None else (output, received)
