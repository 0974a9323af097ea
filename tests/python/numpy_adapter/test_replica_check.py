"""The replica check that the adapters for TensorFlow, Keras, JAX and MXNet share."""

import time
from unittest import mock

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from hvdcpp._core import call_sites
from hvdcpp._core.replicas import compare_weights
from support.job import on_ranks, with_log

LABELS = ["kernel", "bias"]


def step(differs=False, process_set=hvd.global_process_set):
    bias = np.full(3, differs and hvd.rank() == 1, np.float32)
    compare_weights("model", [np.ones((4, 3)), bias], LABELS, process_set)


def first_failing_step(differs_from):
    for number in range(1, 200):
        try:
            step(differs=number >= differs_from)
        except hvd.HorovodInternalError:
            return number
    return None


@pytest.mark.parametrize(("differs_from", "found"), [(1, 2), (3, 3), (4, 7), (24, 87), (200, None)])
@on_ranks
def test_weights_are_read_after_gaps_that_grow(differs_from, found):
    assert first_failing_step(differs_from) == found


@on_ranks
def test_the_error_names_the_weight_and_repeats_until_it_is_mended():
    step(differs=True)
    for number in (2, 3):
        with pytest.raises(hvd.HorovodInternalError, match=rf"before step {number}, in 'bias', .*rank 1\b"):
            step(differs=True)
    step()


@on_ranks
def test_a_rank_that_has_joined_early_is_compared_again():
    for _ in range(3 if hvd.rank() == 0 else 30):
        step()
    hvd.join()
    with pytest.raises(hvd.HorovodInternalError, match="in 'bias'"):
        step(differs=True)


@on_ranks
def test_only_the_members_of_a_set_are_compared():
    without_rank_1 = hvd.add_process_set([rank for rank in range(hvd.size()) if rank != 1])
    for _ in range(3 if without_rank_1.included() else 0):
        step(differs=True, process_set=without_rank_1)
    assert first_failing_step(differs_from=1) == 2


def warnings_in_ten_steps():
    _, log = with_log(lambda: [step(differs=True) for _ in range(10)])
    return log.count("weights differ")


@pytest.mark.parametrize(("setting", "warnings"), [("warn", 1), ("off", 0)])
def test_the_setting_turns_the_error_into_one_warning_or_none(job, setting, warnings):
    assert sum(job.run(warnings_in_ten_steps, environment={"HVDCPP_CHECK_REPLICAS": setting})) == warnings


@on_ranks
def test_an_interrupted_wait_keeps_its_memory_until_the_exchange_is_done(tmp_path):
    def interrupt():
        (tmp_path / "interrupted").touch()
        raise KeyboardInterrupt

    if hvd.rank() == 0:
        with mock.patch.object(call_sites, "locate", interrupt), pytest.raises(KeyboardInterrupt):
            step()
    else:
        while not (tmp_path / "interrupted").exists():
            time.sleep(0.01)
        step()
    step()  # The name would still be pending if the first call had not waited.
