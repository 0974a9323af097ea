"""Connects autograd to the gradient reducer: the hooks, the end of a backward pass, and access to tensors."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack
from torch.utils.hooks import RemovableHandle

from hvdcpp import _native
from hvdcpp._core import ProcessSet, on_shutdown
from hvdcpp._core.session import session
from hvdcpp.torch import _compat
from hvdcpp.torch._collectives import (
    Compression,
    Compressor,
    kernel_form,
    resolved,
    sparse_allreduce_async,
)

# The form of a gradient that is not sparse.
_NONE, _DENSE = -1, 0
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


class _EndOfGraph:
    """The callback that autograd runs when a graph ends. If backward raises, autograd drops it uncalled."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._on_drop = weakref.finalize(self, passes.abandon)
        self._on_drop.atexit = False

    def __call__(self) -> None:
        if self._on_drop.detach() is not None:
            self._passes.on_end_of_graph()

    def cancel(self) -> None:
        self._on_drop.detach()


class Passes:
    """Notices when a backward pass ends or raises, and tells the runtime's optimizers."""

    # The native hook reads `is_watched` for every gradient, and a slot is the quickest to read.
    __slots__ = ("_callback", "_registry", "_relays", "is_watched")

    def __init__(self) -> None:
        self.is_watched = False
        self._callback: weakref.ref[_EndOfGraph] | None = None
        self._registry: _native.OptimizerRegistry | None = None
        self._relays: list[RemovableHandle] = []

    def registry(self) -> _native.OptimizerRegistry:
        if self._registry is None:
            self._registry = _native.OptimizerRegistry(session())
        return self._registry

    def watch(self, *_: Any) -> None:
        """Asks autograd to report the end of the graph. Call it from within backward."""
        if self.is_watched:
            return
        self.is_watched = True
        callback = _EndOfGraph(self)
        self._callback = weakref.ref(callback)
        _compat.call_at_end_of_graph(callback)

    def on_end_of_graph(self) -> None:
        self._stop_watching()
        enclosing = _compat.current_autograd_node()
        if enclosing is not None:
            # A reentrant checkpoint's inner graph has ended. Watch again from a node of the outer one: old
            # versions of torch do not call a hook that is put on the running node.
            following = (node for node, _ in enclosing.next_functions if node is not None)
            self._relays = [
                enclosing.register_hook(self.watch),
                *(n.register_prehook(self.watch) for n in following),
            ]
            return
        try:
            if self._registry is not None:
                self._registry.end_pass()
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        self._stop_watching()
        if self._registry is not None:
            self._registry.abandon_pass()

    def abandon_if_over(self) -> None:
        """Catches a pass that raised while autograd held no callback to drop, or has not dropped it yet."""
        if (self.is_watched or self._relays) and not _compat.is_in_backward():
            self.abandon()

    def _stop_watching(self) -> None:
        self.is_watched = False
        callback = None if self._callback is None else self._callback()
        if callback is not None:
            callback.cancel()
        while self._relays:
            self._relays.pop().remove()

    def reset(self) -> None:
        self._stop_watching()
        registry, self._registry = self._registry, None
        if registry is not None:
            registry.close()


