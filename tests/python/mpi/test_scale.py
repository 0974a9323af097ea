"""More ranks than one level of a tree holds, hosts of unequal size, huge counts, and bytes on the wire."""

import functools
import socket
from pathlib import Path

import numpy as np
import pytest

import hvdcpp.numpy
from hvdcpp import _core as hvd
from mpi.commands import either_abi, hvdrun, mpirun, on_hosts, succeeds, two_hosts
from mpi.rank import AVERAGE, SUM, allgather, allreduce, alltoall, broadcast, reducescatter, say, total

# Scalar, small, just past small, and several segments with a ragged end.
LENGTHS = (1, 1000, 2049, 700_001)


def terms(rank, length):
    return (np.arange(length) % 251 * (rank + 1) + rank).astype(np.float32)


def check_allreduce_and_broadcast(process_set):
    members = process_set.ranks
    for length in LENGTHS:
        expected = sum(terms(member, length) for member in members)
        assert np.array_equal(allreduce(terms(hvd.rank(), length), process_set=process_set), expected)
        for root in (members[0], members[-1]):
            received = broadcast(terms(hvd.rank(), length), root, process_set=process_set)
            assert np.array_equal(received, terms(root, length))


def check_that_averages_do_not_overflow(*lengths):
    for length in lengths:
        for value in (np.float16(60_000), np.int8(127), np.int8(-128)):
            assert (allreduce(np.full(length, value), op=AVERAGE) == value).all()
            assert (reducescatter(np.full(length * hvd.size(), value), op=AVERAGE) == value).all()


def check_int8():
    """The hosts' roundings add up to at most a 254th of the largest sum, and the sum is rounded once more."""
    members = range(hvd.size())
    for length in LENGTHS[1:]:
        expected = sum(terms(member, length) for member in members)
        result = hvdcpp.numpy.allreduce(
            terms(hvd.rank(), length), op=SUM, compression=hvdcpp.numpy.Compression.int8
        )
        assert 0 < np.abs(result - expected).max() <= 2.01 * expected.max() / 254
        assert (allgather(result[None]) == result).all()


def run_a_deep_tree():
    hvd.init()
    rank, size = hvd.rank(), hvd.size()
    check_allreduce_and_broadcast(hvd.global_process_set)
    check_that_averages_do_not_overflow(3)
    # Rank 1 is rank 2's way to the root.
    without_the_top = hvd.add_process_set(range(2, size))
    if without_the_top.included():
        assert total(rank, process_set=without_the_top) == sum(without_the_top.ranks)
        assert broadcast(np.array([rank]), size - 1, process_set=without_the_top) == size - 1
    for step in range(rank):
        assert total(1) == size - 1 - step
    say(hvd.join())


@pytest.mark.slow
def test_eleven_ranks_on_mpi_alone():
    lines = succeeds(hvdrun("openmpi", "-np", "11", "--backend", "mpi"), run_a_deep_tree)
    assert [line.split()[1] for line in lines] == ["10"] * 11


def run_every_collective():
    hvd.init()
    rank, ranks = hvd.rank(), range(hvd.size())
    check_allreduce_and_broadcast(hvd.global_process_set)
    check_that_averages_do_not_overflow(3, 100_000)
    check_int8()
    for length in (1, 200_001):
        gathered = np.concatenate([terms(peer, peer * length) for peer in ranks])
        assert np.array_equal(allgather(terms(rank, rank * length)), gathered)
        whole = length * len(ranks) + 2
        shares = np.array_split(sum(terms(peer, whole) for peer in ranks), len(ranks))
        assert np.array_equal(reducescatter(terms(rank, whole)), shares[rank])
        sent = [terms(10 * rank + peer, (rank + peer) % 3 * length) for peer in ranks]
        received = [terms(10 * peer + rank, (rank + peer) % 3 * length) for peer in ranks]
        assert np.array_equal(alltoall(np.concatenate(sent), list(map(len, sent))), np.concatenate(received))
    without_leaders = hvd.add_process_set([1, 2, 5])
    if without_leaders.included():
        check_allreduce_and_broadcast(without_leaders)
    local, cross = f"{hvd.local_rank()}/{hvd.local_size()}", f"{hvd.cross_rank()}/{hvd.cross_size()}"
    say(socket.gethostname(), "local", local, "cross", cross)


@pytest.mark.root
def test_three_hosts_of_unequal_size():
    command = [*on_hosts(3), *hvdrun("mpich", "-H", "host1:3,host2:1,host3:2")]
    assert succeeds(command, run_every_collective) == [
        "[0] host1 local 0/3 cross 0/3",
        "[1] host1 local 1/3 cross 0/2",
        "[2] host1 local 2/3 cross 0/1",
        "[3] host2 local 0/1 cross 1/3",
        "[4] host3 local 0/2 cross 2/3",
        "[5] host3 local 1/2 cross 1/2",
    ]


def move_more_than_an_int_counts():
    hvd.init()
    # An odd period shows a block that lands at the wrong offset.
    row = (np.arange(65_537) % 101).astype(np.uint8)
    array = np.tile(row + np.uint8(hvd.rank()), (2**15 + 1, 1))
    allreduce(array)
    assert np.array_equal(array.min(axis=0), 2 * row + 1)
    assert np.array_equal(array.max(axis=0), 2 * row + 1)
    say(array.size > 2**31)


@pytest.mark.slow
def test_a_count_past_two_to_the_31():
    assert succeeds(mpirun("openmpi", 2, HVDCPP_BACKEND="mpi"), move_more_than_an_int_counts) == ["True"] * 2


def share_sent(array):
    """All-reduces `array` in place, and returns the bytes that this host has sent as a share of its size."""
    counter = Path("/sys/class/net/eth0/statistics/tx_bytes")
    before = int(counter.read_text())
    hvd.barrier()
    allreduce(array)
    hvd.barrier()
    return (int(counter.read_text()) - before) / array.nbytes


def embedding_gradient(rank):
    """Of 8,191 rows, 64 have values on each rank. Another 64 are -0.0 on all ranks, and so in the sum."""
    gradient = np.zeros((8191, 383), np.float32)
    random = np.random.default_rng(rank)
    gradient[random.choice(len(gradient), 64)] = random.integers(-99, 99, (64, 383))
    gradient[5::128] = -0.0
    gradient[-1, -1] = rank
    return gradient


def tell_the_bytes_sent():
    hvd.init()
    dense, sparse = np.ones(4 << 20, np.float32), embedding_gradient(hvd.rank())
    expected = functools.reduce(np.add, map(embedding_gradient, range(4)))
    assert np.signbit(expected[5]).all()
    assert reducescatter(sparse).tobytes() == np.array_split(expected, 4)[hvd.rank()].tobytes()
    say(share_sent(dense), share_sent(sparse))
    assert (dense == 4).all()
    assert sparse.tobytes() == expected.tobytes()


@either_abi
@pytest.mark.root
def test_a_host_sends_each_byte_of_an_allreduce_once_and_no_zero_block(kind):
    shares = [list(map(float, line.split()[1:])) for line in succeeds(two_hosts(kind), tell_the_bytes_sent)]
    assert len(shares) == 4
    assert all(1 <= dense <= 1.1 and sparse <= 0.06 for dense, sparse in shares), shares
