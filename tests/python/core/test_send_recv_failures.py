"""A message that does not fit, or that nobody will ever send or receive."""

import os
import re
import signal
import time

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from mpi.commands import env, fails, hvdrun, succeeds
from mpi.rank import say
from support import script
from support.job import on_ranks

pytestmark = pytest.mark.every_backend

# Longer than the runtime takes to call a deadlock.
A_WHILE = 1.2


def restart():
    hvd.shutdown()
    hvd.init()


def error_of(call, *arguments, **options):
    with pytest.raises(hvd.HorovodInternalError) as raised:
        call(*arguments, **options)
    return str(raised.value)


@on_ranks
def test_both_ends_learn_of_a_mismatch_and_go_on():
    for subject, buffer in [("shape", np.zeros((2, 1))), ("shape", np.zeros(3)), ("dtype", np.zeros(2, int))]:
        message = None
        if hvd.rank() == 1:
            message = error_of(hvd.send, np.ones(2), 2, tag=3)
            hvd.send(np.ones_like(buffer), 2, tag=3)
        if hvd.rank() == 2:
            message = error_of(hvd.recv, buffer, tag=3)
            assert not buffer.any()
            assert hvd.recv(buffer, tag=3) == 1
            assert buffer.all()
        for text in hvd.allgather_object(message)[1:3]:
            assert all(words in text for words in (f"disagree on the {subject}", "rank 1", "rank 2"))


@pytest.mark.parametrize("call", ["recv", "send"])
@on_ranks
def test_two_ranks_that_make_the_same_blocking_call_are_told_so(call):
    if hvd.rank() in (1, 2):
        message = error_of(getattr(hvd, call), np.zeros(1), 3 - hvd.rank(), tag=9)
        peer = f"rank {3 - hvd.rank()}"
        wait = rf"rank {hvd.rank()} waits in {call} \w+ {peer} with tag 9 at \S*_failures.py:\d+, for {peer}"
        assert re.search(wait, message)
    else:
        message = error_of(hvd.barrier)
    assert "deadlock" in message
    restart()


@on_ranks
def test_a_ring_of_blocking_sends_is_a_deadlock():
    assert "deadlock" in error_of(hvd.send, 1, (hvd.rank() + 1) % hvd.size())
    restart()


@on_ranks
def test_tags_that_differ_are_a_deadlock_for_any_source_too():
    if hvd.rank() == 0:
        message = error_of(hvd.recv, np.zeros(1), tag=1)
    else:
        message = error_of(hvd.send, np.zeros(1), 0, tag=2)
    assert all(words in message for words in ("deadlock", "tag 1", "tag 2"))
    restart()


@on_ranks
def test_any_source_waits_for_as_long_as_one_member_runs():
    last = hvd.size() - 1
    if hvd.rank() == 0:
        assert hvd.recv(np.zeros(1)) == last
    if hvd.rank() == last:
        time.sleep(A_WHILE)
        hvd.send(np.zeros(1), 0)
    hvd.barrier()


@on_ranks
def test_waits_with_a_timeout_are_no_deadlock_and_leave_the_call_pending():
    number = np.zeros((), int)
    preceding = (hvd.rank() - 1) % hvd.size()
    handle = hvd.recv_async(number, preceding)
    with pytest.raises(hvd.HorovodTimeoutError, match=f"Timed out after {A_WHILE} s"):
        hvd.synchronize(handle, timeout=A_WHILE)
    hvd.barrier()
    hvd.send(hvd.rank(), (hvd.rank() + 1) % hvd.size())
    assert hvd.synchronize(handle, timeout=20) == number == preceding


@pytest.mark.parametrize("call", ["recv", "send"])
@on_ranks
def test_a_peer_that_has_left_is_named(call):
    hvd.barrier()
    if hvd.rank() != 1:
        assert "rank 1 has left" in error_of(getattr(hvd, call), np.zeros(1), 1)
    restart()


@on_ranks
def test_any_source_outlasts_all_senders_but_the_last():
    last = hvd.size() - 1
    hvd.barrier()
    if hvd.rank() == last:
        time.sleep(0.2)
        hvd.send(np.zeros(1), 0)
    if hvd.rank() == 0:
        assert hvd.recv(np.zeros(1)) == last
        assert "left" in error_of(hvd.recv, np.zeros(1))
    restart()


@on_ranks
def test_a_peer_in_join_cannot_answer():
    message = error_of(hvd.recv, np.zeros(1), 2) if hvd.rank() == 1 else error_of(hvd.join)
    assert "deadlock" in message
    assert "join" in message
    restart()


PLACES = {
    "shm": lambda: script.hvdrun(3),
    "mpi": lambda: hvdrun("mpich", "-np", "3", "--backend", "mpi"),
}


def die_between_large_messages():
    hvd.init()
    array = np.zeros(1 << 20)
    if hvd.rank() == 0:
        time.sleep(1000)
    if hvd.rank() == 2:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It is to report its own error.
        while True:
            hvd.recv(array)
    hvd.send(array, 2)
    hvd.send_async(array, 2)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_sender_that_dies_ends_the_wait_of_its_receiver():
    output = fails(PLACES["shm"](), die_between_large_messages)
    assert "rank 1 has died" in output
    assert output.splitlines()[-1].startswith("hvdrun: rank 1 on ")


def send_late():
    hvd.init()
    if hvd.rank() == 2:
        time.sleep(A_WHILE)
        hvd.send(7, 1, tag=4)
    if hvd.rank() == 1:
        say("from", hvd.recv(np.zeros((), int), 2, tag=4))
    if hvd.rank() == 0:
        time.sleep(A_WHILE + 0.2)


@pytest.mark.parametrize("place", PLACES)
def test_a_late_sender_is_warned_of(place):
    lines = succeeds([*env(HOROVOD_STALL_CHECK_TIME_SECONDS=0.4), *PLACES[place]()], send_late)
    assert "[1] from 2" in lines
    assert any("stalled: rank 1 has waited" in line and "for rank 2." in line for line in lines)
