"""`DistributedOptimizer(op=Adasum)`: each rank steps on its own gradients, and the updates are combined."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hvdcpp.torch import _compat
from hvdcpp.torch._collectives import Adasum, Max, allreduce_, compressed, grouped_allreduce_
from hvdcpp.torch._optimizer.wrapped import WrappedOptimizer, innermost_step_hooks


# Gradients are local, so a GradScaler would otherwise skip step() on only the ranks that overflow.
@_compat.unscaling_in_step
class AdasumOptimizer(WrappedOptimizer):
    """The type of what `DistributedOptimizer` returns for `op=Adasum`."""

    def synchronize(self) -> None:
        """Does nothing: the gradients stay local."""

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        if not self._registration.is_alone:
            raise AssertionError(
                "Skipping synchronization is not supported when using Adasum optimizer: step() is what "
                "combines the updates. Call it outside skip_synchronize()."
            )
        yield

    def _hvd_reducing(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        return closure

    def _hvd_update(self, plain_step: Callable[[], Any], has_closure: bool) -> Any:
        if self._registration.is_alone:
            return plain_step() if self._hvd_unscale() else None
        self._registration.prepare_step()
        starts: dict[Tensor, Tensor] = {}
        if not self._hvd_unscale():
            self._hvd_combine(starts)
            return None

        with innermost_step_hooks(
            self,
            lambda: starts.update(self._hvd_copy_weights(has_closure)),
            lambda: self._hvd_combine(starts),
        ):
            return plain_step()

    def _hvd_before_driven_update(self, has_closure: bool) -> None:
        if not self._registration.is_alone:
            self._registration.prepare_step()
            vars(self)["_hvd_starts"] = self._hvd_copy_weights(has_closure)

    def _hvd_after_driven_update(self) -> None:
        if (starts := vars(self).pop("_hvd_starts", None)) is not None:
            self._hvd_combine(starts)

    def _hvd_copy_weights(self, has_closure: bool) -> dict[Tensor, Tensor]:
        return {
            parameter: parameter.detach().clone()
            for parameter in self._registration.parameters
            if parameter.grad is not None or (has_closure and parameter.requires_grad)
        }

    def state_dict_share(self) -> dict[str, Any]:
        raise ValueError(
            "state_dict_share: with op=Adasum each rank has a whole state of its own. Save state_dict()."
        )

    def _hvd_unscale(self) -> bool:
        """Does what a GradScaler has left to step(). False if this rank must not step."""
        if "found_inf" not in vars(self) or _compat.unscales_in_step(self, self._plain_class):
            return True
        found_inf, scale = vars(self)["found_inf"], vars(self)["grad_scale"]
        if found_inf:
            return False
        if scale is not None:
            for gradient in (p.grad for p in self._registration.parameters if p.grad is not None):
                values = _compat.stored_values(gradient)
                values.detach().div_(scale.to(values.device))
        # torch's optimizers that are not fused insist on this. The scaler deletes both afterwards.
        vars(self).update(found_inf=None, grad_scale=None)
        return True

    def _hvd_combine(self, starts: dict[Tensor, Tensor]) -> None:
        """`starts` has the weights from before this rank's step, where it may have moved them."""
        parameters = self._registration.parameters
        flags = [p in starts and p.grad is not None for p in parameters]
        moved = allreduce_(torch.tensor(flags, dtype=torch.bool, device="cpu"), name="hvdcpp.moved", op=Max)
        by_device: dict[str, list[tuple[Tensor, Tensor]]] = {}
        for parameter, has_moved in zip(parameters, moved.tolist()):
            if has_moved:
                weight = parameter.detach()
                start = starts.pop(parameter, weight)
                by_device.setdefault(weight.device.type, []).append((weight, weight - start))
                weight.copy_(start)
        adasum = functools.partial(grouped_allreduce_, name="hvdcpp.updates", op=Adasum)
        for pairs in by_device.values():
            weights, updates = zip(*pairs)
            for weight, update in zip(
                weights, compressed(self._registration.settings.compression, updates, adasum)
            ):
                weight.add_(update)
