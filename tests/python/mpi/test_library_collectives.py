"""The MPI library's own collectives, forced on a few ranks, and the settings that all ranks must share."""

import functools
import itertools
import os
import signal
import sys
import threading

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from mpi.commands import every_mpi, fails, hvdrun, mpirun, scheduled, succeeds
from mpi.rank import launched_rank, say

OPS = {"Sum": np.add, "Min": np.minimum, "Max": np.maximum, "Product": np.multiply}
DTYPES = ["int8", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]
# Several segments with a ragged end.
LONG = 700_001


def terms(rank, length, dtype):
    """Floats whose sums and products are exact, and integers whose sums wrap."""
    small = np.arange(length) % 7 - 3 + rank
    if np.dtype(dtype).kind in "iu":
        return small.astype(dtype) * np.dtype(dtype).type(np.iinfo(dtype).max // 5)
    return small.astype(dtype)


def check_reductions(process_set):
    members = process_set.ranks
    for dtype, (name, function) in itertools.product(DTYPES, OPS.items()):
        expected = functools.reduce(function, (terms(member, 1001, dtype) for member in members))
        own, options = terms(hvd.rank(), 1001, dtype), {"op": getattr(hvd, name), "process_set": process_set}
        assert np.array_equal(hvd.allreduce(own, **options), expected), (dtype, name)
        if name == "Sum":
            share = np.array_split(expected, len(members))[members.index(hvd.rank())]
            assert np.array_equal(hvd.reducescatter(own, **options), share), dtype


def check_long_transfers(process_set):
    members, options = process_set.ranks, {"process_set": process_set}
    own = terms(hvd.rank(), LONG, "float32")
    average = sum(terms(member, LONG, "float32") for member in members) / np.float32(len(members))
    assert np.array_equal(hvd.allreduce(own, **options), average)
    share = np.array_split(average, len(members))[members.index(hvd.rank())]
    assert np.array_equal(hvd.reducescatter(own, **options), share)
    reduced = hvd.reduce(own, members[-1], **options)
    assert hvd.rank() != members[-1] or np.array_equal(reduced, average)
    assert np.array_equal(hvd.broadcast(own, members[-1], **options), terms(members[-1], LONG, "float32"))
    for lengths in ([LONG] * 3, [LONG - 99, LONG - 1, LONG], [0, 5, 50], [0, 5, LONG], [0, 4375, 4375]):
        gathered = np.concatenate([terms(member, lengths[member], "float32") for member in members])
        assert np.array_equal(hvd.allgather(own[: lengths[hvd.rank()]], **options), gathered)


def check_special_values():
    nan_of_this_rank = np.uint32(0x7FC00001 + hvd.rank()).view(np.float32)
    result = hvd.allreduce(np.array([nan_of_this_rank, -0.0], np.float32))
    assert np.isnan(result[0])
    assert np.signbit(result[1])
    assert hvd.allgather(result).tobytes() == result.tobytes() * hvd.size()
    for rank in range(hvd.size()):
        assert np.isnan(hvd.allreduce(np.array([np.nan if rank == hvd.rank() else 1.0]), op=hvd.Max))


def use_the_library():
    hvd.init()
    check_special_values()
    pair = hvd.add_process_set([0, 2])
    for process_set in (hvd.global_process_set, pair):
        if process_set.included():
            check_reductions(process_set)
            check_long_transfers(process_set)
    hvd.remove_process_set(pair)
    say("done")


@every_mpi
@pytest.mark.slow
def test_every_dtype_and_op_gives_what_hvdcpp_promises(kind):
    launcher = mpirun(kind, 3, HVDCPP_BACKEND="mpi", HVDCPP_MPI_COLLECTIVES="always")
    assert succeeds(launcher, use_the_library) == ["done"] * 3


def lose_a_rank_in_a_collective():
    hvd.init()
    some = hvd.add_process_set([1, 2])
    array = np.zeros(4 << 20, np.float32)
    for step in itertools.count():
        if step == 1 and hvd.rank() == 2:
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGKILL)).start()
        try:
            hvd.allreduce_(array, process_set=some) if some.included() else hvd.barrier()
        except hvd.HorovodInternalError as error:
            say("rank", hvd.rank(), "says", error)
            sys.exit(1)


@pytest.mark.root
def test_a_rank_that_dies_in_a_collective_is_named():
    launcher = [*scheduled("host1,host2,host3", HVDCPP_MPI_COLLECTIVES="always"), sys.executable]
    lines = fails(launcher, lose_a_rank_in_a_collective).splitlines()
    for rank in (0, 1):
        assert any(line.startswith(f"rank {rank} says") and "rank 2" in line for line in lines)
        assert f"scheduler: rank {rank} ended with 1" in lines


def start_with_settings_of_its_own():
    if launched_rank() == 1:
        del os.environ["HVDCPP_MPI_COLLECTIVES"]
    hvd.init()


def test_ranks_that_disagree_on_the_algorithms_get_an_error():
    launcher = hvdrun("openmpi", "-np", "2", "--backend", "mpi", "--mpi-collectives", "never")
    output = fails(launcher, start_with_settings_of_its_own)
    assert "ranks disagree on HVDCPP_MPI_COLLECTIVES" in output


def start():
    hvd.init()


def test_the_message_size_is_rounded_to_whole_cache_lines():
    settings = {"HVDCPP_BACKEND": "mpi", "HVDCPP_MPI_MESSAGE_SIZE": 100_001, "HOROVOD_LOG_LEVEL": "debug"}
    assert "messages have up to 99968 bytes" in "\n".join(succeeds(mpirun("openmpi", 2, **settings), start))
