"""Connects autograd to the gradient reducer: the hooks, and access to tensors."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack
from torch.utils.hooks import RemovableHandle

from hvdcpp import _native
from hvdcpp._core import ProcessSet
from hvdcpp._core.compression import is_int8
from hvdcpp.torch import _compat
from hvdcpp.torch._collectives import (
    Compression,
    Compressor,
    kernel_form,
    resolved,
    sparse_allreduce_async,
)
from hvdcpp.torch._optimizer.overlaps import Overlaps
from hvdcpp.torch._optimizer.passes import passes

# The form of a gradient that is not sparse.
_NONE, _DENSE = -1, 0
# The values of core::Gradients::Change.
_UNCHANGED, _EDITED, _CLEARED = range(3)
_COMMON_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# torch widens what it sums, so this bounds the memory that a digest takes.
_DIGEST_CHUNK = 1 << 22


@dataclass(frozen=True)
class Settings:
    """How an optimizer's gradients are reduced."""

    op: int
    predivide: float
    compression: Compressor
    sparse_as_dense: bool
    process_set: ProcessSet
    # As given when the optimizer was wrapped. The ranks compare these three.
    passes_per_step: int
    class_name: str
    is_sharded: bool


# A tensor's attribute dictionary identifies it without keeping its memory alive. A weak reference would too,
# but `torch.utils.swap_tensors` refuses a tensor that has one. A swap exchanges the dictionaries.
_identity: Callable[[Tensor], object] = vars
_gradient_of: Callable[[Tensor], Any] = operator.attrgetter("grad")
_is_sparse: Callable[[Tensor], bool] = operator.attrgetter("is_sparse")


def _can_be_lent_as_they_are(gradients: list[Any]) -> bool:
    """That is the usual case, so no Python code runs for each gradient."""
    return (
        set(map(type, gradients)) == {Tensor}
        and not any(any(map(test, gradients)) for test in (_is_sparse, Tensor.is_conj, Tensor.is_neg))
        and not _compat.any_shares_memory(gradients)
    )


@contextlib.contextmanager
def _hookable(parameter: Tensor) -> Iterator[Tensor]:
    """A frozen parameter refuses new hooks, but keeps them for when it is unfrozen."""
    trainable = parameter.requires_grad
    try:
        yield parameter.requires_grad_(True)
    finally:
        parameter.requires_grad_(trainable)


class _Loan:
    """Gradients that the runtime reduces in place, or copies of them, such as compressed ones."""

    def __init__(
        self,
        gradients: list[Tensor],
        compression: Compressor = Compression.none,
        in_use: Container[int] = (),
        after_settling: Sequence[Callable[[], None]] = (),
    ) -> None:
        """The memory of the gradients at the positions `in_use` must stay as it is until `settle`."""
        self._after_settling = after_settling
        self._stand_ins: list[tuple[Tensor, Tensor, Compressor, Any]] = []
        if is_int8(compression):
            compression = Compression.none  # The runtime rounds, as it sends.
        if compression is not Compression.none or in_use:
            gpu_compresses = kernel_form(compression) != _native.AS_IS
            gradients = [
                self._stand_in(
                    g, Compression.none if gpu_compresses and g.is_cuda else compression, i in in_use
                )
                for i, g in enumerate(gradients)
            ]
        self.capsules = list(map(to_dlpack, gradients))

    def _stand_in(self, gradient: Tensor, compression: Compressor, is_in_use: bool) -> Tensor:
        if compression is Compression.none and not is_in_use:
            return gradient
        stand_in, ctx = compression.compress(gradient.detach().clone() if is_in_use else gradient.detach())
        self._stand_ins.append((gradient, stand_in, compression, ctx))
        return stand_in

    def settle(self) -> None:
        for gradient, stand_in, compression, ctx in self._stand_ins:
            gradient.detach().copy_(compression.decompress(stand_in, ctx))
        for action in self._after_settling:
            action()


