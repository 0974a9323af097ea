"""Tells the runtime about an optimizer, and again whenever its parameters or the runtime have changed."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from numbers import Real
from typing import Any

from torch import Tensor
from torch.nn.parameter import UninitializedParameter
from torch.optim import Optimizer

from hvdcpp import _native
from hvdcpp._core import id_of
from hvdcpp._core.compression import is_int8
from hvdcpp._core.session import is_initialized, session
from hvdcpp.torch._collectives import Adasum, kernel_form
from hvdcpp.torch._compile.overlap import forget_parameters, note_parameters
from hvdcpp.torch._optimizer.following import followers
from hvdcpp.torch._optimizer.gradients import Gradients, Settings
from hvdcpp.torch._optimizer.master_copies import Replacement, find_master_copies
from hvdcpp.torch._optimizer.passes import passes
from hvdcpp.torch._optimizer.residuals import Residuals

# Other entries of a group may be counters or statistics, in which ranks can differ.
_HYPERPARAMETERS = ("lr", "weight_decay", "momentum", "betas")
# Connecting takes time for every parameter, so further groups wait for the next pass or step.
_GROUPS_CONNECTED_AT_ONCE = 32

_is_set = functools.partial(operator.is_not, None)


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def class_name(value: object) -> str:
    return (value if isinstance(value, type) else type(value)).__name__


def _can_have_gradient(parameter: Tensor) -> bool:
    is_lazy = isinstance(parameter, UninitializedParameter)
    return not is_lazy and (parameter.is_floating_point() or parameter.is_complex())


def _hash_hyperparameters(optimizer: Optimizer) -> int:
    """A tensor on a GPU is left out, since reading it would wait for the device."""
    numbers: list[object] = []
    for key in _HYPERPARAMETERS:
        # Some models have a group for each parameter, so plain numbers take no Python code for each.
        values = list(filter(_is_set, map(operator.methodcaller("get", key), optimizer.param_groups)))
        if set(map(type, values)) == {tuple}:
            values = list(itertools.chain.from_iterable(values))
        if set(map(type, values)) <= {float, int}:
            numbers += values
            continue
        for value in values:
            parts = value if isinstance(value, (tuple, list)) else (value,)
            numbers += (float(part) for part in parts if _is_host_number(part))
    return hash(tuple(numbers))


def _is_host_number(value: object) -> bool:
    return value.is_cpu and value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)


class Registration:
    """An optimizer's link to the runtime's registry. On a rank that trains alone, it does nothing.

    It holds the optimizer only weakly, so that dropping the optimizer removes the hooks at once.
    """

    def __init__(self, optimizer: Optimizer, settings: Settings, names: dict[Tensor, str]) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.settings = settings
        self.names = names
        # These two are kept here because they outlive a runtime.
        self.passes_per_step = settings.passes_per_step
        self.syncing = True
        # The parameters that can have a gradient, each once.
        self.parameters: list[Tensor] = []
        self._session: _native.Session | None = None
        self._set_id: int | None = None
        self._held: list[Tensor] = []
        self._groups: list[list[Tensor]] = []
        self._lazy: list[Tensor] = []
        self._master_copies: list[Replacement] = []
        # Parameters in the groups that a pass is known to have reached on this rank. No master copy is.
        self._written: set[Tensor] = set()
        self._registered: _native.RegisteredOptimizer | None = None
        self._gradients: Gradients | None = None
        # None unless it is connected, with Compression.int8.
        self.residuals: Residuals | None = None
        # The runtime in which the optimizer was last used. One left over from before must not connect.
        self._used_in: _native.Session | None = None
        self._looks_seen = -1
        # While it updates, an optimizer may rearrange its groups.
        self._is_updating = False
        self._had_closure = False

    @property
    def is_alone(self) -> bool:
        return self._registered is None

    @property
    def is_active(self) -> bool:
        """Whether a pass that begins now should look at this optimizer's groups."""
        is_in_use = is_initialized() and self._used_in is session() and self._optimizer() is not None
        return is_in_use and not self._is_updating and self.settings.process_set.process_set_id is not None

    def _param_groups(self) -> list[dict[str, Any]]:
        optimizer = self._optimizer()
        return [] if optimizer is None else optimizer.param_groups

    def in_groups(self) -> list[Tensor]:
        return list(itertools.chain.from_iterable(map(operator.itemgetter("params"), self._param_groups())))

    def has_changed(self) -> bool:
        held = self.in_groups()
        is_same = len(held) == len(self._held) and all(map(operator.is_, held, self._held))
        return not is_same or self._session is not session() or any(map(_can_have_gradient, self._lazy))

    def is_synced_by(self, reached: set[Tensor]) -> bool:
        """Whether a pass with these leaves is one in which the members reduce for this optimizer."""
        hooked = () if self._gradients is None else self._gradients.parameters
        return self.syncing and not (reached.isdisjoint(self.in_groups()) and reached.isdisjoint(hooked))

    def note_pass(self, reached: set[Tensor]) -> None:
        """A pass with these leaves begins, and the groups have changed."""
        self._written.update(reached.intersection(self.in_groups()))

    def follow_swaps(self) -> None:
        if self._gradients is not None:
            self._gradients.follow_swaps()

    def follow(self) -> None:
        """Connects again if the parameters or the runtime have changed. All members then do so together."""
        passes.abandon_if_over()
        self._is_updating, self._used_in = False, session()
        if self._looks_seen == followers.looks and self._session is session() and not self.is_alone:
            followers.follow_without_pass(self.settings.process_set)
        self._looks_seen = followers.looks
        if self.has_changed():
            self.connect()

    def connect(self, reached: set[Tensor] | None = None) -> None:
        """`reached` has the leaves of the pass that is beginning, if one is."""
        held = self.in_groups()
        groups = [list(filter(_can_have_gradient, group["params"])) for group in self._param_groups()]
        for group_index, group in enumerate(self._param_groups()):
            for index, parameter in enumerate(group["params"]):
                self.names.setdefault(parameter, f"allreduce.noname.{group_index}.{index}")
        self._written.intersection_update(held)
        self._connect(groups, reached)
        originals = [parameter for each in self._master_copies for parameter in each.originals]
        for dropped in set(self._held).difference(held, originals):
            self.names.pop(dropped, None)
        self._session, self._held, self._groups = session(), held, groups
        self.parameters = list(dict.fromkeys(itertools.chain(*groups)))
        self._lazy = [parameter for parameter in held if isinstance(parameter, UninitializedParameter)]

    def _connect(self, groups: list[list[Tensor]], reached: set[Tensor] | None) -> None:
        settings, process_set = self.settings, self.settings.process_set
        # A set that is removed and added again has a new id.
        if self._session is not session() or self._set_id != process_set.process_set_id:
            self._disconnect()
        set_id = self._set_id = id_of(process_set)
        if not process_set.included() or process_set.size() == 1:
            self._disconnect()
            return
        master_copies = self._master_copies
        if settings.op != Adasum:
            master_copies = find_master_copies(
                self._groups, groups, master_copies, reached, self._written, process_set
            )
        group_of = self._to_reduce(groups, master_copies)
        registered = self._registered or self._register(set_id)
        copies = {copy for each in master_copies for copy in each.copies}
        gradients = Gradients(
            registered, list(group_of), settings, self._hyperparameters, copies, self._written
        )
        rows = [
            (id(p), str(self.names[p]), p.numel() * p.element_size(), describe(p), p.device.type, group)
            for p, group in group_of.items()
        ]
        registered.connect(rows, gradients)
        for ended in self._master_copies:
            for parameter in set(ended.originals).difference(group_of):
                self.names.pop(parameter, None)
        self._registered, self._gradients, self._master_copies = registered, gradients, master_copies
        if self.residuals is None and is_int8(settings.compression):
            self.residuals = Residuals(registered, process_set)
        registered.set_passes_per_step(self.passes_per_step)
        registered.set_syncing(self.syncing)
        if settings.op != Adasum:
            followers.add(self)
            note_parameters(self, gradients.parameters)

    def _to_reduce(self, groups: list[list[Tensor]], master_copies: list[Replacement]) -> dict[Tensor, int]:
        """Each parameter whose gradient is reduced, with the first group that holds it or its copy."""
        group_of: dict[Tensor, int] = {}
        for index, group in enumerate(groups):
            for parameter in group:
                group_of.setdefault(parameter, index)
        for originals, copies in master_copies:
            group_of.update(dict.fromkeys(originals, group_of[copies[0]]))
        return group_of

    def _hyperparameters(self) -> int:
        optimizer = self._optimizer()
        # Under Adasum each rank has an optimizer of its own.
        return 0 if optimizer is None or self.settings.op == Adasum else _hash_hyperparameters(optimizer)

    def _register(self, set_id: int) -> _native.RegisteredOptimizer:
        settings = self.settings
        return _native.RegisteredOptimizer(
            passes.registry(),
            set_id,
            op=settings.op,
            predivide=settings.predivide,
            passes_per_step=settings.passes_per_step,
            compression=kernel_form(settings.compression),
            sparse_as_dense=bool(settings.sparse_as_dense),
            class_name=settings.class_name,
            compression_name=class_name(settings.compression),
            is_sharded=settings.is_sharded,
        )

    def close(self) -> None:
        followers.remove(self)
        self._disconnect()

    def _disconnect(self) -> None:
        forget_parameters(self)
        registered, self._registered, self._gradients = self._registered, None, None
        self.residuals = None
        if registered is not None:
            registered.close()

    def set_syncing(self, syncing: bool) -> None:
        self.syncing = syncing
        if self._registered is not None:
            self._registered.set_syncing(syncing)

    def restart(self, passes_per_step: int) -> None:
        self.passes_per_step = passes_per_step
        if self._registered is not None:
            self._registered.set_passes_per_step(passes_per_step)
            self._registered.restart_pass_count()

    def on_add_param_group(self) -> None:
        if len(self._param_groups()) <= _GROUPS_CONNECTED_AT_ONCE or not followers.sees_backward:
            self.follow()

    def on_zero_grad(self) -> None:
        passes.abandon_if_over()
        self._is_updating = False
        if is_initialized():
            self._used_in = session()
        if self._registered is not None:
            self._registered.on_zero_grad()

    def synchronize(self) -> None:
        if self._registered is not None:
            self._registered.synchronize()

    def prepare_step(self, in_closure: bool = False) -> None:
        """Returns once all members are about to step, with the same gradients."""
        if self._registered is None:
            return
        if in_closure:
            self._registered.synchronize_after_closure()
        else:
            self._registered.prepare_step()
        self._is_updating, self._had_closure = True, in_closure

    def end_step(self) -> None:
        self._is_updating = False
        if self._registered is None or self._gradients is None:
            return
        self._gradients.note_weights()
        if self.residuals is not None:
            self.residuals.forget_others()
        if self._had_closure:
            self._registered.end_step_with_closure()
