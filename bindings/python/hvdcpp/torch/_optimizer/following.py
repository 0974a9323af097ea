"""Keeps the hooks on the parameters that are in the groups now, by looking before every backward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from hvdcpp._core import ProcessSet, id_of
from hvdcpp.torch import _compat
from hvdcpp.torch._compile._compat import is_autograd_compiled, skip_function
from hvdcpp.torch._optimizer.compiled_autograd import compiled_pass, without_guards
from hvdcpp.torch._optimizer.gradients import Gradients
from hvdcpp.torch._optimizer.passes import passes

if TYPE_CHECKING:
    from hvdcpp.torch._optimizer.registration import Registration


def _leaves(roots: Iterable[Any]) -> set[Tensor]:
    """The tensors into whose gradients a pass from these tensors, or gradient edges, may accumulate."""
    leaves = set()
    nodes: list[Any] = []
    for root in roots:
        if isinstance(root, Tensor) and root.is_leaf:
            leaves.add(root)
        else:
            nodes.append(root.grad_fn if isinstance(root, Tensor) else root.node)
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        if node.name() == "torch::autograd::AccumulateGrad":
            leaves.add(node.variable)
        following = {next_node for next_node, _ in node.next_functions} - seen - {None}
        seen |= following
        nodes += following
    return leaves


def _around_grad() -> contextlib.AbstractContextManager[None]:
    return without_guards(Gradients.all()) if is_autograd_compiled() else contextlib.nullcontext()


class Followers:
    """The optimizers that train with other ranks. It is also the context in which each `backward()` runs."""

    def __init__(self) -> None:
        # In the order of their creation, which is the same on all ranks.
        self._registrations: dict[Registration, None] = {}
        self._backwards_running = 0
        # How often all optimizers have been looked at.
        self.looks = 0

    @functools.cached_property
    def sees_backward(self) -> bool:
        return _compat.call_before_backward(self._around_backward, _around_grad, skip_function)

    def add(self, registration: Registration) -> None:
        if self.sees_backward:
            self._registrations[registration] = None

    def remove(self, registration: Registration) -> None:
        self._registrations.pop(registration, None)

    def _active(self) -> list[Registration]:
        return [registration for registration in list(self._registrations) if registration.is_active]

    def _around_backward(self, roots: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        is_outermost = not self._backwards_running
        if is_outermost:
            passes.abandon_if_over()
        if self._registrations and not passes.is_under_way:
            active = self._active()
            for registration in active:
                registration.follow_swaps()
            self._follow_for_pass(active, roots)
            if is_outermost:
                passes.before_pass()
                if is_autograd_compiled():
                    return self._around_compiled_backward(roots)
        return self

    @contextlib.contextmanager
    def _around_compiled_backward(self, roots: Sequence[Any]) -> Iterator[None]:
        with self, compiled_pass(Gradients.all(), _leaves(roots)):
            yield

    def __enter__(self) -> None:
        self._backwards_running += 1

    def __exit__(self, *_: object) -> None:
        self._backwards_running -= 1

    def _follow_for_pass(self, active: list[Registration], roots: Sequence[Any]) -> None:
        changed = [registration for registration in active if registration.has_changed()]
        if not changed:
            self.looks += 1
            return
        # Connecting needs all members, so only a pass that is collective anyway may do it.
        reached = _leaves(roots)
        sets = {id_of(each.settings.process_set) for each in active if each.is_synced_by(reached)}
        for registration in changed:
            registration.note_pass(reached)
            if id_of(registration.settings.process_set) in sets:
                registration.connect(reached)

    def follow_without_pass(self, process_set: ProcessSet) -> None:
        """Does what the other members may be doing at the start of a pass that this rank does not run."""
        self.looks += 1
        for registration in self._active():
            if id_of(registration.settings.process_set) == id_of(process_set) and registration.has_changed():
                registration.connect()


followers = Followers()
