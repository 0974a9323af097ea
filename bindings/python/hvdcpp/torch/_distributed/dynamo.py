"""Keeps torch.compile out of the backend.

`torch.compiler.disable` would import Dynamo, which takes seconds, and slow every call. These marks do not.
"""

from __future__ import annotations

import sys
from types import FunctionType

from hvdcpp._core import call_sites
from hvdcpp.torch import _compat
from hvdcpp.torch._collectives.tensors import collectives, resolved
from hvdcpp.torch._compile._compat import skip_code
from hvdcpp.torch._compile.frames import hide_modules


def hide_from_dynamo() -> None:
    """Marks the functions of this package's modules. Call it when those have been imported."""
    hide_modules(*(name for name in list(sys.modules) if name.startswith(f"{__package__}.")))
    # The oldest torch does not pass the mark on to what a function calls.
    for helper in (collectives.export, resolved, _compat.mark_written, call_sites.line_of_caller):
        if isinstance(helper, FunctionType):
            skip_code(helper.__code__, with_callees=True)
