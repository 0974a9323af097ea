"""The collectives as the operators `torch.ops.hvdcpp.*`, which are registered when this file is imported.

An operator sends exactly what the eager call sends, in forward and in backward, since one rank may run
compiled code while another does not. Whatever a shape or a gradient needs to know about this rank is an
argument, because the ranks share the compiler's caches, which know a graph only by its arguments.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hvdcpp._core.ops import Adasum, Average, Sum
from hvdcpp._core.process_sets import process_set_with_id
from hvdcpp._native import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, INT8, REDUCESCATTER, SINGLE, WAIT
from hvdcpp.torch._collectives.autograd import padded
from hvdcpp.torch._collectives.tensors import collectives, submit
from hvdcpp.torch._compile import _compat

_library = torch.library.Library("hvdcpp", "DEF")


@dataclass(frozen=True)
class _Call(abc.ABC):
    """An operator's arguments after its list of tensors, and what it does. Calling it calls the operator."""

    name: str | None
    process_set: int

    operator: ClassVar[str]
    # The schema of the fields that a subclass adds.
    arguments: ClassVar[str]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        results: list[Tensor] = getattr(torch.ops.hvdcpp, self.operator)(list(tensors), *vars(self).values())
        return results

    def submit(self, kind: int, tensors: Any, *args: Any, form: int = WAIT, **kwargs: Any) -> Any:
        return submit(form, kind, tensors, self.name, process_set_with_id(self.process_set), *args, **kwargs)

    @abc.abstractmethod
    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        """Runs the collective. Contiguous inputs give contiguous results."""

    def fake(self, tensors: list[Tensor]) -> list[Tensor]:
        """Tensors with the shapes of the results."""
        return [tensor.new_empty(tensor.shape) for tensor in tensors]

    @abc.abstractmethod
    def backward(self, gradients: Sequence[Tensor], ctx: Any) -> Sequence[Tensor | None]: ...

    def jvp(self, tangents: Sequence[Any], ctx: Any) -> Sequence[Tensor | None]:
        """A collective is linear, so the tangents go the way of the values. An integer tensor has none."""
        results = iter(replace(self, name=None)([tangent for tangent in tangents if tangent is not None]))
        return [None if tangent is None else next(results) for tangent in tangents]

    def check_batched(self, dims: Sequence[int | None]) -> None:
        """Raises if `vmap` cannot treat its batch as one more dimension of the tensors."""
        return


def _with_rows(tensor: Tensor, rows: int | None, at_least: int = 0) -> Tensor:
    """A fake result. None stands for a number of rows that only the other ranks know."""
    count = torch.library.get_ctx().new_dynamic_size(min=at_least) if rows is None else rows
    return tensor.new_empty((count, *tensor.shape[1:]))


