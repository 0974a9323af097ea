"""Whole programs: an elastic job, and one in which no framework can be imported."""

import os
import pickle
import signal
import sys

import cloudpickle
import numpy as np
import pytest

import hvdcpp.numpy as hvd
from support.script import run_script
from support.setups import shared_memory

HVDRUN = shared_memory(2).launcher


def train_and_lose_a_rank():
    hvd.init()
    restarts = int(os.environ.get("HVDCPP_RESTARTS", 0))
    state = hvd.elastic.ObjectState(step=0, weights=np.full(3, 100.0 * hvd.rank()))

    @hvd.elastic.run
    def train(state):
        starts = hvd.allgather_object(state.step)
        while state.step < 4:
            state.weights += hvd.allreduce(np.full(3, 1.0 + hvd.rank()), op=hvd.Sum)
            state.step += 1
            if (restarts, state.step, hvd.rank()) == (0, 3, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            state.commit()
        return starts

    starts = train(state)
    print(f"from {starts} to {state.weights.tolist()}, torch: {'torch' in sys.modules}")


def test_an_elastic_job_goes_on_from_its_last_commit():
    finished = run_script([*HVDRUN, "--min-np", "2", sys.executable], train_and_lose_a_rank)
    assert finished.exit_code == 0
    assert finished.output.count("from [2, 2] to [12.0, 12.0, 12.0], torch: False") == 2


def use_the_core_with_no_framework():
    for name in [name for name in sys.modules if name.partition(".")[0] in ("numpy", "hvdcpp")]:
        del sys.modules[name]
    sys.modules.update(numpy=None, torch=None)  # Importing either now fails, as if it were not installed.
    from array import array

    from hvdcpp import _core
    from hvdcpp._core.buffers import collectives as buffers
    from hvdcpp._elastic import peers

    try:
        import hvdcpp.numpy  # noqa: F401
    except ModuleNotFoundError as error:
        print(error)
    _core.init(process_sets=[[1]])
    rank = _core.rank()
    assert _core.allgather_object({rank}) == [{0}, {1}]
    assert _core.broadcast_object(rank, 1) == 1
    assert buffers.allgather(bytes([rank])).tolist() == [0, 1]
    handle = buffers.allreduce_async(array("d", [rank, 2]))
    assert _core.synchronize(handle).tolist() == [0.5, 2]
    assert peers.broadcast_number(7 + rank, "number") == 7
    assert bytes(peers.broadcast_bytes(b"" if rank else b"state", "bytes")) == b"state"
    parts = peers.gather_bytes(bytearray([rank] * (1 + rank)), "parts")
    assert [bytes(part) for part in parts] == ([] if rank else [b"\0", b"\1\1"])
    for fragment, refused in [
        ("read-only", b"12345678"),
        ("misaligned", memoryview(bytearray(9))[1:].cast("d")),
        ("format 'c'", memoryview(bytearray(1)).cast("c")),
    ]:
        try:
            buffers.allreduce_(refused)
        except ValueError as error:
            print("refused:", fragment in str(error))
    print("launcher:", [name for name in sys.modules if name.startswith("hvdcpp._launcher")])


def test_the_core_needs_neither_numpy_nor_torch_nor_the_launcher():
    finished = run_script([*HVDRUN, sys.executable], use_the_core_with_no_framework)
    assert finished.exit_code == 0
    assert finished.output.count("hvdcpp.numpy needs NumPy. Install it with: pip install numpy") == 2
    assert finished.output.count("refused: True") == 6
    assert finished.output.count("launcher: []") == 2


def test_a_call_before_init_names_hvdcpp():
    message = r"^hvdcpp is not running: Horovod has not been initialized; use hvd.init\(\)"
    with pytest.raises(ValueError, match=message):
        hvd.rank()
    with pytest.raises(hvd.HorovodInternalError, match=message):
        hvd.allreduce(1)


@pytest.mark.parametrize("pickler", [pickle, cloudpickle], ids=["pickle", "cloudpickle"])
def test_pickles_name_only_public_modules(pickler):
    kept = [hvd.global_process_set, hvd.Compression.none, hvd.Compression.fp16]
    data = pickler.dumps([hvd.ProcessSet([0, 2]), *kept])
    assert b"._" not in data.replace(b"_own_rank", b"")
    process_set, *others = pickle.loads(data)
    assert (type(process_set), process_set.ranks, others) == (hvd.ProcessSet, [0, 2], kept)
