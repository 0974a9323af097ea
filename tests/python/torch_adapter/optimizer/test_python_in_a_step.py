"""What the wrapper adds to a steady step runs no Python for each parameter."""

import pytest

from support.costs import ENVIRONMENT, FEW, LOOPS, added_python
from support.job import on_ranks
from support.setups import SETUPS


@pytest.mark.parametrize("job", SETUPS[:1], ids=str, indirect=True)
@pytest.mark.parametrize("environment", [ENVIRONMENT], ids=["four-buckets"])
@pytest.mark.parametrize("loop", LOOPS, ids=str)
@on_ranks
def test_it_does_not_grow_with_the_number_of_parameters(loop):
    few, many = added_python(loop, FEW), added_python(loop, 72)
    assert 0 < many <= few
