"""Compiles a model in pieces, so that backward hands over its gradients piece by piece.

A compiled graph is a single node to autograd, so all its gradients would arrive when it ends.
"""

from __future__ import annotations

import bisect
import functools
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from hvdcpp._core.session import session
from hvdcpp.torch._compile import _compat
from hvdcpp.torch._compile.cuts import find_cuts, is_differentiated

# For each optimizer, the ids of the parameters whose gradients can travel while backward computes.
_overlapped: dict[int, set[int]] = {}


def note_parameters(owner: object, parameters: Sequence[Tensor]) -> None:
    """`owner` reduces these from now on, and keeps them alive until it calls `forget_parameters`."""
    if not session().has_time_for_transfers:
        parameters = [parameter for parameter in parameters if parameter.is_cuda]
    _overlapped[id(owner)] = set(map(id, parameters))
    if parameters:
        _compile_again(max(parameters, key=Tensor.numel))


def forget_parameters(owner: object) -> None:
    _overlapped.pop(id(owner), None)


def _is_overlapped(parameter: object) -> bool:
    return any(id(parameter) in ids for ids in list(_overlapped.values()))


@functools.cache
def _install() -> dict[CodeType, str]:
    """Returns what had been compiled before, and so has no guard of ours."""
    is_installed = _compat.wrap_backends(lambda *args: functools.partial(_compile, *args))
    return dict(_compat.compiled_code()) if is_installed else {}


def _compile_again(parameter: Tensor) -> None:
    unguarded = _install()
    for code in [code for code, guards in unguarded.items() if _compat.guard_text_of(parameter) in guards]:
        _compat.forget_graphs_of(code)
        del unguarded[code]


def _first_uses(graph: GraphModule, inputs: Sequence[Any]) -> Iterator[tuple[Tensor, Node]]:
    """Each trainable leaf, with the node after whose backward its gradient is complete."""
    given = dict(zip((node for node in graph.graph.nodes if node.op == "placeholder"), inputs))
    seen: set[int] = set()
    for node in filter(is_differentiated, graph.graph.nodes):
        # An old Dynamo leaves the parameters in their modules.
        values: list[Any] = (
            [*graph.get_submodule(node.target).parameters()] if node.op == "call_module" else []
        )
        for argument in node.all_input_nodes:
            values.append(
                getattr(graph, argument.target, None) if argument.op == "get_attr" else given.get(argument)
            )
        for value in values:
            if isinstance(value, Tensor) and value.is_leaf and value.requires_grad and id(value) not in seen:
                seen.add(id(value))
                yield value, node


def _cuts_for(graph: GraphModule, uses: Sequence[tuple[Tensor, Node]]) -> list[int]:
    gradient_bytes: Counter[Node] = Counter()
    for parameter, node in uses:
        gradient_bytes[node] += parameter.numel() * parameter.element_size()
    return find_cuts(list(graph.graph.nodes), gradient_bytes)


def _compile(
    backend: _compat.Backend, sources: Sequence[Any], graph: GraphModule, inputs: Sequence[Any]
) -> Any:
    try:
        cuts = _choose_cuts(graph, inputs, sources)
        pieces = _compile_in_pieces(backend, graph, inputs, cuts) if cuts else None
    except Exception as error:
        if _compat.is_meant_for_dynamo(error):
            raise
        whole = backend(graph, inputs)  # If this fails too, the cuts were not the cause.
        warnings.warn(
            f"hvdcpp could not compile this model in pieces ({error!r:.300}), and has compiled it whole. The "
            "results are right, but its gradients are sent only when its backward has ended.",
            RuntimeWarning,
            stacklevel=1,
        )
        return whole
    return backend(graph, inputs) if pieces is None else pieces


def _choose_cuts(graph: GraphModule, inputs: Sequence[Any], sources: Sequence[Any]) -> list[int]:
    """Models of one class share their graphs, so a graph that could be cut also gets a guard."""
    uses = list(_first_uses(graph, inputs))
    overlapped = [use for use in uses if _is_overlapped(use[0])]
    cuts = _cuts_for(graph, overlapped or uses)
    if not cuts:
        return []
    largest = max((parameter for parameter, _ in overlapped or uses), key=Tensor.numel)
    source = next((source for source, value in zip(sources, inputs) if value is largest), None)
    expected = bool(overlapped)
    text = f"{'a' if expected else 'no'} DistributedOptimizer reduces the parameters during backward"
    _compat.guard_on(source, lambda parameter: _is_overlapped(parameter) == expected, text)
    return cuts if expected else []


def _compile_in_pieces(
    backend: _compat.Backend, graph: GraphModule, inputs: Sequence[Any], cuts: list[int]
) -> GraphModule:
    from torch.fx.passes.split_module import split_module  # It is slow to import.

    pieces = {node: bisect.bisect_right(cuts, position) for position, node in enumerate(graph.graph.nodes)}
    # Pieces that do not depend on each other may still draw random numbers, or call collectives.
    split = split_module(graph, graph, pieces.__getitem__, keep_original_order=True)
    _compat.compile_pieces(graph, split, backend, inputs)
    return split
