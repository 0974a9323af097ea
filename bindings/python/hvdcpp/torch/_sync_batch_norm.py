"""The layer `SyncBatchNorm`, and the conversion of other BatchNorm layers to it.

Pickled models name this module, `SyncBatchNorm` and `_new_converted_layer`.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.fx
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hvdcpp._core import ProcessSet, global_process_set, rank
from hvdcpp._core.process_sets import registered_twin
from hvdcpp.torch import _compat
from hvdcpp.torch._batch_norm_function import sync_batch_norm

_Module = TypeVar("_Module", bound=nn.Module)

_TORCH_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def _check_dimensions(batch: Tensor) -> None:
    if batch.dim() < 2:
        raise ValueError(f"expected at least 2D input (got {batch.dim()}D input)")


torch.fx.wrap("_check_dimensions")  # Symbolic tracing cannot follow a branch on a shape.


def _checked(process_set: ProcessSet | None) -> ProcessSet:
    if process_set is None:  # This is how torch's calls ask for all ranks.
        return global_process_set
    if not isinstance(process_set, ProcessSet):
        raise ValueError(
            f"SyncBatchNorm: process_set is {process_set!r}. Pass a set from hvd.add_process_set(ranks)."
        )
    return process_set


class SyncBatchNorm(_compat.BatchNormBase):
    """Batch normalization of any dimension, with the mean and the variance of all ranks' batches.

    The batches may differ in size. The arguments are those of torch's BatchNorm; `bias=False` needs a torch
    whose BatchNorm has that argument. The gradients of weight and bias stay local, and the wrapped optimizer
    averages them like any others. The layer does not communicate when it evaluates with running statistics,
    nor on a rank outside `process_set`.
    """

    process_set = global_process_set

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_set: ProcessSet | None = global_process_set,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        options: dict[str, Any] = {} if bias else {"bias": False}  # Older versions of torch lack this one.
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device=device, dtype=dtype, **options
        )
        self._set_process_set(_checked(process_set))

    @classmethod
    def convert_sync_batchnorm(
        cls, module: _Module, process_set: ProcessSet | None = global_process_set
    ) -> _Module:
        """Make every BatchNorm layer in `module` a SyncBatchNorm, in place, and return `module`.

        The layers stay the same objects, with their parameters, buffers and hooks. A subclass of BatchNorm
        keeps its own `forward`, and the batch normalisation inside it is synchronised.
        """
        if not isinstance(module, nn.Module):
            raise ValueError(f"convert_sync_batchnorm takes a torch.nn.Module, not {type(module).__name__}.")
        process_set = _checked(process_set)
        for name, layer in module.named_modules():
            _check_convertible(name, layer)
        layers: list[Any] = [layer for layer in module.modules() if isinstance(layer, _compat.BatchNormBase)]
        for layer in layers:
            if isinstance(layer, nn.SyncBatchNorm):
                layer.process_group = None  # It has no use any more, and could not be pickled.
            layer.__class__ = _converted_class(layer.__class__)
            layer._set_process_set(process_set)
        return module

    def _set_process_set(self, process_set: ProcessSet) -> None:
        """The default stays out of pickles, where `torch.load` would have to be told that it is safe."""
        if process_set is global_process_set:
            vars(self).pop("process_set", None)
        else:
            self.process_set = process_set

    def _check_input_dim(self, input: Tensor) -> None:
        _check_dimensions(input)

    def _uses_running_statistics(self) -> bool:
        return not self.training and self.running_mean is not None

    def _set_to_sync_with(self) -> ProcessSet | None:
        """None if this rank has the layer to itself."""
        own_rank = rank()
        process_set = registered_twin(self.process_set)
        return process_set if len(process_set.ranks) > 1 and own_rank in process_set.ranks else None

    def forward(self, input: Tensor) -> Tensor:
        if self._uses_running_statistics():
            return _compat.BatchNormBase.forward(self, input)
        return self._forward_with_batch_statistics(input)

    @_compat.never_compiled
    def _forward_with_batch_statistics(self, input: Tensor) -> Tensor:
        process_set = self._set_to_sync_with()
        if process_set is None:
            return _compat.BatchNormBase.forward(self, input)
        self._check_input_dim(input)
        running_mean, running_var = None, None
        momentum: float | Tensor = self.momentum or 0.0
        if self.training and self.track_running_stats and self.num_batches_tracked is not None:
            running_mean, running_var = self.running_mean, self.running_var
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                batches = self.num_batches_tracked
                # Reading it would wait for the GPU.
                momentum = batches.double().reciprocal() if batches.is_cuda else 1 / int(batches)
        return sync_batch_norm(
            input, running_mean, running_var, self.weight, self.bias, momentum, self.eps, process_set
        )


def _check_convertible(name: str, layer: nn.Module) -> None:
    if isinstance(layer, torch.jit.ScriptModule) and "BatchNorm" in getattr(layer, "original_name", ""):
        reason = "it has been compiled by TorchScript"
    elif isinstance(layer, _compat.BatchNormBase) and "forward" in vars(layer):
        reason = "its forward has been replaced on the object"
    else:
        return
    raise ValueError(
        f"convert_sync_batchnorm cannot convert the layer {name!r}, because {reason}. Convert the model "
        "before that."
    )


class _SyncingMode(TorchFunctionMode):
    """Inside it, torch's two functions for batch normalisation use the batches of all members."""

    def __init__(self, process_set: ProcessSet) -> None:
        super().__init__()
        self._process_set = process_set
        self.has_seen_batch_norm = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.batch_norm:
            func = self._functional_batch_norm
        elif func is torch.batch_norm:
            func = self._torch_batch_norm
        return func(*args, **(kwargs or {}))

    def _functional_batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        self.has_seen_batch_norm = True
        if not training:
            return functional.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
        return sync_batch_norm(
            input, running_mean, running_var, weight, bias, momentum, eps, self._process_set
        )

    def _torch_batch_norm(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        cudnn_enabled: bool,
    ) -> Tensor:
        return self._functional_batch_norm(
            input, running_mean, running_var, weight, bias, training, momentum, eps
        )


