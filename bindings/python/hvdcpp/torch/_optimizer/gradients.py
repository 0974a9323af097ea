"""Shows an optimizer's gradients to the reducer. core/training/gradients.h documents the methods."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack
from torch.utils.hooks import RemovableHandle

from hvdcpp import _native
from hvdcpp._core import ProcessSet
from hvdcpp.torch._collectives import (
    Compression,
    Compressor,
    allreduce,
    kernel_form,
    resolved,
    sparse_allreduce_async,
)
from hvdcpp.torch._optimizer.backward import passes
from hvdcpp.torch._optimizer.weights import Weights

_NONE, _DENSE = -1, 0


@dataclass(frozen=True)
class Settings:
    """How an optimizer's gradients are reduced."""

    op: int
    predivide: float
    compression: Compressor
    sparse_as_dense: bool
    process_set: ProcessSet


def _address_of_storage_object(tensor: Tensor) -> int:
    address: int = tensor.untyped_storage()._cdata
    return address


_count_users = torch._C._storage_Use_Count
# Versions of torch differ in what they count besides the tensor itself.
_SOLE_USER = _count_users(_address_of_storage_object(_probe := torch.empty(1, device="cpu")))
# Where torch has it, this spares each fresh gradient a Python object for its storage.
_address_of_storage = getattr(torch._C, "_storage_address", _address_of_storage_object)


def _shares_memory(tensor: Tensor) -> bool:
    if _count_users(_address_of_storage(tensor)) == 1:
        return False
    return _count_users(_address_of_storage_object(tensor)) > _SOLE_USER


@contextlib.contextmanager
def _hookable(parameter: Tensor) -> Iterator[Tensor]:
    """A frozen parameter refuses new hooks, but keeps them for when it is unfrozen."""
    trainable = parameter.requires_grad
    try:
        yield parameter.requires_grad_(True)
    finally:
        parameter.requires_grad_(trainable)


class _Loan:
    def __init__(self, gradients: list[Tensor], compression: Compressor, in_use: Container[int]) -> None:
        """The memory of the gradients at the positions `in_use` must stay as it is until `settle`."""
        self._stand_ins: list[tuple[Tensor, Tensor, Compressor, Any]] = []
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


