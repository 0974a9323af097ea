"""What the tests of torch.compile share."""

import pytest
import torch

from support.setups import SETUPS

# Compiling is costly, and does not depend on the backend.
on_two_ranks = pytest.mark.parametrize("job", SETUPS[:1], ids=str, indirect=True)
needs_ordered_operators = pytest.mark.skipif(
    not hasattr(torch.library, "_register_effectful_op"), reason="this torch cannot keep operators in order"
)


def compiled(function, **options):
    """Starts from empty caches, since the ranks stay up between tests. Inductor would take too long."""
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "aot_eager", **options})