passes = Passes()
on_shutdown(passes.reset)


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

    def __init__(
        self, optimizer: _native.RegisteredOptimizer, parameters: Sequence[Tensor], settings: Settings
    ) -> None:
        self.parameters = parameters
        self.settings = settings
        # This makes a cycle through C++ that the collector cannot see. Closing the optimizer ends it.
        self._optimizer = optimizer
        self._hooks: dict[int, RemovableHandle] = {}
        self._guards: dict[int, RemovableHandle] = {}
        self._wants_guard: set[int] = set()
        self._aside: dict[int, Tensor | None] = {}
        self._reduced: dict[int, weakref.ref[Tensor]] = {}
        self._remembered: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._writes = self._count_writes()

    def hook(self, indices: list[int]) -> None:
        for handles in (self._hooks, self._guards):
            for index in handles.keys() - indices:
                handles.pop(index).remove()
        for index in indices:
            if index not in self._hooks and self.parameters[index].is_leaf:
                hook = self._optimizer.ready_hook(index, passes)
                with _hookable(self.parameters[index]) as parameter:
                    self._hooks[index] = parameter.register_post_accumulate_grad_hook(hook)
        self.guard(list(self._wants_guard))

    def forms(self, indices: list[int]) -> list[int]:
        parameters = self.parameters
        gradients = [parameters[i].grad for i in indices]
        return [_NONE if g is None else g.sparse_dim() if g.is_sparse else _DENSE for g in gradients]

    def lend(self, indices: list[int], in_pass: bool) -> _Loan:
        gradients: list[Tensor] = []
        in_use = set()
        stores: list[Callable[[], None]] = []
        starts: Counter[int] = Counter()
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
                is_whole = gradient.untyped_storage().nbytes() == gradient.nbytes
                starts = starts or self._count_starts()
                if (is_whole and not _compat.is_view(gradient)) or starts[gradient.data_ptr()] > 1:
                    # Autograd may hand one block of memory to several gradients, whose results can differ.
                    gradient = parameter.grad = gradient.clone()
                elif in_pass:
                    # It is part of the user's buffer, where it must stay, or of one that backward reads.
                    in_use.add(len(gradients))
            gradients.append(gradient)
        self._reduced.update(zip(indices, map(weakref.ref, gradients)))
        return _Loan(gradients, self.settings.compression, in_use, stores)

    def _store_as_sparse(self, index: int, dense: Tensor) -> None:
        self._set_reduced(index, dense.detach().to_sparse(self.parameters[index].sparse_dim()))

    def _count_starts(self) -> Counter[int]:
        """How many dense gradients begin at each address."""
        gradients = (parameter.grad for parameter in self.parameters)
        return Counter(g.data_ptr() for g in gradients if g is not None and not g.is_sparse and g.numel())

    def is_final(self, index: int) -> bool:
        hook = self._hooks.get(index)
        return hook is not None and _compat.is_last_gradient_hook(self.parameters[index], hook)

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
        wait = sparse_allreduce_async(gradient.detach().coalesce(), name, settings.op, settings.process_set)
        self._set_reduced(index, wait().coalesce())

    def make_sparse(self, index: int, sparse_dims: int) -> None:
        self._set_reduced(index, cast(Tensor, self.parameters[index].grad).detach().to_sparse(sparse_dims))

    def _set_reduced(self, index: int, gradient: Tensor) -> None:
        self.parameters[index].grad = gradient
        self._reduced[index] = weakref.ref(gradient)

    def guard(self, indices: list[int]) -> None:
        self._wants_guard.update(indices)
        for index in indices:
            if index in self._hooks and index not in self._guards:
                with _hookable(self.parameters[index]) as parameter:
                    self._guards[index] = parameter.register_hook(_guard(self._optimizer, index))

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
            index: (weakref.ref(g), _compat.version_of(g)) for index, g in gradients if g is not None
        }

    def is_remembered(self, index: int) -> bool:
        gradient = self.parameters[index].grad
        if gradient is None or index not in self._remembered:
            return False
        reference, version = self._remembered[index]
        return reference() is gradient and version == _compat.version_of(gradient)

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


def _guard(optimizer: _native.RegisteredOptimizer, index: int) -> Callable[[Tensor], None]:
    def hook(_: Tensor) -> None:
        if not optimizer.needs_preparation(index):
            return

        def prepare(_: object) -> None:
            handle.remove()
            optimizer.before_accumulation(index)

        # A tensor's hook fires under autograd.grad too; its node's fires only if the gradient is accumulated.
        handle = _compat.current_autograd_node().register_prehook(prepare)

    return hook