class Gradients:
    """The hooks and tensors of a fixed list of parameters. core/training/gradients.h has the methods."""

    # Memory can be shared between the gradients of different optimizers.
    _all: ClassVar[weakref.WeakSet[Gradients]] = weakref.WeakSet()

    def __init__(
        self,
        optimizer: _native.RegisteredOptimizer,
        parameters: Sequence[Tensor],
        settings: Settings,
        hyperparameters: Callable[[], int],
        copies: Container[Tensor],
        written: set[Tensor],
    ) -> None:
        """`copies` are not reduced until autograd writes to them, which adds them to `written`."""
        self._all.add(self)
        self._copies = {index for index, parameter in enumerate(parameters) if parameter in copies}
        self._written = written
        self.parameters = parameters
        self.hyperparameters = hyperparameters
        self._identities = list(map(_identity, parameters))
        self.settings = settings
        # This makes a cycle through C++ that the collector cannot see. Closing the optimizer ends it.
        self._optimizer = optimizer
        self._hooks: dict[int, RemovableHandle] = {}
        self._guards: dict[int, RemovableHandle] = {}
        self._wants_guard: set[int] = set()
        self._aside: dict[int, Tensor | None] = {}
        self._reduced: dict[int, object] = {}
        self._remembered: dict[int, tuple[object, int]] = {}
        self._noted: list[tuple[Tensor, object, int]] = []
        self._sample = b""
        self._writes = self._count_writes()

    def hook(self, indices: list[int]) -> None:
        for handles in (self._hooks, self._guards):
            for index in handles.keys() - indices:
                handles.pop(index).remove()
        for index in indices:
            if index not in self._hooks and self.parameters[index].is_leaf:
                hook = self._optimizer.ready_hook(index, passes)
                if index in self._copies:
                    hook = functools.partial(self._on_write_to_copy, hook)
                with _hookable(self.parameters[index]) as parameter:
                    self._hooks[index] = parameter.register_post_accumulate_grad_hook(hook)
        self.guard(list(self._wants_guard))

    @classmethod
    def all(cls) -> list[Gradients]:
        return list(cls._all)

    def handles(self) -> list[tuple[int, RemovableHandle, RemovableHandle | None]]:
        """The index of each hooked parameter, with its hook and its guard."""
        return [(index, hook, self._guards.get(index)) for index, hook in self._hooks.items()]

    def prepare(self, index: int) -> None:
        """Does a guard's work ahead of time."""
        if self._optimizer.needs_preparation(index):
            self._optimizer.before_accumulation(index)

    def _on_write_to_copy(self, hook: Callable[[Tensor], None], parameter: Tensor) -> None:
        self._written.add(parameter)
        hook(parameter)

    def follow_swaps(self) -> None:
        """`swap_tensors` leaves a parameter's hooks with its old tensor. This needs no other rank."""
        if all(map(operator.is_, map(_identity, self.parameters), self._identities)):
            return
        for parameter, identity in zip(self.parameters, self._identities):
            if _identity(parameter) is not identity:
                _compat.reattach_hooks(parameter)
        self._identities = list(map(_identity, self.parameters))

    def forms(self, indices: list[int]) -> list[int]:
        parameters = self.parameters
        copies = {i for i in self._copies if parameters[i] not in self._written}
        gradients = [None if i in copies else parameters[i].grad for i in indices]
        return [_NONE if g is None else g.sparse_dim() if g.is_sparse else _DENSE for g in gradients]

    def lend(self, indices: list[int], in_pass: bool) -> _Loan:
        gradients = list(map(_gradient_of, map(self.parameters.__getitem__, indices)))
        if not _can_be_lent_as_they_are(gradients):
            del gradients  # It would keep replaced ones alive, and their memory shared.
            return self._lend_one_by_one(indices, in_pass)
        self._reduced.update(zip(indices, map(_identity, gradients)))
        return _Loan(gradients, self.settings.compression)

    def _lend_one_by_one(self, indices: list[int], in_pass: bool) -> _Loan:
        gradients: list[Tensor] = []
        in_use = set()
        stores: list[Callable[[], None]] = []
        overlaps: Overlaps | None = None
        for index in indices:
            parameter = self.parameters[index]
            gradient = parameter.grad
            if gradient is None:
                gradient = parameter.grad = torch.zeros_like(parameter, dtype=_gradient_dtype(parameter))
            if gradient.is_sparse and parameter.is_sparse:
                # torch refuses a dense gradient for a sparse parameter, so the dense copy stays in the loan.
                gradient = gradient.to_dense()
                stores.append(functools.partial(self._store_as_sparse, index, gradient))
            elif gradient.is_sparse:
                gradient = parameter.grad = gradient.to_dense()
            elif gradient.is_conj() or gradient.is_neg():
                gradient = parameter.grad = gradient.clone()
            elif _compat.shares_memory(gradient):
                overlaps = overlaps or Overlaps(self._hooked_by_any_optimizer())
                if overlaps.needs_own_memory(parameter, gradient):
                    gradient = parameter.grad = gradient.clone()
                elif in_pass:
                    # It is part of the user's buffer, where it must stay, or of one that backward reads.
                    in_use.add(len(gradients))
            gradients.append(gradient)
        self._reduced.update(zip(indices, map(_identity, gradients)))
        return _Loan(gradients, self.settings.compression, in_use, stores)

    def _store_as_sparse(self, index: int, dense: Tensor) -> None:
        self._set_reduced(index, dense.detach().to_sparse(self.parameters[index].sparse_dim()))

    def _hooked_by_any_optimizer(self) -> set[Tensor]:
        return {other.parameters[index] for other in list(self._all) for index in list(other._hooks)}

    def is_final(self, index: int) -> bool:
        hook = self._hooks.get(index)
        return hook is not None and _compat.is_last_gradient_hook(self.parameters[index], hook)

    def replaced(self) -> list[int]:
        parameters = self.parameters
        return [
            index
            for index, reduced in self._reduced.items()
            if (gradient := parameters[index].grad) is None or _identity(gradient) is not reduced
        ]

    def reduce_sparse(self, index: int, sparse_dims: int, name: str) -> None:
        parameter, settings = self.parameters[index], self.settings
        gradient = parameter.grad
        if gradient is None:
            indices = parameter.new_empty((sparse_dims, 0), dtype=torch.int64)
            values = parameter.new_empty((0, *parameter.shape[sparse_dims:]))
            gradient = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
        wait = sparse_allreduce_async(gradient.detach().coalesce(), name, settings.op, settings.process_set)
        self._set_reduced(index, wait().coalesce())

    def make_sparse(self, index: int, sparse_dims: int) -> None:
        self._set_reduced(index, cast(Tensor, self.parameters[index].grad).detach().to_sparse(sparse_dims))

    def _set_reduced(self, index: int, gradient: Tensor) -> None:
        self.parameters[index].grad = gradient
        self._reduced[index] = _identity(gradient)

    def guard(self, indices: list[int]) -> None:
        self._wants_guard.update(indices)
        for index in indices:
            if index in self._hooks and index not in self._guards:
                hook = self._optimizer.guard_hook(index, _prepare_on_accumulation)
                with _hookable(self.parameters[index]) as parameter:
                    self._guards[index] = parameter.register_hook(hook)

    def set_aside(self, index: int) -> None:
        parameter = self.parameters[index]
        self._aside[index], parameter.grad = parameter.grad, None

    def put_back(self, index: int) -> None:
        first, second = self._aside.pop(index), self.parameters[index].grad
        if first is not None:
            if second is not None:
                first.detach().add_(second.detach())
            self._set_reduced(index, first)

    def scale(self, index: int, factor: float) -> None:
        gradient = self.parameters[index].grad
        if gradient is not None:
            _compat.stored_values(gradient).detach().mul_(factor)

    def checksum(self) -> int:
        gradients = (parameter.grad for parameter in self.parameters)
        values = (_compat.stored_values(g) for g in gradients if g is not None)
        return _native.checksum([to_dlpack(resolved(tensor).cpu()) for tensor in values])

    def remember(self) -> None:
        gradients = enumerate(parameter.grad for parameter in self.parameters)
        self._remembered = {
            index: (_identity(g), _compat.version_of(g)) for index, g in gradients if g is not None
        }

    def is_remembered(self, index: int) -> bool:
        gradient = self.parameters[index].grad
        if gradient is None or index not in self._remembered:
            return False
        identity, version = self._remembered[index]
        return identity is _identity(gradient) and version == _compat.version_of(gradient)

    def note(self, indices: list[int]) -> None:
        self._noted = [
            (parameter, _identity(gradient), _compat.version_of(gradient))
            for parameter in map(self.parameters.__getitem__, indices)
            if (gradient := parameter.grad) is not None
        ]
        self._sample = self._take_sample()

    def _take_sample(self) -> bytes:
        """The first values of the last noted gradient. A write through `.data` leaves versions alone."""
        gradient = self._noted[-1][0].grad if self._noted else None
        if type(gradient) is not Tensor or gradient.layout != torch.strided:
            return b""
        is_readable = gradient.is_cpu and gradient.is_contiguous()
        return ctypes.string_at(gradient.data_ptr(), min(gradient.nbytes, 256)) if is_readable else b""

    def _has_hidden_write(self) -> bool:
        """Whether the sample has changed although its gradient's version has not."""
        if self._take_sample() in (self._sample, b""):
            return False
        parameter, identity, version = self._noted[-1]
        gradient = cast(Tensor, parameter.grad)
        return _identity(gradient) is identity and _compat.version_of(gradient) == version

    def change(self, may_read: bool) -> int:
        change = _CLEARED
        trusts_versions = not self._has_hidden_write()
        for parameter, identity, version in self._noted:
            gradient = parameter.grad
            if gradient is None:
                continue
            if (
                trusts_versions
                and _identity(gradient) is identity
                and _compat.version_of(gradient) == version
            ):
                change = _UNCHANGED
            elif not may_read or _compat.stored_values(gradient).any():
                return _EDITED
        return change

    def lend_weights(self) -> _Loan:
        return _Loan([_fingerprint(parameter) for parameter in self.parameters])

    def note_weights(self) -> None:
        """The optimizer has ended a step."""
        self._writes = self._count_writes()

    def weights_were_edited(self) -> bool:
        return self._count_writes() != self._writes

    def _count_writes(self) -> int:
        return sum(map(_compat.version_of, self.parameters))


