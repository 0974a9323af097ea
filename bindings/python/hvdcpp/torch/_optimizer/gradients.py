"""Connects autograd to the gradient reducer: the hooks, and access to tensors.

A steady step runs no Python code for each parameter. So what it calls goes over the gradients with `map` and
native functions, and has loops only for the unusual ones.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hvdcpp import _native
from hvdcpp._core import ProcessSet
from hvdcpp.torch import _compat, _digests
from hvdcpp.torch._collectives import Average, Compressor, sparse_allreduce_async
from hvdcpp.torch._optimizer.loans import Loan
from hvdcpp.torch._optimizer.overlaps import Overlaps
from hvdcpp.torch._optimizer.passes import passes

# The form of a gradient that is not sparse.
_NONE, _DENSE = -1, 0
# The values of core::Gradients::Change.
_UNCHANGED, _EDITED, _CLEARED = range(3)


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
_dtype_of: Callable[[Tensor], torch.dtype] = operator.attrgetter("dtype")
_exists: Callable[[object], bool] = functools.partial(operator.is_not, None)


def _each(attribute: str, gradients: Iterable[Tensor | None]) -> Iterator[Any]:
    """That attribute of each gradient, or None where there is no gradient."""
    return map(getattr, gradients, repeat(attribute), repeat(None))


def _identities(gradients: Iterable[Tensor | None]) -> Iterator[object]:
    return _each("__dict__", gradients)


# Why a gradient may be unfit to be lent as it is. Each test sees only those that passed the earlier ones.
_OBSTACLES: list[Callable[[Any], Iterable[bool]]] = [
    lambda gradients: map(operator.is_not, map(type, gradients), repeat(Tensor)),
    functools.partial(_each, "is_sparse"),
    functools.partial(map, Tensor.is_conj),
    functools.partial(map, Tensor.is_neg),
    _compat.each_shares_memory,
]


def _find_unusual(gradients: dict[int, Any]) -> list[int]:
    """Takes those with an obstacle out of `gradients`, and returns their keys."""
    unusual: list[int] = []
    for obstacle in _OBSTACLES:
        for index in list(compress(gradients, obstacle(gradients.values()))):
            del gradients[index]
            unusual.append(index)
    return unusual


@contextlib.contextmanager
def _hookable(parameter: Tensor) -> Iterator[Tensor]:
    """A frozen parameter refuses new hooks, but keeps them for when it is unfrozen."""
    trainable = parameter.requires_grad
    try:
        yield parameter.requires_grad_(True)
    finally:
        parameter.requires_grad_(trainable)


class _Record:
    """Which tensors some gradients were, and their versions. It leaves out parameters that had none."""

    def __init__(self, indices: Sequence[int] = (), gradients: Sequence[Tensor | None] = ()) -> None:
        self.indices = list(compress(indices, map(_exists, gradients)))
        present: list[Any] = list(filter(_exists, gradients))
        self._identities = dict(zip(self.indices, map(_identity, present)))
        self._versions = dict(zip(self.indices, map(_compat.version_of, present)))

    def has(self, index: int, gradient: Tensor | None) -> bool:
        if gradient is None or self._identities.get(index) is not _identity(gradient):
            return False
        return self._versions[index] == _compat.version_of(gradient)

    def has_each(self, gradients: Sequence[Any]) -> list[bool]:
        """`gradients` are those at `indices`."""
        is_same = list(map(operator.is_, _identities(gradients), self._identities.values()))
        versions = map(_compat.version_of, compress(gradients, is_same))
        is_unwritten = map(operator.eq, versions, compress(self._versions.values(), is_same))
        kept = set(compress(compress(self.indices, is_same), is_unwritten))
        return list(map(kept.__contains__, self.indices))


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
        """`copies` are master copies. When autograd writes to one, that adds it to `written`."""
        self._all.add(self)
        # By their ids, since a tensor's hash is Python code.
        self._all_copies = {id(p): index for index, p in enumerate(parameters) if p in copies}
        # These are not reduced until they are written, since their gradients may have been taken from reduced
        # ones. Only an average can safely be repeated.
        self._copies = {} if settings.op == Average else self._all_copies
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
        self._remembered = self._noted = _Record()
        self._on_gpu = [parameter for parameter in parameters if parameter.is_cuda]
        self._sample = b""
        self._writes = self._count_writes()

    def hook(self, indices: list[int]) -> None:
        for handles in (self._hooks, self._guards):
            for index in handles.keys() - indices:
                handles.pop(index).remove()
        for index in indices:
            if index not in self._hooks and self.parameters[index].is_leaf:
                hook = self._optimizer.ready_hook(index, passes)
                if id(self.parameters[index]) in self._copies:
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

    def _at(self, indices: Iterable[int]) -> list[Any]:
        return list(map(_gradient_of, map(self.parameters.__getitem__, indices)))

    def forms(self, indices: list[int]) -> list[int]:
        gradients = self._at(indices)
        is_sparse = list(_each("is_sparse", gradients))
        forms = map({None: _NONE}.get, is_sparse, repeat(_DENSE))
        others = {index: g.sparse_dim() for index, g in compress(zip(indices, gradients), is_sparse)}
        if self._copies:
            unwritten = self._copies.keys() - map(id, self._written)
            others.update(zip(map(self._copies.__getitem__, unwritten), repeat(_NONE)))
        return list(map(others.get, indices, forms))

    def lend(self, indices: list[int], in_pass: bool) -> Loan:
        if not in_pass:
            self._copy_those_assigned_twice(indices)
        gradients = dict(zip(indices, self._at(indices)))
        in_use: list[int] = []
        stores: list[Callable[[], None]] = []
        if unusual := set(_find_unusual(gradients)):
            ordered = list(filter(unusual.__contains__, indices))
            overlaps = Overlaps(self._hooked_by_any_optimizer, [self.parameters[i] for i in ordered])
            for index in ordered:
                gradient, is_shared = self._make_lendable(self.parameters[index], overlaps)
                gradients[index] = gradient
                if is_shared and in_pass:
                    in_use.append(index)
                if self.parameters[index].is_sparse and gradient is not self.parameters[index].grad:
                    stores.append(functools.partial(self._store_as_sparse, index, gradient))
            gradients = dict(zip(indices, map(gradients.__getitem__, indices)))
        self._reduced.update(zip(indices, map(_identity, gradients.values())))
        return Loan(gradients, self.settings.compression, in_use, stores)

    def _copy_those_assigned_twice(self, indices: list[int]) -> None:
        """`autograd.grad` gives both sides of a sum the same tensor, whose storage then has only one user."""
        gradients = self._at(indices)
        if not _compat.any_has_second_owner(filter(_exists, gradients)):
            return
        hooked = list(self._hooked_by_any_optimizer())
        # A master copy may share its original's gradient for good.
        is_copy = map(self._all_copies.__contains__, map(id, hooked))
        held = map(_gradient_of, compress(hooked, map(operator.not_, is_copy)))
        owners = Counter(map(id, filter(_exists, held)))
        is_repeated = map(operator.gt, map(owners.get, map(id, gradients), repeat(0)), repeat(1))
        for index, gradient in compress(zip(indices, gradients), is_repeated):
            self.parameters[index].grad = gradient.clone()

    @staticmethod
    def _make_lendable(parameter: Tensor, overlaps: Overlaps) -> tuple[Tensor, bool]:
        """A dense gradient, and whether it still shares its memory with another tensor."""
        gradient = parameter.grad
        if gradient is None:
            gradient = parameter.grad = torch.zeros_like(parameter, dtype=_gradient_dtype(parameter))
        if gradient.is_sparse and parameter.is_sparse:
            # torch refuses a dense gradient for a sparse parameter, so the dense copy stays in the loan.
            gradient = gradient.to_dense()
        elif gradient.is_sparse:
            gradient = parameter.grad = gradient.to_dense()
        elif gradient.is_conj() or gradient.is_neg():
            gradient = parameter.grad = gradient.clone()
        elif _compat.shares_memory(gradient):
            if not overlaps.needs_own_memory(parameter, gradient):
                # It is part of the user's buffer, where it must stay, or of one that backward reads.
                return gradient, True
            gradient = parameter.grad = gradient.clone()
        return gradient, False

    def _store_as_sparse(self, index: int, dense: Tensor) -> None:
        self._set_reduced(index, dense.detach().to_sparse(self.parameters[index].sparse_dim()))

    def _hooked_by_any_optimizer(self) -> Iterable[Tensor]:
        by_id: dict[int, Tensor] = {}
        for other in list(self._all):
            hooked = list(map(other.parameters.__getitem__, list(other._hooks)))
            by_id.update(zip(map(id, hooked), hooked))
        return by_id.values()

    def is_final(self, index: int) -> bool:
        hook = self._hooks.get(index)
        return hook is not None and _compat.is_last_gradient_hook(self.parameters[index], hook)

    def replaced(self) -> list[int]:
        identities = _identities(self._at(self._reduced))
        return list(compress(self._reduced, map(operator.is_not, identities, self._reduced.values())))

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
        for index in (self._hooks.keys() & indices) - self._guards.keys():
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
        gradients = filter(_exists, map(_gradient_of, self.parameters))
        return _digests.checksum(list(map(_compat.stored_values, gradients)))

    def remember(self) -> None:
        indices = range(len(self.parameters))
        self._remembered = _Record(indices, self._at(indices))

    def is_remembered(self, index: int) -> bool:
        return self._remembered.has(index, self.parameters[index].grad)

    def note(self, indices: list[int]) -> None:
        self._noted = _Record(indices, self._at(indices))
        self._sample = self._take_sample()

    def _take_sample(self) -> bytes:
        """The first values of the last noted gradient. A write through `.data` leaves versions alone."""
        gradient = self.parameters[self._noted.indices[-1]].grad if self._noted.indices else None
        if type(gradient) is not Tensor or gradient.layout != torch.strided:
            return b""
        is_readable = gradient.is_cpu and gradient.is_contiguous()
        return ctypes.string_at(gradient.data_ptr(), min(gradient.nbytes, 256)) if is_readable else b""

    def _has_hidden_write(self) -> bool:
        """Whether the sample has changed although its gradient's version has not."""
        if self._take_sample() in (self._sample, b""):
            return False
        index = self._noted.indices[-1]
        return self._noted.has(index, self.parameters[index].grad)

    def change(self, may_read: bool) -> int:
        gradients = self._at(self._noted.indices)
        is_kept = [False] * len(gradients) if self._has_hidden_write() else self._noted.has_each(gradients)
        written = list(filter(_exists, compress(gradients, map(operator.not_, is_kept))))
        if written and (not may_read or _digests.any_nonzero(list(map(_compat.stored_values, written)))):
            return _EDITED
        return _UNCHANGED if any(is_kept) else _CLEARED

    def lend_weights(self) -> Loan:
        return Loan(dict(enumerate(_digests.fingerprints(self.parameters))))

    def note_weights(self) -> None:
        """The optimizer has ended a step."""
        self._writes = self._count_writes()

    def weights_were_edited(self) -> bool:
        return self._count_writes() != self._writes

    def _count_writes(self) -> tuple[int, list[torch.dtype]]:
        """`half()` leaves versions alone. On the CPU the weights' size shows it, but a digest's does not."""
        return sum(map(_compat.version_of, self.parameters)), list(map(_dtype_of, self._on_gpu))


def _gradient_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def _prepare_on_accumulation(optimizer: _native.RegisteredOptimizer, index: int) -> None:
    def prepare(_: object) -> None:
        handle.remove()
        optimizer.before_accumulation(index)

    # A tensor's hook fires under autograd.grad too; its node's fires only if the gradient is accumulated.
    handle = _compat.current_autograd_node().register_prehook(prepare)
