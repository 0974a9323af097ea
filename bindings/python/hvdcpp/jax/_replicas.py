"""The replica check, as an operation of a traced step."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters import batching

from hvdcpp._core.process_sets import ProcessSet, global_process_set, id_of
from hvdcpp.jax._compat import ordered_custom_call
from hvdcpp.jax._custom_calls import ordered_primitive
from hvdcpp.jax._leaves import can_send


class _Check(NamedTuple):
    name: str
    set_id: int
    labels: str
    optimizer: int


def _lower(ctx: Any, *weights: Any, call: _Check) -> Sequence[Any]:
    # One optimizer may serve several models, which their leaves tell apart.
    leaves = f"{call.labels} {[aval.shape for aval in ctx.avals_in]}"
    attributes = {
        "name": call.name,
        "process_set": np.int64(call.set_id),
        "labels": call.labels,
        "model": f"{call.optimizer} {zlib.crc32(leaves.encode())}",
    }
    return ordered_custom_call(ctx, "hvdcpp_check_replicas", weights, attributes)


_check = ordered_primitive("hvdcpp_check_replicas", lambda *_, call: [], _lower)
batching.primitive_batchers[_check] = lambda weights, _, call: (_check.bind(*weights, call=call), [])


def check_replicas(
    weights: Any,
    name: str,
    process_set: ProcessSet = global_process_set,
    labels: Sequence[str] | None = None,
    optimizer: int = 0,
) -> None:
    """Every member calls this before each update. `labels` name the leaves, by default with their paths.

    Each `optimizer` counts its own steps. The members need not number theirs alike.
    """
    with_paths = jax.tree_util.tree_leaves_with_path(weights)
    if labels is None:
        labels = [jax.tree_util.keystr(path) for path, _ in with_paths]
    compared = [(label, leaf) for label, (_, leaf) in zip(labels, with_paths) if can_send(leaf)]
    lines = "\n".join(label.replace("\n", " ") for label, _ in compared)
    arrays = jax.lax.stop_gradient([leaf for _, leaf in compared])
    _check.bind(*arrays, call=_Check(name, id_of(process_set), lines, optimizer))