def _fingerprint(parameter: Tensor) -> Tensor:
    """A CPU tensor that tells these weights from others, whatever their layout."""
    is_ordinary = type(parameter) is nn.Parameter and parameter.dtype in _COMMON_DTYPES
    if is_ordinary and parameter.layout == torch.strided and parameter.is_cpu:
        return resolved(parameter)
    weight = resolved(parameter.detach())
    if weight.is_sparse:
        weight = weight.coalesce().values()
    if type(weight) is not Tensor or weight.layout != torch.strided or weight.is_meta:
        return torch.empty(0, device="cpu")  # It has no plain memory to compare.
    return _digest(weight).cpu() if weight.is_cuda else _bits(weight).cpu()


def _bits(weight: Tensor) -> Tensor:
    if weight.is_complex():
        weight = torch.view_as_real(weight)
    return weight.view(_INTEGERS[weight.element_size()])


def _digest(weight: Tensor) -> Tensor:
    """A few sums of the weights' bits, computed on the device so that little is copied to the host."""
    chunks = _bits(weight).reshape(-1).split(_DIGEST_CHUNK)
    return torch.stack([chunk.sum(dtype=torch.int64) for chunk in chunks])


def _gradient_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def _prepare_on_accumulation(optimizer: _native.RegisteredOptimizer, index: int) -> None:
    def prepare(_: object) -> None:
        handle.remove()
        optimizer.before_accumulation(index)

    # A tensor's hook fires under autograd.grad too; its node's fires only if the gradient is accumulated.
    handle = _compat.current_autograd_node().register_prehook(prepare)
