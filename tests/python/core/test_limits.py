"""Past its limits the runtime refuses at once, and goes on."""

import os

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from mpi.commands import fails, succeeds
from mpi.rank import launched_rank, total
from support.script import alone, hvdrun


def submit(name):
    return hvd.allreduce_async_(np.ones(1), name=name, op=hvd.Sum)


def pass_the_limits():
    hvd.init()
    hvd.synchronize(submit("n" * 16384))
    with pytest.raises(ValueError, match="the name has 16385 bytes, and the limit is 16384"):
        submit("n" * 16385)
    pending = [submit(str(number)) for number in range(200_000)]
    with pytest.raises(ValueError, match="200000 requests are pending, which is the limit"):
        submit("one more")
    hvd.synchronize(pending.pop())
    assert total(1) == 1


def test_names_and_pending_requests_are_limited():
    assert succeeds(alone(), pass_the_limits) == []


def start_with(variable, values):
    os.environ[variable] = values[launched_rank()]
    hvd.init()


@pytest.mark.parametrize(
    ("variable", "values"),
    [("HVDCPP_CHECK_REPLICAS", ["error", "off"]), ("HOROVOD_FUSION_THRESHOLD", ["0", "9"])],
)
def test_ranks_with_different_settings_do_not_start(variable, values):
    output = fails(hvdrun(2), start_with, variable, values)
    assert f"init(): ranks disagree on {variable}" in output
    assert f"rank 1: {values[1]}" in output
