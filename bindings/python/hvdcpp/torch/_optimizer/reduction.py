"""Keeps an optimizer connected to a reducer while its parameters, and the runtime, come and go."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import UninitializedParameter

from hvdcpp import _native
from hvdcpp._core import id_of, on_shutdown
from hvdcpp._core.session import session
from hvdcpp.torch._collectives import Adasum, kernel_form
from hvdcpp.torch._optimizer.backward import passes
from hvdcpp.torch._optimizer.gradients import Gradients, Settings

ParamGroups = Iterable[Mapping[str, Any]]
# What all ranks must have alike: a subject and its value, as an error shows them.
Terms = list[tuple[str, str]]


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


class _Connection:
    """A reducer for one fixed list of parameters."""

    def __init__(self, group: _native.ReducerGroup, reducer: _native.Reducer, gradients: Gradients) -> None:
        self.group = group
        self.reducer = reducer
        self.gradients = gradients
        # This reducer, then those that reduce parameters which this optimizer shares with newer ones.
        self.reducers = [reducer]


_connections: list[_Connection] = []


def _assign_owners() -> None:
    """A parameter that several optimizers hold is reduced once: by the one that was wrapped last."""
    owners: dict[int, _Connection] = {}
    for connection in reversed(list(_connections)):
        if connection.gradients.settings.op == Adasum:
            continue  # Its gradients stay local.
        own = {id(p): owners.setdefault(id(p), connection) for p in connection.gradients.parameters}
        connection.gradients.report_to(connection.reducer, lambda p, c=connection: owners[id(p)] is c)  # type: ignore[misc]
        others = dict.fromkeys(o for o in own.values() if o is not connection and o.group is connection.group)
        connection.reducers = [connection.reducer, *(other.reducer for other in others)]


def _close_all() -> None:
    while _connections:
        _connections.pop().gradients.close()


on_shutdown(_close_all)


def _can_have_gradient(parameter: Tensor) -> bool:
    is_lazy = isinstance(parameter, UninitializedParameter)
    return not is_lazy and (parameter.is_floating_point() or parameter.is_complex())


class Reduction:
    """The reduction of one optimizer's gradients. On a rank that trains alone, it does nothing.

    It holds no reference to the optimizer, so that dropping the optimizer removes the hooks at once.
    """

    def __init__(
        self, settings: Settings, names: dict[Tensor, str], passes_per_step: int, terms: Terms
    ) -> None:
        self.settings = settings
        self.names = names
        self.passes_per_step = passes_per_step
        self.syncing = True
        # Those that can have a gradient, each once.
        self.parameters: list[Tensor] = []
        self._terms = terms
        self._session: _native.Session | None = None
        self._held: list[Tensor] = []
        self._lazy: list[Tensor] = []
        self._connection: _Connection | None = None

    @property
    def is_alone(self) -> bool:
        return self._connection is None

    def follow(self, param_groups: ParamGroups) -> None:
        """Connects anew if the parameters or the runtime have changed. All members then do so together."""
        passes.abandon_if_over()
        held = [parameter for group in param_groups for parameter in group["params"]]
        is_same = len(held) == len(self._held) and all(map(operator.is_, held, self._held))
        if is_same and self._session is session() and not any(map(_can_have_gradient, self._lazy)):
            return
        group_of: dict[Tensor, int] = {}
        for group_index, group in enumerate(param_groups):
            for index, parameter in enumerate(group["params"]):
                self.names.setdefault(parameter, f"allreduce.noname.{group_index}.{index}")
                if _can_have_gradient(parameter):
                    group_of.setdefault(parameter, group_index)
        self._connect(group_of)
        for dropped in set(self._held).difference(held):
            del self.names[dropped]
        self._session, self._held, self.parameters = session(), held, list(group_of)
        self._lazy = [parameter for parameter in held if isinstance(parameter, UninitializedParameter)]

    def _connect(self, group_of: dict[Tensor, int]) -> None:
        settings, old, parameters = self.settings, self._connection, list(group_of)
        session()
        set_id = id_of(settings.process_set)
        if not settings.process_set.included() or settings.process_set.size() == 1:
            self.close()
            return
        names = [self.names[parameter] for parameter in parameters]
        terms = self._terms + [
            (f"parameter {i}", f"'{names[i]}' {describe(p)} on {p.device.type}, in group {group_of[p]}")
            for i, p in enumerate(parameters)
        ]
        sizes = [parameter.numel() * parameter.element_size() for parameter in parameters]
        group, gradients = passes.group(set_id), Gradients(parameters, names, settings)
        reducer = group.add(
            terms, sizes, settings.op, settings.predivide, kernel_form(settings.compression), gradients
        )
        if old is not None and old in _connections:
            positions = {parameter: index for index, parameter in enumerate(old.gradients.parameters)}
            reducer.inherit(old.reducer, [positions.get(parameter, -1) for parameter in parameters])
        reducer.set_passes_per_step(self.passes_per_step)
        reducer.set_syncing(self.syncing)
        self.close()
        self._connection = _Connection(group, reducer, gradients)
        _connections.append(self._connection)
        _assign_owners()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None and connection in _connections:
            _connections.remove(connection)
            connection.gradients.close()
            _assign_owners()

    def set_syncing(self, syncing: bool) -> None:
        self.syncing = syncing
        if self._connection is not None:
            self._connection.reducer.set_syncing(syncing)

    def restart(self, passes_per_step: int) -> None:
        self.passes_per_step = passes_per_step
        if self._connection is not None:
            self._connection.reducer.set_passes_per_step(passes_per_step)
            self._connection.reducer.restart()

    def on_zero_grad(self) -> None:
        passes.abandon_if_over()
        if self._connection is not None:
            self._connection.reducer.on_zero_grad()

    def synchronize(self) -> None:
        if self._connection is not None:
            self._connection.group.synchronize(self._connection.reducers)

    def close_step(self) -> None:
        if self._connection is not None:
            self._connection.group.step(self._connection.reducers)

    def note_weights(self) -> None:
        if self._connection is not None:
            self._connection.gradients.note_weights()
