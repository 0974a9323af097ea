"""`broadcast_parameters`, which copies a model's state from one rank to the others."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hvdcpp._core import global_process_set
from hvdcpp._core.session import session
from hvdcpp._native import BROADCAST
from hvdcpp.torch import _compat
from hvdcpp.torch._collectives import IN_PLACE, WAIT, broadcast_large_object, submit
from hvdcpp.torch._optimizer.registration import describe
from hvdcpp.torch._unwrapped_check import note_broadcast

_NAME = "broadcast_parameters"


def broadcast_parameters(
    params: nn.Module | Mapping[str, Any] | Iterable[Tensor | tuple[str, Tensor]], root_rank: int = 0
) -> None:
    """Overwrite a model's parameters, buffers and extra state with those of `root_rank`, in place.

    Call it before training, so that all ranks start with the same weights. `params` is the model, its
    `state_dict()`, or any iterable of tensors or of `(name, tensor)` pairs.

    Extra state is what a module returns from `get_extra_state`. If you pass a `state_dict()`, it reaches only
    that dict, and not the model.
    """
    if isinstance(params, nn.Module):
        _broadcast_module(params, root_rank)
    elif isinstance(params, Mapping):
        _broadcast_mapping(params, root_rank)
    elif isinstance(params, Iterable) and not isinstance(params, Tensor):
        pairs = [
            item if isinstance(item, tuple) and len(item) == 2 else (i, item) for i, item in enumerate(params)
        ]
        _broadcast(pairs, {}, root_rank)
    else:
        raise ValueError(
            f"{_NAME}: invalid params of type {type(params).__name__}. Pass the model, its state_dict() or "
            "its named_parameters()."
        )


def _broadcast_module(module: nn.Module, root_rank: int) -> None:
    """Parameters and buffers are written in place. The other entries may be copies, so they are loaded."""
    state = module.state_dict(keep_vars=True)
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    tensors: dict[str, Tensor] = {}
    others: dict[str, Any] = {}
    for name, entry in state.items():
        is_in_place = id(entry) in own and not _compat.is_extra_state(name) and _can_be_sent(entry)
        (tensors if is_in_place else others)[name] = entry
    # A model may keep parameters out of its state_dict, such as frozen ones.
    listed = set(map(id, state.values()))
    tensors.update((name, p) for name, p in module.named_parameters() if id(p) not in listed)
    if received := _broadcast(sorted(tensors.items()), others, root_rank):
        state.update(received)
        module.load_state_dict(state)


def _can_be_sent(tensor: Tensor) -> bool:
    """A lazy tensor passes, to get an error of its own later."""
    return is_lazy(tensor) or (tensor.layout == torch.strided and not tensor.is_quantized)


def _broadcast_mapping(state: Mapping[Any, Any], root_rank: int) -> None:
    names = sorted(state, key=str)
    extra = {name: state[name] for name in names if _compat.is_extra_state(str(name))}
    if not isinstance(state, MutableMapping):
        _broadcast([(name, state[name]) for name in names], {}, root_rank)
        return
    received = _broadcast([(name, state[name]) for name in names if name not in extra], extra, root_rank)
    changed = [name for name, value in received.items() if not _is_same(state[name], value)]
    for name in changed:
        old, new = state[name], received[name]
        if isinstance(old, Tensor) and isinstance(new, Tensor) and describe(old) == describe(new):
            old.detach().copy_(new)
        else:
            state[name] = new
    if changed:
        warnings.warn(
            f"{_NAME}: the extra state {changed[0]!r} differed from rank {root_rank}'s. The dict holds the "
            "root's now, but the model gets it only from load_state_dict(). Pass the model itself instead.",
            RuntimeWarning,
            stacklevel=3,
        )


def _is_same(own: Any, received: Any) -> bool:
    if type(own) is not type(received):
        return False
    if isinstance(own, Tensor):
        return describe(own) == describe(received) and own.cpu().to_dense().equal(received.cpu().to_dense())
    if isinstance(own, Mapping):
        return own.keys() == received.keys() and all(_is_same(own[key], received[key]) for key in own)
    if isinstance(own, (list, tuple)):
        return len(own) == len(received) and all(map(_is_same, own, received))
    if isinstance(own, (set, frozenset)):
        return bool(own == received)
    # Other objects may have no `==`, or one that gives an array. Both pickles are of objects that have been
    # through a pickle, since that changes which equal strings are one object.
    return bool(cloudpickle.dumps(pickle.loads(cloudpickle.dumps(own))) == cloudpickle.dumps(received))


def _broadcast(pairs: list[tuple[Any, Any]], objects: dict[str, Any], root_rank: int) -> dict[str, Any]:
    """Overwrites the tensors in `pairs`. Returns the root's `objects`, or nothing on the root."""
    for name, tensor in pairs:
        _check_is_tensor(name, tensor)
    terms = [
        (f"tensor {i}", f"'{name}' {'uninitialized (lazy)' if is_lazy(tensor) else describe(tensor)}")
        for i, (name, tensor) in enumerate(pairs)
    ]
    terms += [(f"extra state {i}", f"'{name}'") for i, name in enumerate(sorted(objects))]
    session().agree(_NAME, terms, 0)
    # This comes after the comparison, so that all ranks get an error if only some have run the model.
    for name, tensor in pairs:
        if is_lazy(tensor):
            raise ValueError(
                f"{_NAME}: {name!r} belongs to a lazy module, and has no values yet. Run one forward pass on "
                "every rank first."
            )
    tensors = [tensor for _, tensor in pairs]
    # The objects go first, so that no weight has changed if they cannot be pickled.
    received = objects and broadcast_large_object(
        lambda: objects, root_rank, _NAME, global_process_set, tensors
    )
    submit(WAIT | IN_PLACE, BROADCAST, tensors, _NAME, global_process_set, root=root_rank)
    note_broadcast(pairs)
    return received or {}


def _check_is_tensor(name: object, entry: object) -> None:
    if isinstance(entry, Tensor) and (is_lazy(entry) or not entry.is_quantized):
        return
    kind = (
        "quantised, not a plain tensor"
        if isinstance(entry, Tensor)
        else f"a {type(entry).__name__}, not a tensor"
    )
    raise ValueError(
        f"{_NAME}: {name!r} is {kind}. If it is part of a model, pass the model itself. Otherwise leave it "
        "out, and send it with broadcast_object()."
    )
