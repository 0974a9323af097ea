"""What the tests of torch.compile share."""

import pytest
import torch

needs_ordered_operators = pytest.mark.skipif(
    not hasattr(torch.library, "_register_effectful_op"), reason="this torch cannot keep operators in order"
)


def compiled(function, **options):
    """Starts from empty caches, since the ranks stay up between tests. Inductor would take too long."""
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "aot_eager", **options})
