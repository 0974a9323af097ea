"""Ranks that wait for each other are told so, and ranks that only wait are not."""

import inspect
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.training import network

pytestmark = pytest.mark.every_backend

# Longer than a caller is blocked before it says so.
A_WHILE = 0.7


def next_line():
    return f"test_deadlocks.py:{inspect.currentframe().f_back.f_lineno + 1}"


def restart():
    hvd.shutdown()
    hvd.init()


@on_ranks
def test_every_rank_learns_who_waits_for_what_and_at_which_line():
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(network().parameters(), lr=0.1))
    try:
        if hvd.rank() == 0:
            line = next_line()
            hvd.allreduce(torch.ones(1), name="validation loss")
        else:
            line = next_line()
            optimizer.step()
    except hvd.HorovodInternalError as error:
        message = str(error)
    assert "deadlock" in message
    assert "rank 0 waits in allreduce 'validation loss' at " in message
    assert "in the gradient exchange of backward() or step() at " in message
    assert f"{line}, for rank" in message
    with pytest.raises(hvd.HorovodInternalError, match="deadlock"):
        hvd.barrier()
    restart()


@on_ranks
def test_a_call_from_an_autograd_thread_leaves_the_check_on():
    def call_as_autograd_does():
        Path("/proc/thread-self/comm").write_text("pt_autograd_0")
        hvd.barrier()

    helper = threading.Thread(target=call_as_autograd_does)
    helper.start()
    helper.join()
    with pytest.raises(hvd.HorovodInternalError, match="deadlock"):
        hvd.allreduce(torch.ones(1), name=f"loss {hvd.rank()}")
    restart()


def wait_crosswise(thread):
    """Each rank blocks on a name that the others submit only later, from `thread`."""
    thread.start()
    assert hvd.allreduce(torch.ones(1), name=str(hvd.rank()), op=hvd.Sum) == hvd.size()
    thread.join()


def submit_the_rest():
    others = [rank for rank in range(hvd.size()) if rank != hvd.rank()]
    for handle in [hvd.allreduce_async(torch.ones(1), name=str(rank), op=hvd.Sum) for rank in others]:
        hvd.synchronize(handle)


def submit_the_rest_later():
    time.sleep(A_WHILE)
    submit_the_rest()


@on_ranks
def test_a_program_that_has_used_several_threads_goes_on():
    earlier = threading.Thread(target=hvd.barrier)
    earlier.start()
    earlier.join()
    wait_crosswise(threading.Thread(target=submit_the_rest_later, daemon=True))


@on_ranks
def test_a_thread_that_has_yet_to_make_its_first_call_is_waited_for():
    wait_crosswise(threading.Thread(target=submit_the_rest_later))


@pytest.mark.parametrize("environment", [{"HVDCPP_CHECK_DEADLOCK": "off"}], ids=["off"])
@on_ranks
def test_the_check_can_be_turned_off():
    wait_crosswise(threading.Thread(target=submit_the_rest_later, daemon=True))


@on_ranks
def test_a_wait_that_was_interrupted_no_longer_counts():
    def give_up(*_):
        raise TimeoutError

    if hvd.rank() == 0:
        handle = hvd.allreduce_async(torch.ones(1), name="first")
        previous = signal.signal(signal.SIGVTALRM, give_up)
        timer = threading.Timer(A_WHILE, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
        timer.daemon = True
        timer.start()
        with pytest.raises(TimeoutError):
            hvd.synchronize(handle)
        signal.signal(signal.SIGVTALRM, previous)
        time.sleep(A_WHILE)
        hvd.barrier()
    else:
        time.sleep(A_WHILE)
        hvd.barrier()
        handle = hvd.allreduce_async(torch.ones(1), name="first")
    assert hvd.synchronize(handle) == 1