def _syncing(plain_forward: Callable[..., Any]) -> Callable[..., Any]:
    """A subclass need not call its base's `forward`: timm's call `functional.batch_norm` themselves."""

    @functools.wraps(plain_forward)
    def forward(self: SyncBatchNorm, *args: Any, **kwargs: Any) -> Any:
        if self._uses_running_statistics():
            return plain_forward(self, *args, **kwargs)
        return forward_with_batch_statistics(self, *args, **kwargs)

    @_compat.never_compiled
    def forward_with_batch_statistics(self: SyncBatchNorm, *args: Any, **kwargs: Any) -> Any:
        process_set = self._set_to_sync_with()
        if process_set is None:
            return plain_forward(self, *args, **kwargs)
        mode = _SyncingMode(process_set)
        with mode:
            output = plain_forward(self, *args, **kwargs)
        if not mode.has_seen_batch_norm:
            warnings.warn(
                f"SyncBatchNorm: {plain_forward.__qualname__}() calls neither its base class's forward nor "
                "torch.nn.functional.batch_norm. Statistics that it computes itself cover only this rank's "
                "batch. Call one of the two, or keep the layer in evaluation mode if it is frozen.",
                RuntimeWarning,
                stacklevel=1,
            )
        return output

    return forward


class _AheadOfTorchs(SyncBatchNorm, nn.SyncBatchNorm):
    """As a base class, it makes `super().forward` in a subclass of torch's SyncBatchNorm reach ours."""


@functools.cache
def _converted_class(plain: Any) -> type[SyncBatchNorm]:
    """The class that a layer of class `plain` gets."""
    if plain in _TORCH_LAYERS or plain is _compat.BatchNormBase:
        return SyncBatchNorm
    if issubclass(plain, SyncBatchNorm):
        return plain  # type: ignore[no-any-return]

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find the class by its name, since it is made here.
        return _new_converted_layer, (plain,), self.__getstate__()

    members: dict[str, Any] = {"__module__": __name__, "__reduce_ex__": reduce}
    if plain.forward not in (_compat.BatchNormBase.forward, nn.SyncBatchNorm.forward):
        members["forward"] = _syncing(plain.forward)
    if getattr(plain, "cls_to_become", None):  # A lazy layer changes its class in its first call.
        members["cls_to_become"] = _converted_class(plain.cls_to_become)
    base = _AheadOfTorchs if issubclass(plain, nn.SyncBatchNorm) else SyncBatchNorm
    return type(f"Sync{plain.__name__.removeprefix('Sync')}", (plain, base), members)


def _new_converted_layer(plain: type) -> SyncBatchNorm:
    return object.__new__(_converted_class(plain))
