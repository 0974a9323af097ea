"""Which send meets which receive, and what else may go on meanwhile."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from support.arrays import assert_equal, mine, samples
from support.job import on_ranks

pytestmark = pytest.mark.every_backend


def following():
    return (hvd.rank() + 1) % hvd.size()


def preceding():
    return (hvd.rank() - 1) % hvd.size()


def receive(source=None, tag=0, **options):
    """The sender, and the number that it has sent."""
    number = np.zeros((), int)
    return hvd.recv(number, source, tag, **options), int(number)


def finish(handles):
    return [hvd.synchronize(handle) for handle in handles]


@on_ranks
def test_blocking_calls_pass_a_token_around_the_ring():
    for turn in range(3):
        if hvd.rank() == 0:
            assert hvd.send(turn, 1) is None
        count = preceding() + turn
        assert receive(preceding()) == (preceding(), count)
        if hvd.rank() != 0:
            hvd.send(count + 1, following())


@on_ranks
def test_all_ranks_shift_arrays_of_any_size_in_both_directions_at_once():
    for length in (0, 1, 1000, 20_000, 1_500_001):
        inputs = [np.arange(length, dtype="int32") + rank for rank in range(hvd.size())]
        from_left, from_right = np.zeros((2, length), "int32")
        starts = [
            (hvd.send_async, inputs[hvd.rank()], following()),
            (hvd.send_async, inputs[hvd.rank()], preceding()),
            (hvd.recv_async, from_left, preceding()),
            (hvd.recv_async, from_right, following()),
        ]
        random.Random(length + hvd.rank()).shuffle(starts)
        finish([start(array, peer) for start, array, peer in starts])
        assert_equal(from_left, inputs[preceding()])
        assert_equal(from_right, inputs[following()])


@on_ranks
def test_every_rank_sends_to_every_rank_and_to_itself():
    inputs = samples([hvd.size(), 30_000])
    own, received = mine(inputs), np.zeros_like(inputs[0])
    ranks = list(range(hvd.size()))
    sends = [hvd.send_async(own[rank], rank) for rank in ranks]
    assert finish([hvd.recv_async(received[rank], rank) for rank in ranks]) == ranks
    assert finish(sends) == [None] * hvd.size()
    assert_equal(received, np.array(inputs)[:, hvd.rank()])


@on_ranks
def test_a_send_to_oneself_may_come_first_or_last():
    handle = hvd.send_async(5, hvd.rank())
    assert receive() == (hvd.rank(), 5)
    hvd.synchronize(handle)
    array = np.arange(50_000)
    handle = hvd.recv_async(array[1:], hvd.rank())
    with pytest.warns(RuntimeWarning, match="overlaps"):
        hvd.send(array[:-1], hvd.rank())
    assert hvd.synchronize(handle) == hvd.rank()
    assert_equal(array[1:], np.arange(49_999))


@on_ranks
def test_tags_choose_the_message_and_each_tag_keeps_its_order():
    tags = [0, 7, 2**31 - 1]
    sends = [hvd.send_async(number, following(), tags[number % 3]) for number in range(30)]
    for index in (2, 0, 1):
        assert [receive(preceding(), tags[index])[1] for _ in range(10)] == list(range(index, 30, 3))
    finish(sends)


@on_ranks
def test_receives_that_wait_are_filled_in_their_order_whatever_their_source():
    arrays = [np.zeros(1 + index % 3, int) for index in range(12)]
    handles = [
        hvd.recv_async(array, None if index % 2 else preceding()) for index, array in enumerate(arrays)
    ]
    hvd.barrier()
    for index, array in enumerate(arrays):
        hvd.send(np.full_like(array, index), following())
    assert finish(reversed(handles)) == [preceding()] * 12
    assert [array[-1] for array in arrays] == list(range(12))


@on_ranks
def test_any_source_gets_each_message_once_and_in_its_senders_order():
    for server in (0, hvd.size() - 1):
        if hvd.rank() != server:
            for number in range(5):
                hvd.send(number, server, tag=1)
                assert receive(server, tag=2) == (server, 10 * hvd.rank() + number)
            continue
        seen = {rank: [] for rank in range(hvd.size()) if rank != server}
        for _ in range(5 * len(seen)):
            sender, number = receive(tag=1)
            seen[sender].append(number)
            hvd.send(10 * sender + number, sender, tag=2)
        assert list(seen.values()) == [list(range(5))] * len(seen)


@on_ranks
def test_a_send_is_done_only_once_it_has_been_received():
    handle = hvd.send_async(1, following())
    hvd.barrier()
    assert not hvd.poll(handle)
    hvd.barrier()
    arrival = hvd.recv_async(np.zeros((), int))
    while not (hvd.poll(handle) and hvd.poll(arrival)):
        time.sleep(0.001)
    assert finish([handle, arrival]) == [None, preceding()]


@on_ranks
def test_messages_do_not_disturb_the_order_of_unnamed_collectives():
    pending = hvd.allreduce_async(1, op=hvd.Sum)
    if hvd.rank() == 1:
        hvd.send(3, 2)
    if hvd.rank() == 2:
        assert receive() == (1, 3)
    assert hvd.allgather(hvd.rank()).tolist() == list(range(hvd.size()))
    assert hvd.synchronize(pending) == hvd.size()


@on_ranks
def test_each_process_set_has_messages_of_its_own_and_ranks_stay_global():
    last = hvd.size() - 1
    pair = hvd.add_process_set([1, last])
    if hvd.rank() == last:
        finish([hvd.send_async(10, 1), hvd.send_async(20, 1, process_set=pair)])
    elif hvd.rank() == 1:
        assert receive(process_set=pair) == (last, 20)
        assert receive() == (last, 10)
        for call in (hvd.send, hvd.recv):
            with pytest.raises(ValueError, match="global rank of a member"):
                call(np.zeros(1), 0, process_set=pair)
    else:
        with pytest.raises(ValueError, match="not a member"):
            hvd.send(1, 1, process_set=pair)
    assert hvd.remove_process_set(pair)


@on_ranks
def test_threads_exchange_side_by_side():
    def send_all(tag):
        for number in range(20):
            hvd.send(100 * tag + number, following(), tag)

    with ThreadPoolExecutor(4) as pool:
        sends = [pool.submit(send_all, tag) for tag in (1, 2)]
        received = list(pool.map(lambda tag: [receive(tag=tag)[1] for _ in range(20)], (1, 2)))
    assert received == [list(range(100, 120)), list(range(200, 220))]
    assert [send.result() for send in sends] == [None, None]


@on_ranks
def test_two_ranks_exchange_while_the_others_are_in_join():
    if hvd.rank() == 1:
        time.sleep(0.1)
        hvd.send(4, 2)
    if hvd.rank() == 2:
        assert receive() == (1, 4)
    assert hvd.join() in (1, 2)


@on_ranks
def test_a_receive_that_was_started_before_join_is_still_filled():
    if hvd.rank() == 1:
        number = np.zeros((), int)
        handle = hvd.recv_async(number, 2)
        hvd.join()
        assert (hvd.synchronize(handle), number) == (2, 4)
        return
    assert hvd.allreduce(1, op=hvd.Sum) == hvd.size() - 1
    if hvd.rank() == 2:
        hvd.send(4, 1)
    hvd.join()


@on_ranks
def test_the_timeline_shows_both_ends(tmp_path):
    path = tmp_path / "trace.json"
    hvd.start_timeline(path)
    hvd.barrier()
    if hvd.rank() == 1:
        hvd.send(np.ones(100, "float32"), 2, tag=5)
    if hvd.rank() == 2:
        hvd.recv(np.ones(100, "float32"), tag=5)
    hvd.barrier()
    hvd.stop_timeline()
    if hvd.rank() == 0:
        events = [event for event in json.loads(path.read_text()) if event["name"] in ("SEND", "RECV")]
        found = sorted((event["pid"], event["name"], event["args"]["bytes"]) for event in events)
        assert found == [(1, "SEND", 400), (2, "RECV", 400)]
