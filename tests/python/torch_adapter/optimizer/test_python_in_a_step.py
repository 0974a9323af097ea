"""What the wrapper adds to a steady step runs no Python for each parameter."""

import pytest

import hvdcpp.torch as hvd
from support.costs import ENVIRONMENT, FEW, STEPS_BEFORE_STEADY, Loop, Trainer, python_events
from support.devices import DEVICE
from support.job import on_ranks
from support.setups import SETUPS

LOOPS = [
    Loop("plain"),
    Loop("fp16", {"compression": hvd.Compression.fp16}),
    Loop("clipping", clips=True),
    Loop("passes-per-step", {"backward_passes_per_step": 2}, passes=2),
    Loop("no-sync", passes=2, uses_no_sync=True),
    Loop("two-passes", passes=2),
    Loop("zeroed-in-place", sets_to_none=False, clears_model=True),
    Loop("frozen", has_frozen_half=True),
    Loop("groups", has_group_for_each=True),
    Loop("sum", {"op": hvd.Sum}),
    Loop("sum-cleared-by-model", {"op": hvd.Sum}, clears_model=True),
]


def added_events(loop, count):
    """A long wait for another rank runs some Python too, so the least of a few steps counts."""
    wrapped = Trainer(loop, count, DEVICE).take_steps(STEPS_BEFORE_STEADY)
    plain = Trainer(loop, count, DEVICE, is_wrapped=False).take_steps(1)
    return min(python_events(wrapped.step) for _ in range(3)) - python_events(plain.step)


@pytest.mark.parametrize("job", SETUPS[:1], ids=str, indirect=True)
@pytest.mark.parametrize("environment", [ENVIRONMENT], ids=["four-buckets"])
@pytest.mark.parametrize("loop", LOOPS, ids=str)
@on_ranks
def test_it_does_not_grow_with_the_number_of_parameters(loop):
    few, many = added_events(loop, FEW), added_events(loop, 200)
    assert 0 < many <= few
