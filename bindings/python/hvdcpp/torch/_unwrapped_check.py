"""Warns if weights that were broadcast drift apart, because their optimizer was never wrapped.

A hook for all of torch's optimizers notices when a plain one updates such weights. That alone is no mistake,
since the program may average its gradients by other means. So the runtime compares a checksum of the weights
with another rank's, in a way that needs no collective (core/monitor/unwrapped_check.h).
"""

from __future__ import annotations

import functools
import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.dlpack import to_dlpack
from torch.utils.weak import WeakIdKeyDictionary

from hvdcpp import _native
from hvdcpp._core.lifecycle import before_shutdown, on_shutdown
from hvdcpp._core.session import session
from hvdcpp.torch._digests import fingerprints

# So much of a model may outlive it, to be compared at the end of a job that took only one step.
_KEPT_BYTES = 1 << 20

_wrapped_optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


@dataclass
class _Broadcast:
    number: int
    # For each selection of its tensors, the steps that plain optimizers have taken on it.
    steps: Counter[str] = field(default_factory=Counter)


class _Selection(NamedTuple):
    """The weights of a plain optimizer that were broadcast."""

    # The same on every rank that has selected the same weights.
    key: str
    first_name: str
    last_broadcast: _Broadcast


def _memory_of(tensor: Tensor) -> tuple[torch.UntypedStorage, tuple[int, int, int]] | None:
    """Its storage and its place in that. The storage's size is part of it, since some libraries free one."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return None
    try:
        storage = tensor.untyped_storage()
        return storage, (int(tensor.storage_offset()), tensor.numel(), storage.nbytes())
    except RuntimeError:  # Sparse tensors and those inside torch.func have none.
        return None


def _parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class _Check:
    """What is known for one runtime."""

    def __init__(self) -> None:
        self._broadcasts = 0
        # For each storage, the name and the last broadcast of the tensor at each place. A state_dict()
        # holds other objects than an optimizer does, so only their memory links the two.
        self._origins = WeakIdKeyDictionary()
        # By the optimizer's id, since the last broadcast or wrap. A dict is quickest, and every step asks.
        self._selections: dict[int, _Selection | None] = {}
        self._seen: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._after_only_step: tuple[_Selection, list[Tensor]] | None = None

    def note_broadcast(self, named: Iterable[tuple[Any, Tensor]]) -> None:
        self._broadcasts += 1
        broadcast = _Broadcast(self._broadcasts)
        for name, tensor in named:
            if memory := _memory_of(tensor):
                storage, place = memory
                self._origins.setdefault(storage, {})[place] = str(name), broadcast
        self._selections.clear()

    def note_wrapped(self) -> None:
        self._selections.clear()
        self._after_only_step = None

    def before_step(self, optimizer: Optimizer) -> None:
        """Compares after 1, 2, 4, 8, ... steps. Weights that are averaged after each step are equal again."""
        number = id(optimizer)
        if number not in self._seen or number not in self._selections:  # A new object may reuse an id.
            self._seen[number] = optimizer
            self._selections[number] = self._select(optimizer)[0]
        selection = self._selections[number]
        if selection is None:
            return
        steps = selection.last_broadcast.steps[selection.key]
        selection.last_broadcast.steps[selection.key] += 1
        if steps & (steps - 1):
            return
        current, weights = self._select(optimizer)
        self._selections[number] = current
        if current is None or current.key != selection.key:
            return
        if steps == 0:
            self._after_only_step = selection, _small_ones(weights)
            return
        if self._after_only_step and self._after_only_step[0].key == selection.key:
            self._after_only_step = None
        if warning := _compare(f"{selection.key} {steps}", selection.first_name, weights, waits=True):
            warnings.warn(warning, RuntimeWarning, stacklevel=4)

    def before_shutdown(self) -> None:
        """The runtime itself gives any warning that is left when it ends."""
        if self._after_only_step and self._after_only_step[1]:
            selection, weights = self._after_only_step
            _compare(f"{selection.key} end", selection.first_name, weights, waits=False)

    def _select(self, optimizer: Optimizer) -> tuple[_Selection | None, list[Tensor]]:
        # A wrapped optimizer may drive this one. Its own checks then cover these weights.
        covered = {id(p) for wrapped in list(_wrapped_optimizers.values()) for p in _parameters_of(wrapped)}
        weights, origins = [], []
        for parameter in _parameters_of(optimizer):
            if id(parameter) not in covered and (memory := _memory_of(parameter)):
                storage, place = memory
                if origin := self._origins.get(storage, {}).get(place):
                    weights.append(parameter)
                    origins.append(origin)
        if not weights:
            return None, []
        last = max((broadcast for _, broadcast in origins), key=lambda broadcast: broadcast.number)
        names = zlib.crc32(ascii([(name, broadcast.number) for name, broadcast in origins]).encode())
        return _Selection(f"{last.number} {names}", ascii(origins[0][0])[1:-1], last), weights


def _small_ones(weights: list[Tensor]) -> list[Tensor]:
    """Aliases of those weights on the CPU that fit into `_KEPT_BYTES`. A GPU may be unusable at exit."""
    small, room = [], _KEPT_BYTES
    for weight in reversed(weights):
        if weight.is_cpu and (size := weight.untyped_storage().nbytes()) <= room:
            small.append(weight.detach())
            room -= size
    return small


def _compare(key: str, name: str, weights: list[Tensor], waits: bool) -> str:
    if not session().checks_unwrapped_weights():
        return ""
    checksum = _native.checksum(list(map(to_dlpack, fingerprints(weights))))
    return session().compare_unwrapped_weights(key, name, checksum, waits)


_check: _Check | None = None


def note_wrapped(optimizer: Optimizer) -> None:
    _wrapped_optimizers[id(optimizer)] = optimizer
    if _check is not None:
        _check.note_wrapped()


def note_broadcast(named: Iterable[tuple[Any, Tensor]]) -> None:
    global _check
    if _check is None and session().checks_unwrapped_weights():
        _check = _Check()
        _hook_all_optimizers()
    if _check is not None:
        _check.note_broadcast(named)


@functools.cache
def _hook_all_optimizers() -> None:
    """The hook is never removed, since another thread may be going through torch's list of them."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and _check is not None and id(optimizer) not in _wrapped_optimizers:
        _check.before_step(optimizer)


def _compare_for_the_last_time() -> None:
    if _check is not None:
        _check.before_shutdown()


def _forget() -> None:
    global _check
    _check = None


before_shutdown(_compare_for_the_last_time)
on_shutdown(_forget)
