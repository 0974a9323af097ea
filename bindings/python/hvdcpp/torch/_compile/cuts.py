"""Finds the places at which a forward graph of Dynamo's is cut into pieces."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hvdcpp.torch._compat import storage_ids, version_of
from hvdcpp.torch._compile import _compat

# Each piece costs a call, and some time to compile.
_SMALLEST_PIECE = 1 << 20
_MOST_PIECES = 32
_INPUTS = ("placeholder", "get_attr")
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors_in(item)
    elif isinstance(value, Tensor):
        yield value


def is_differentiated(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in _tensors_in(_value(node)))


def find_cuts(nodes: Sequence[Node], gradient_bytes: Mapping[Node, int]) -> list[int]:
    """The positions of the nodes that begin a new piece, in rising order.

    `gradient_bytes` has the size of the gradients that are complete once backward has passed each node.
    """
    remaining = sum(gradient_bytes.values())
    piece_bytes = max(_SMALLEST_PIECE, remaining // _MOST_PIECES)
    if remaining < 2 * piece_bytes or any(node.target is torch.autograd.grad for node in nodes):
        return []
    unsafe = _unsafe_cuts(nodes)
    cuts: list[int] = []
    filled = 0
    for position in reversed(range(len(nodes))):
        size = gradient_bytes.get(nodes[position], 0)
        filled, remaining = filled + size, remaining - size
        # The first piece is small, so that the transfer starts early.
        if filled >= (piece_bytes if cuts else _SMALLEST_PIECE) and remaining and position not in unsafe:
            cuts.append(position)
            filled = 0
    return cuts[::-1]


def _unsafe_cuts(nodes: Sequence[Node]) -> set[int]:
    spans = itertools.chain(_special_values(nodes), _writes(nodes), _changed_modes(nodes))
    return {position for first, last in spans for position in range(first + 1, last + 1)}


# Each of the following yields pairs of positions, whose nodes must be in the same piece.


def _lifetimes(nodes: Sequence[Node]) -> Iterator[tuple[Node, int, int]]:
    """From a value's node to its last user. Pieces get the graph's inputs, and give its outputs, directly."""
    positions = {node: position for position, node in enumerate(nodes)}
    for position, node in enumerate(nodes):
        uses = [positions[user] for user in node.users if user.op != "output"]
        if uses:
            yield node, min(uses) if node.op in _INPUTS else position, max(uses)


def _special_values(nodes: Sequence[Node]) -> Iterator[tuple[int, int]]:
    """A piece can hand the next only ordinary tensors and sizes, and none that depend on data."""
    for node, first, last in _lifetimes(nodes):
        value = _value(node)
        if node.op in _INPUTS or node.target is _compat.ENTER_AUTOCAST:
            continue
        is_ordinary = isinstance(value, torch.SymInt) or _is_dense(value)
        if not is_ordinary or _compat.depends_on_data(value):
            yield first, last


def _is_dense(value: Any) -> bool:
    return _compat.is_plain_fake(value) and value.layout == torch.strided


def _written_storages(node: Node) -> set[int]:
    """Those of the node's tensors that some node of the graph writes into."""
    tensors = filter(_is_dense, _tensors_in(_value(node)))
    return set(storage_ids(tensor for tensor in tensors if tensor.is_inference() or version_of(tensor)))


def _writes(nodes: Sequence[Node]) -> Iterator[tuple[int, int]]:
    """A piece must not write into what an earlier one has used, or get two views of written memory.

    The earlier one may have saved it for backward, and a compiler need not keep its outputs aliased.
    """
    storages = {node: _written_storages(node) for node in nodes}
    first_use: dict[int, int] = {}
    views: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for node, first, last in _lifetimes(nodes):
        for storage in storages[node]:
            first_use[storage] = min(first, first_use.get(storage, first))
            views[storage].append((first, last))
    for position, node in enumerate(nodes):
        # A write returns its argument or nothing. So does a view, which is taken for one.
        for storage in set().union(*(storages[argument] for argument in node.all_input_nodes)):
            if node.op != "output" and (_value(node) is None or storage in storages[node]):
                yield first_use[storage], position
    for spans in views.values():
        alive = Counter(position for first, last in spans for position in range(first, last))
        yield from ((position, position + 1) for position, count in alive.items() if count > 1)


def _changed_modes(nodes: Sequence[Node]) -> Iterator[tuple[int, int]]:
    """A node that touches no tensor changes a global mode. Only autocast is entered again after a cut."""
    known = (_compat.ENTER_AUTOCAST, _compat.EXIT_AUTOCAST, _compat.LOG_API_USAGE)
    grad_off_since: int | None = None
    others = []
    for position, node in enumerate(nodes):
        if node.op != "call_function" or node.target in known:
            continue
        if node.target is _compat.SET_GRAD_ENABLED:
            if grad_off_since is not None:
                yield grad_off_since, position
            grad_off_since = None if node.args[0] else position
        elif not any(map(_has_data, (node, *node.all_input_nodes))):
            others.append(position)
    if grad_off_since is not None:
        yield grad_off_since, len(nodes)
    if others:
        yield others[0], others[-1]


def _has_data(node: Node) -> bool:
    return node.op in _INPUTS or isinstance(_value(node), (Tensor, tuple, list, *_SYMBOLS))
