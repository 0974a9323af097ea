"""The start-up hook of `hvdrun --as-torchrun`, which makes torch.distributed's "gloo" run on hvdcpp.

The hook is a `sitecustomize` in a folder of its own, so PYTHONPATH brings it to every Python of a rank.
"""

import os

HOOK_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "path")
