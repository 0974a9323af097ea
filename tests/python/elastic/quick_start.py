"""For scripts that the tests start many times."""

import sys
import types

import torch


def skip_dynamo():
    """The first optimizer imports it, which doubles a start's time. Nothing here is compiled."""
    if "torch._dynamo" not in sys.modules:
        idle = types.SimpleNamespace(disable=lambda function, *_, **__: function, graph_break=lambda: None)
        sys.modules["torch._dynamo"] = torch._dynamo = idle
