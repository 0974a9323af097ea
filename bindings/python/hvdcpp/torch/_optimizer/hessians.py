"""Reduces the second derivatives that an optimizer such as AdaHessian takes in its step.

After `backward(create_graph=True)` a gradient holds the reduced values, but its graph is that of this rank's
batch. What `torch.autograd.grad` derives from it is therefore local, and must be reduced as well.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hvdcpp._native import BROADCAST
from hvdcpp.torch._collectives import IN_PLACE, WAIT, grouped_allreduce_, submit
from hvdcpp.torch._optimizer.registration import Registration


def gradients_have_graph(parameters: Iterable[Tensor]) -> bool:
    return next((p.grad.requires_grad for p in parameters if p.grad is not None), False)


class HessianReduction(TorchFunctionMode):
    """Runs from the moment at which the gradients are final until the step, or the next closure, begins."""

    # If a wrapped optimizer drives another wrapped one, only the first to start reduces.
    _running: HessianReduction | None = None

    def __init__(self, registration: Registration) -> None:
        self._registration = registration

    def start(self) -> None:
        if HessianReduction._running is None and gradients_have_graph(self._registration.parameters):
            HessianReduction._running = self.__enter__()  # type: ignore[no-untyped-call]

    def stop(self) -> None:
        if HessianReduction._running is self:
            HessianReduction._running = None
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.autograd.grad or not set(self._registration.parameters).issuperset(args[1]):
            return func(*args, **kwargs)
        settings = self._registration.settings
        name, process_set = "hvdcpp.hessian", settings.process_set
        # The optimizer draws these at random and uses them again, so all ranks get the first one's, in place.
        given = kwargs.get("grad_outputs")
        vectors = [
            v.detach() for v in ([given] if isinstance(given, Tensor) else given or ()) if v is not None
        ]
        if vectors:
            submit(WAIT | IN_PLACE, BROADCAST, vectors, name, process_set, root=process_set.ranks[0])
        # Autograd may return an expanded tensor, or the same one twice, so each is copied.
        products = [None if product is None else product.clone() for product in func(*args, **kwargs)]
        values = [product.detach() for product in products if product is not None]
        grouped_allreduce_(values, name=name, op=settings.op, process_set=process_set)
        return tuple(products)
