"""Keeps torch.compile out of the backend.

Dynamo traces all Python that runs below a compiled function, even if C++ has called it, and fails on ours.
`torch.compiler.disable` would import Dynamo, which takes seconds, and slow every call. These marks do not.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

from hvdcpp._core import call_sites
from hvdcpp.torch import _compat
from hvdcpp.torch._collectives.tensors import collectives, resolved

_eval_frame: Any = torch._C._dynamo.eval_frame


def hide_from_dynamo() -> None:
    """Marks the functions of this package's modules. Call it when those have been imported."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__}."):
            for function in _functions_in(module, name):
                function._torchdynamo_disable = True  # type: ignore[attr-defined]  # It is not inlined.
                _skip(function.__code__)
    # The oldest torch does not pass the mark on to what a function calls.
    for helper in (collectives.export, resolved, _compat.mark_written, call_sites.line_of_caller):
        if isinstance(helper, FunctionType):
            _skip(helper.__code__)


def _functions_in(owner: object, module_name: str) -> Iterator[FunctionType]:
    for member in vars(owner).values():
        value = member.fget if isinstance(member, property) else member
        if isinstance(value, (FunctionType, type)) and value.__module__ == module_name:
            yield from _functions_in(value, module_name) if isinstance(value, type) else [value]


def _skip(code: CodeType) -> None:
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        skip = _eval_frame._FrameAction.SKIP
        _eval_frame.set_code_exec_strategy(code, _eval_frame._FrameExecStrategy(skip, skip))
    else:
        _eval_frame.skip_code(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _skip(constant)