class Gradients(Weights):
    """The gradients of a fixed list of parameters, and the autograd hooks that report them."""

    def __init__(self, parameters: Sequence[Tensor], names: Sequence[str], settings: Settings) -> None:
        super().__init__(parameters, names)
        self.settings = settings
        self._reducer: _native.Reducer | None = None
        self._hooks: dict[int, RemovableHandle] = {}
        self._guards: dict[int, RemovableHandle] = {}
        self._wants_guard: set[int] = set()
        self._owned = [False] * len(parameters)
        self._aside: dict[int, Tensor | None] = {}
        self._reduced: dict[int, weakref.ref[Tensor]] = {}
        self._remembered: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def report_to(self, reducer: _native.Reducer, owns: Callable[[Tensor], bool]) -> None:
        """Hooks the parameters that `owns` accepts, and ignores the others from now on."""
        self._reducer = reducer
        self._owned = [owns(parameter) for parameter in self.parameters]
        for index, parameter in enumerate(self.parameters):
            if not self._owned[index]:
                self._unhook(index)
            elif index not in self._hooks and parameter.is_leaf:
                hook = reducer.ready_hook(index, passes)
                with _hookable(parameter):
                    self._hooks[index] = parameter.register_post_accumulate_grad_hook(hook)
        self.guard(list(self._wants_guard))

    def close(self) -> None:
        """Removes the hooks, and with them cycles through C++ that the collector cannot see."""
        for index in list(self._hooks):
            self._unhook(index)
        self._reducer = None

    def _unhook(self, index: int) -> None:
        for handles in (self._hooks, self._guards):
            if index in handles:
                handles.pop(index).remove()

    def forms(self, indices: list[int]) -> list[int]:
        parameters, owned = self.parameters, self._owned
        gradients = [parameters[i].grad if owned[i] else None for i in indices]
        return [_NONE if g is None else g.sparse_dim() if g.is_sparse else _DENSE for g in gradients]

    def lend(self, indices: list[int], in_pass: bool) -> _Loan:
        gradients: list[Tensor] = []
        in_use = set()
        starts: Counter[int] = Counter()
        for index in indices:
            parameter = self.parameters[index]
            gradient = parameter.grad
            if gradient is None:
                gradient = parameter.grad = torch.zeros_like(parameter, dtype=_gradient_dtype(parameter))
            elif gradient.is_sparse:
                gradient = parameter.grad = gradient.to_dense()
            elif gradient.is_conj() or gradient.is_neg():
                gradient = parameter.grad = gradient.clone()
            elif _shares_memory(gradient):
                is_whole = gradient.untyped_storage().nbytes() == gradient.nbytes
                starts = starts or self._count_starts()
                if (is_whole and not gradient._is_view()) or starts[gradient.data_ptr()] > 1:
                    # Autograd may hand one block of memory to several gradients, whose results can differ.
                    gradient = parameter.grad = gradient.clone()
                elif in_pass:
                    # Part of the user's flat buffer, where it must stay, or of one that backward still reads.
                    in_use.add(len(gradients))
            gradients.append(gradient)
        self._reduced.update(zip(indices, map(weakref.ref, gradients)))
        return _Loan(gradients, self.settings.compression, in_use)

    def _count_starts(self) -> Counter[int]:
        """How many dense gradients begin at each address."""
        gradients = (parameter.grad for parameter in self.parameters)
        return Counter(g.data_ptr() for g in gradients if g is not None and not g.is_sparse and g.numel())

    def is_final(self, index: int) -> bool:
        hooks: dict[int, object] = self.parameters[index]._post_accumulate_grad_hooks or {}
        return max(hooks) == self._hooks[index].id

    def replaced(self) -> list[int]:
        parameters = self.parameters
        return [i for i, reduced in self._reduced.items() if parameters[i].grad is not reduced()]

    def reduce_sparse(self, index: int, sparse_dims: int, name: str) -> None:
        parameter, settings = self.parameters[index], self.settings
        gradient = parameter.grad
        if gradient is None:
            indices = parameter.new_empty((sparse_dims, 0), dtype=torch.int64)
            values = parameter.new_empty((0, *parameter.shape[sparse_dims:]))
            gradient = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
        if settings.sparse_as_dense:
            dense = allreduce(
                gradient.detach().to_dense(),
                name=name,
                compression=settings.compression,
                op=settings.op,
                prescale_factor=1 / settings.predivide,
                postscale_factor=settings.predivide,
                process_set=settings.process_set,
            )
            parameter.grad = dense.to_sparse(sparse_dims)
        else:
            wait = sparse_allreduce_async(
                gradient.detach().coalesce(), name, settings.op, settings.process_set
            )
            parameter.grad = wait().coalesce()
        self._reduced[index] = weakref.ref(parameter.grad)

    def guard(self, indices: list[int]) -> None:
        self._wants_guard.update(indices)
        for index in indices:
            if self._reducer is not None and index in self._hooks and index not in self._guards:
                with _hookable(self.parameters[index]) as parameter:
                    self._guards[index] = parameter.register_hook(_guard(self._reducer, index))

    def set_aside(self, index: int) -> None:
        parameter = self.parameters[index]
        self._aside[index], parameter.grad = parameter.grad, None

    def put_back(self, index: int) -> None:
        parameter = self.parameters[index]
        first, second = self._aside.pop(index), parameter.grad
        if first is not None:
            if second is not None:
                first.detach().add_(second.detach())
            parameter.grad = first
            self._reduced[index] = weakref.ref(first)

    def scale(self, index: int, factor: float) -> None:
        gradient = self.parameters[index].grad
        if gradient is not None:
            (gradient._values() if gradient.is_sparse else gradient).detach().mul_(factor)

    def checksum(self) -> int:
        gradients = (parameter.grad for parameter in self.parameters)
        values = (g._values() if g.is_sparse else g for g in gradients if g is not None)
        return _native.checksum([to_dlpack(resolved(tensor).cpu()) for tensor in values])

    def remember(self) -> None:
        gradients = enumerate(parameter.grad for parameter in self.parameters)
        self._remembered = {index: (weakref.ref(g), g._version) for index, g in gradients if g is not None}

    def is_remembered(self, index: int) -> bool:
        gradient = self.parameters[index].grad
        if gradient is None or index not in self._remembered:
            return False
        reference, version = self._remembered[index]
        return reference() is gradient and version == gradient._version


def _gradient_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def _guard(reducer: _native.Reducer, index: int) -> Callable[[Tensor], None]:
    def hook(_: Tensor) -> None:
        if not reducer.needs_preparation(index):
            return

        def prepare(_: object) -> None:
            handle.remove()
            reducer.before_accumulation(index)

        # A tensor's hook fires under autograd.grad too; its node's fires only if the gradient is accumulated.
        handle = torch._C._current_autograd_node().register_prehook(prepare)

    return hook
