"""The private names of torch's compiler and of torch.func, under the rules of `hvdcpp.torch._compat`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar, cast

import torch

from hvdcpp.torch._compat import _find, _require

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Operators

# Whether the caller runs under a transform of torch.func.
is_transforming: Callable[[], bool] = _find("torch:_C._are_functorch_transforms_active", bool)
# A kernel for this key runs before any transform has seen the call.
BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"
below_autograd = _require("torch:_C._AutoDispatchBelowAutograd")
# Older compilers cannot keep operators in order, least of all in backward.
CAN_ORDER_OPERATORS = hasattr(torch.library, "_register_effectful_op")


def keep_in_order(library: Any, name: str) -> None:
    """The compiler then neither drops, merges, repeats nor reorders the calls of such operators."""
    if CAN_ORDER_OPERATORS:
        library._register_effectful_op(name, _find("torch._library.effects:EffectType", None).ORDERED)


# Frames. Dynamo traces all Python that runs below a compiled function, even if C++ has called it.

_eval_frame = _find("torch:_C._dynamo.eval_frame", None)
# Sets what this thread calls for each new frame, where None turns Dynamo off, and returns the last setting.
set_frame_callback: Callable[[Any], Any] = getattr(_eval_frame, "set_eval_frame", lambda _: None)


def skip_code(code: CodeType, with_callees: bool) -> None:
    """Dynamo then runs this code, and the functions defined in it, as written. Old versions trace callees."""
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(
            action.SKIP, action.SKIP if with_callees else action.DEFAULT
        )
        _eval_frame.set_code_exec_strategy(code, strategy)
    elif hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            skip_code(constant, with_callees)


def skip_function(function: _Function, with_callees: bool = False) -> _Function:
    """A decorator. A compiled caller breaks its graph at this function, which runs as written."""
    vars(function)["_torchdynamo_disable"] = True
    skip_code(function.__code__, with_callees)
    return function


def without_dynamo(function: _Function) -> _Function:
    """A decorator like `torch.compiler.disable`, which never imports Dynamo and costs less for each call."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        callback = set_frame_callback(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_frame_callback(callback)

    return skip_function(cast(_Function, call))
