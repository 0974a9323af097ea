"""The residuals of `Compression.int8` in checkpoints. The runtime holds them, and each rank has its own.

Their stored form is an entry "hvdcpp_residuals" of a state dict or of a share, which other readers ignore:

    version      1
    members      the number of members of the process set that saved it
    by_position  for some of those members, a flat float32 tensor under the index of each parameter
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.dlpack import to_dlpack

from hvdcpp import _native
from hvdcpp._core import ProcessSet, rank
from hvdcpp.torch._collectives import broadcast_large_object
from hvdcpp.torch._sharding.gather import gather_objects

KEY = "hvdcpp_residuals"
_VERSION = 1
_NAME = "hvdcpp.residuals"

# One member's residuals, by the indices that `state_dict()` gives the parameters.
ByIndex = dict[int, Tensor]


def _stored(members: int, by_position: Mapping[int, ByIndex]) -> dict[str, Any]:
    """The entry for a state dict, or nothing if there are no residuals, as on one host."""
    held = {position: by_index for position, by_index in sorted(by_position.items()) if by_index}
    return {KEY: {"version": _VERSION, "members": members, "by_position": held}} if held else {}


def _read(holder: Mapping[str, Any]) -> tuple[int, dict[int, ByIndex]]:
    """The number of members that saved, and the residuals that `holder` has of them."""
    if KEY not in holder:
        return 0, {}
    stored = holder[KEY]
    way_out = f"delete the entry {KEY!r} to go on without them."
    if isinstance(stored, Mapping) and stored.get("version", _VERSION) != _VERSION:
        raise ValueError(
            f"the int8 residuals in this state have version {stored['version']!r} of the format, and this "
            f"hvdcpp reads version {_VERSION}. Upgrade hvdcpp, or {way_out}"
        )
    try:
        return int(stored["members"]), {int(p): dict(each) for p, each in stored["by_position"].items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(
            f"the int8 residuals in this state are damaged. Load another one, or {way_out}"
        ) from None


def merge(shares: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The entry for a state dict that has the residuals of all these shares."""
    found = [_read(share) for share in shares]
    by_position = {position: each for _, held in found for position, each in held.items()}
    return _stored(max(members for members, _ in found), by_position)


class Residuals:
    """Saves and loads those of one optimizer. `parameters` are always in the order of its groups."""

    def __init__(self, optimizer: _native.RegisteredOptimizer, process_set: ProcessSet) -> None:
        self._optimizer = optimizer
        self._process_set = process_set
        self._members = list(process_set.ranks)
        self._position = self._members.index(rank())
        # Copies of the other members' residuals, from a consolidation or a load until the next step.
        self._others: dict[int, ByIndex] = {}

    def _own(self, parameters: Sequence[Tensor]) -> ByIndex:
        held: ByIndex = {}
        for index, parameter in enumerate(parameters):
            if is_lazy(parameter):
                continue
            values = torch.empty(parameter.numel(), dtype=torch.float32, device="cpu")
            if self._optimizer.get_residual(id(parameter), [to_dlpack(values)]):
                held[index] = values
        return held

    def _set_own(self, parameters: Sequence[Tensor], by_index: ByIndex) -> None:
        for index, parameter in enumerate(parameters):
            values = (
                [by_index[index].detach().to("cpu", torch.float32).contiguous()] if index in by_index else []
            )
            self._optimizer.set_residual(id(parameter), list(map(to_dlpack, values)))

    def save(self, parameters: Sequence[Tensor], with_others: bool) -> dict[str, Any]:
        """The entry for a state dict."""
        others = self._others if with_others else {}
        return _stored(len(self._members), {**others, self._position: self._own(parameters)})

    def drop_others_from(self, state: dict[str, Any]) -> None:
        members, by_position = _read(state)
        state.pop(KEY, None)
        state.update(_stored(members, {self._position: by_position.get(self._position, {})}))

    def read(self, parameters: Sequence[Tensor], state: Mapping[str, Any]) -> dict[int, ByIndex]:
        """What each member is to have after `state` is loaded. Raises if that does not fit the parameters."""
        members, by_position = _read(state)
        for by_index in by_position.values():
            _check_sizes(parameters, by_index)
        if members == len(self._members):
            return by_position
        # Only the sum over the members matters to the training, and the first member always rounds.
        total: ByIndex = {}
        for by_index in by_position.values():
            for index, values in by_index.items():
                total[index] = total[index] + values if index in total else values
        return {0: total}

    def load(self, parameters: Sequence[Tensor], by_position: dict[int, ByIndex]) -> None:
        self._set_own(parameters, by_position.get(self._position, {}))
        self._others = {
            position: each for position, each in by_position.items() if position != self._position
        }

    def resume_own(self, parameters: Sequence[Tensor], saved: Mapping[str, Any]) -> None:
        """Takes what `save` gave without the others, whatever the number of members was then."""
        for by_index in _read(saved)[1].values():
            _check_sizes(parameters, by_index)
            self._set_own(parameters, by_index)

    def consolidate(self, parameters: Sequence[Tensor], to: int | None) -> None:
        """All members call this. The one with the global rank `to`, or each, gets the others' residuals."""
        self._others = {}
        if to is None:
            for position, root in enumerate(self._members):
                copy = broadcast_large_object(
                    lambda: self._own(parameters), root, _NAME, self._process_set, ()
                )
                if copy:
                    self._others[position] = copy
            return
        own = {} if to == rank() else self._own(parameters)
        entries = ((self._position, index, values) for index, values in own.items())
        for position, index, values in gather_objects(entries, len(own), to, _NAME, self._process_set, ()):
            self._others.setdefault(position, {})[index] = values

    def forget_others(self) -> None:
        self._others = {}


def _check_sizes(parameters: Sequence[Tensor], by_index: ByIndex) -> None:
    for index, values in by_index.items():
        fits = index in range(len(parameters)) and isinstance(values, Tensor)
        if not fits or not (is_lazy(parameters[index]) or values.shape == (parameters[index].numel(),)):
            raise ValueError(
                f"the int8 residual of parameter {index} in this state does not fit that parameter. "
                f"Load the state of the same model, or delete the entry {KEY!r}."
            )
