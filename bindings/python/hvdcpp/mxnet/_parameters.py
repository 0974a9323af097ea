"""Gives all ranks the root's parameters, even those whose shape MXNet has yet to infer."""

from __future__ import annotations

from typing import Any

import mxnet as mx
from mxnet.gluon.parameter import DeferredInitializationError, Parameter, ParameterDict

from hvdcpp.mxnet._collectives import allgather_object, broadcast_
from hvdcpp.mxnet._errors import CollectiveError


def check_one_context(parameter: Any) -> None:
    if len(contexts := parameter.list_ctx()) > 1:
        raise ValueError(
            f"parameter '{parameter.name}' is on {contexts}, but a rank has one device. Initialize it on one "
            "context, and start a rank for each device."
        )


def _array_of(name: str, value: Any) -> Any:
    """None if the value is a parameter whose initialization is deferred."""
    if isinstance(value, mx.nd.NDArray):
        return value
    if not isinstance(value, Parameter):
        raise ValueError(
            f"broadcast_parameters: '{name}' is a {type(value).__name__}. Pass NDArrays or Parameters."
        )
    check_one_context(value)
    try:
        return value.data()
    except DeferredInitializationError:
        return None


def _broadcast_when_initialized(parameter: Any, root_rank: int, name: str) -> None:
    def initialize(*arguments: Any) -> None:
        del parameter._init_impl
        parameter._init_impl(*arguments)
        broadcast_(parameter.data(), root_rank, name)

    parameter._init_impl = initialize


def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Overwrite a dict or ParameterDict of arrays or parameters with the root's.

    A parameter whose shape the root does not know yet is broadcast in the first forward pass.
    """
    if not isinstance(params, (dict, ParameterDict)):
        raise ValueError(
            f"broadcast_parameters takes a dict or a ParameterDict, not a {type(params).__name__}. Pass "
            "net.collect_params(), or each of the two dicts of module.get_params()."
        )
    values = {f"{prefix or ''}{key}": params[key] for key in sorted(params.keys())}
    arrays = {name: _array_of(name, value) for name, value in values.items()}
    # Ranks may differ in what is initialized, as when the root alone has loaded a checkpoint.
    own = {name: None if array is None else array.shape for name, array in arrays.items()}
    shapes = allgather_object(own, "broadcast_parameters")
    if not 0 <= root_rank < len(shapes):
        raise ValueError(
            f"broadcast_parameters: root_rank is {root_rank}, but the last rank is {len(shapes) - 1}."
        )
    _check_alike(shapes, root_rank)
    for name, array in arrays.items():
        if array is not None:
            broadcast_(array, root_rank, name)
        elif (shape := shapes[root_rank][name]) is not None:
            empty = (mx.np if mx.is_np_array() else mx.nd).empty(shape, dtype=values[name].dtype)
            values[name].set_data(broadcast_(empty, root_rank, name))
        else:
            _broadcast_when_initialized(values[name], root_rank, name)


def _check_alike(shapes: list[dict[str, Any]], root_rank: int) -> None:
    at_root = shapes[root_rank]
    for rank, theirs in enumerate(shapes):
        if unmatched := sorted(theirs.keys() ^ at_root.keys()):
            raise CollectiveError(
                f"broadcast_parameters: only one of ranks {root_rank} and {rank} has '{unmatched[0]}'. Check "
                "that every rank builds the same model, with the same prefix."
            )
        if early := [name for name in theirs if at_root[name] is None and theirs[name] is not None]:
            raise CollectiveError(
                f"broadcast_parameters: rank {rank} has initialized '{early[0]}', but the root, rank "
                f"{root_rank}, has not. Load checkpoints on the root, or run a forward pass on it first."
            )