def _lower_bound(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    return 2 if not _compat.depends_on_data(size) and size >= 2 else 0


def _check_rows(operator: str, result: Tensor, rows: int) -> None:
    if len(result) != rows:
        raise ValueError(
            f"{operator}: out has {rows} rows, but the result has {len(result)}. Pass one that fits."
        )


@dataclass(frozen=True)
class _Allreduce(_Call):
    op: int
    prescale: float = 1.0
    postscale: float = 1.0
    int8: bool = False

    operator = "allreduce"
    arguments = "int op, float prescale, float postscale, bool int8"

    def run(self, tensors: list[Tensor]) -> Any:
        return self.submit(
            ALLREDUCE,
            tensors,
            self.op,
            self.prescale,
            self.postscale,
            form=WAIT | INT8 if self.int8 else WAIT,
        )

    def backward(self, gradients: Sequence[Tensor], ctx: Any) -> list[Tensor]:
        return replace(self, name=None, int8=False)(gradients)

    def jvp(self, tangents: Sequence[Any], ctx: Any) -> Sequence[Tensor | None]:
        if self.op not in (Average, Sum):
            raise ValueError(
                "allreduce: only op=Average and op=Sum have a forward-mode derivative. Pass tensor.detach()."
            )
        return super().jvp(tangents, ctx)

    def check_batched(self, dims: Sequence[int | None]) -> None:
        if self.op == Adasum:
            raise ValueError(
                "allreduce: op=Adasum would mix the entries of vmap's batch. Call it in a loop instead."
            )


@dataclass(frozen=True)
class _Broadcast(_Call):
    root: int
    is_root: bool

    operator = "broadcast"
    arguments = "int root, bool is_root"

    def run(self, tensors: list[Tensor]) -> Any:
        return self.submit(BROADCAST, tensors, root=self.root)

    def backward(self, gradients: Sequence[Tensor], ctx: Any) -> list[Tensor]:
        averages = _Allreduce(None, self.process_set, Average)(gradients)
        # Unlike new zeros, these stay in the graph, so all members take part in a second derivative.
        return [a.where(a.new_full((), self.is_root, dtype=torch.bool), 0) for a in averages]


@dataclass(frozen=True)
class _Allgather(_Call):
    gradient_op: int
    members: int
    position: int
    # Of each result, if the caller knows them.
    rows: Sequence[int] | None

    operator = "allgather"
    arguments = "int gradient_op, int members, int position, SymInt[]? rows"

    def run(self, tensors: list[Tensor]) -> Any:
        results = self.submit(ALLGATHER, tensors)
        for result, rows in zip(results, self.rows or ()):
            _check_rows(self.operator, result, rows)
        return results

    def fake(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.rows is not None:
            return list(map(_with_rows, tensors, self.rows))
        # The bound spares the compiler its special cases for no rows and for one.
        return [_with_rows(tensor, None, at_least=_lower_bound(tensor.shape[0])) for tensor in tensors]

    def backward(self, gradients: Sequence[Tensor], ctx: Any) -> list[Tensor]:
        own_rows = torch.stack([torch.full((1,), rows, device="cpu") for rows in ctx.rows], dim=1)
        (all_rows,) = replace(self, name=None, rows=[self.members])([own_rows])
        starts = all_rows[: self.position].sum(dim=0)
        reduced = _Allreduce(None, self.process_set, self.gradient_op)(gradients)
        # The starts stay in a tensor, because a compiled graph cannot read them.
        return [
            whole.index_select(0, torch.arange(rows, device=whole.device) + start)
            for whole, rows, start in zip(reduced, ctx.rows, starts.unbind())
        ]


@dataclass(frozen=True)
class _Reducescatter(_Call):
    op: int
    prescale: float
    postscale: float
    members: int
    position: int

    operator = "reducescatter"
    arguments = "int op, float prescale, float postscale, int members, int position"

    def run(self, tensors: list[Tensor]) -> Any:
        return self.submit(REDUCESCATTER, tensors, self.op, self.prescale, self.postscale)

    def fake(self, tensors: list[Tensor]) -> list[Tensor]:
        later_members = self.members - 1 - self.position
        return [_with_rows(tensor, (tensor.shape[0] + later_members) // self.members) for tensor in tensors]

    def backward(self, gradients: Sequence[Tensor], ctx: Any) -> list[Tensor]:
        factor = self.prescale * self.postscale * (self.members if self.op == Sum else 1)
        allgather = _Allgather(None, self.process_set, Average, self.members, self.position, ctx.rows)
        return allgather([gradient * factor for gradient in gradients])


@dataclass(frozen=True)
class _Alltoall(_Call):
    """Takes a tensor and perhaps its splits, and returns the result and the received splits."""

    members: int
    # Of the result, if the caller knows them. With `pads`, zeros make up for the rows that do not arrive.
    rows: int | None
    pads: bool

    operator = "alltoall"
    arguments = "int members, SymInt? rows, bool pads"

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        splits = tensors[1] if len(tensors) > 1 else None
        counts = None if splits is None else collectives.splits_to_list(splits)
        result, received = self.submit(ALLTOALL, tensors[0], form=WAIT | SINGLE, splits=counts)
        if self.rows is not None:
            result = padded(result, self.rows) if self.pads else result
            _check_rows(self.operator, result, self.rows)
        return [result, collectives.splits_from_list(received, splits)]

    def fake(self, tensors: list[Tensor]) -> list[Tensor]:
        device = tensors[1].device if len(tensors) > 1 else "cpu"
        return [
            _with_rows(tensors[0], self.rows),
            torch.empty(self.members, dtype=torch.int32, device=device),
        ]

    def backward(self, gradients: Sequence[Tensor], ctx: Any) -> list[Tensor | None]:
        (received,) = ctx.saved_tensors
        sent, _ = replace(self, name=None, rows=ctx.rows[0], pads=True)([gradients[0], received])
        return [sent, None][: len(ctx.rows)]

    def jvp(self, tangents: Sequence[Any], ctx: Any) -> list[Tensor | None]:
        return [replace(self, name=None)([tangents[0], *ctx.saved_tensors])[0], None]

    def check_batched(self, dims: Sequence[int | None]) -> None:
        if len(dims) > 1 and dims[1] is not None:
            raise ValueError("alltoall: vmap cannot map over splits. Pass the same for the whole batch.")


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _Derivatives(torch.autograd.Function):
    """The rules of a call. Those given to `torch.library.register_autograd` do not serve torch.func."""

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        with _compat.below_autograd():
            return tuple(call(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call, *tensors = inputs
        ctx.rows = [tensor.shape[0] if tensor.dim() else 1 for tensor in tensors]
        ctx.is_inexact = list(map(_is_inexact, tensors))
        ctx.mark_non_differentiable(*(result for result in output if not _is_inexact(result)))
        if isinstance(ctx.call, _Alltoall):
            ctx.save_for_backward(output[1].clone())  # The user may write into the original.
            ctx.save_for_forward(*tensors[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return (None, *ctx.call.backward(gradients, ctx))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [tangent if is_inexact else None for tangent, is_inexact in zip(tangents, ctx.is_inexact)]
        return tuple(ctx.call.jvp(given, ctx))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], call: _Call, *tensors: Tensor) -> tuple[Any, Any]:
        """The batch travels as the last dimension, since the collectives divide and join the first."""
        dims = in_dims[1:]
        call.check_batched(dims)
        results = call([t if dim is None else t.movedim(dim, -1) for t, dim in zip(tensors, dims)])
        out_dims = [None if dim is None else t.dim() - 1 for t, dim in zip(results, (*dims, None))]
        return tuple(results), tuple(out_dims)


def _run(kind: Any, tensors: list[Tensor], *arguments: Any) -> Any:
    return kind(*arguments).run([t.contiguous() if t.layout == torch.strided else t for t in tensors])


def _differentiate(kind: Any, tensors: list[Tensor], *arguments: Any) -> list[Tensor]:
    return list(_Derivatives.apply(kind(*arguments), *tensors))


def _run_with_autograd(kind: Any, tensors: list[Tensor], *arguments: Any) -> Any:
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if needs_gradient or any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        return _differentiate(kind, tensors, *arguments)
    with _compat.below_autograd():
        return kind(*arguments)(tensors)


def _register(kind: Any) -> None:
    name = f"hvdcpp::{kind.operator}"
    schema = f"(Tensor[] tensors, str? name, int process_set, {kind.arguments}) -> Tensor[]"
    # Without the second tag, the compiler would run a collective on a constant tensor while it traces.
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded)
    torch.library.define(name, schema, lib=_library, tags=tags)
    torch.library.register_fake(name, lambda tensors, *rest: kind(*rest).fake(tensors), lib=_library)
    for key, kernel in (
        ("CompositeExplicitAutograd", _run),
        ("Autograd", _run_with_autograd),
        (_compat.BEFORE_TRANSFORMS, _differentiate),
    ):
        hidden = _compat.without_dynamo(functools.partial(kernel, kind))
        _library.impl(kind.operator, hidden, key)
    _compat.keep_in_order(_library, name)


for _kind in (_Allreduce, _Broadcast, _Allgather, _Reducescatter, _Alltoall):
    _register(_kind)
