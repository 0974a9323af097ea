"""For scripts that the tests start many times."""

import gc
import sys
import types

import torch

gc.freeze()  # Later collections, above all those at exit, need not go through torch's modules.


def skip_dynamo():
    """The first optimizer imports it, which doubles a start's time. Nothing here is compiled."""
    if "torch._dynamo" not in sys.modules:
        idle = types.SimpleNamespace(disable=lambda function, *_, **__: function, graph_break=lambda: None)
        sys.modules["torch._dynamo"] = torch._dynamo = idle
