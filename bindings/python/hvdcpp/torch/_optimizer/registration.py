"""Tells the runtime about an optimizer, and again whenever its parameters or the runtime have changed."""

from __future__ import annotations

import operator
import weakref

from torch import Tensor
from torch.nn.parameter import UninitializedParameter
from torch.optim import Optimizer

from hvdcpp import _native
from hvdcpp._core import id_of
from hvdcpp._core.session import session
from hvdcpp.torch._collectives import kernel_form
from hvdcpp.torch._optimizer.gradients import Gradients, Settings, passes


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def class_name(value: object) -> str:
    return (value if isinstance(value, type) else type(value)).__name__


def _can_have_gradient(parameter: Tensor) -> bool:
    is_lazy = isinstance(parameter, UninitializedParameter)
    return not is_lazy and (parameter.is_floating_point() or parameter.is_complex())


class Registration:
    """An optimizer's link to the runtime's registry. On a rank that trains alone, it does nothing.

    It holds the optimizer only weakly, so that dropping the optimizer removes the hooks at once.
    """

    def __init__(self, optimizer: Optimizer, settings: Settings, names: dict[Tensor, str]) -> None:
        self._optimizer = weakref.proxy(optimizer)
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
        self._lazy: list[Tensor] = []
        self._registered: _native.RegisteredOptimizer | None = None
        self._gradients: Gradients | None = None

    @property
    def is_alone(self) -> bool:
        return self._registered is None

    def follow(self) -> None:
        """Connects again if the parameters or the runtime have changed. All members then do so together."""
        passes.abandon_if_over()
        param_groups = self._optimizer.param_groups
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
        process_set = self.settings.process_set
        # A set that is removed and added again has a new id.
        if self._session is not session() or self._set_id != process_set.process_set_id:
            self.close()
        set_id = self._set_id = id_of(process_set)
        if not process_set.included() or process_set.size() == 1:
            self.close()
            return
        registered = self._registered or self._register(set_id)
        gradients = Gradients(registered, list(group_of), self.settings)
        rows = [
            (id(p), str(self.names[p]), p.numel() * p.element_size(), describe(p), p.device.type, group)
            for p, group in group_of.items()
        ]
        registered.connect(rows, gradients)
        self._registered, self._gradients = registered, gradients
        registered.set_passes_per_step(self.passes_per_step)
        registered.set_syncing(self.syncing)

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
        registered, self._registered, self._gradients = self._registered, None, None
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
        self.follow()

    def on_zero_grad(self) -> None:
        passes.abandon_if_over()
        if self._registered is not None:
            self._registered.on_zero_grad()

    def synchronize(self) -> None:
        if self._registered is not None:
            self._registered.synchronize()

    def prepare_step(self, in_closure: bool = False) -> None:
        """Returns once all members are about to step, with the same gradients."""
        if self._registered is not None:
            self._registered.prepare_step()

    def end_step(self) -> None:
        if self._gradients is not None:
            self._gradients.note_weights()
