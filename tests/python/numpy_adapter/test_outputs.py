"""Results that go into the caller's arrays, by `out=` or `recv`; and waits with a timeout."""

import datetime
import math
import weakref

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from support.arrays import LAYOUTS, assert_equal, mine, my_rows, read_only, samples, total
from support.job import on_ranks
from support.script import alone, run_script

pytestmark = pytest.mark.every_backend


def cases(inputs):
    """The name of each collective, its further arguments and its result. Rank 0 is the root."""
    is_root = hvd.rank() == 0
    return [
        ("allreduce", {"op": hvd.Sum}, total(inputs)),
        ("broadcast", {"root_rank": 0}, inputs[0]),
        ("allgather", {}, np.concatenate(inputs)),
        ("reducescatter", {"op": hvd.Sum}, my_rows(total(inputs))),
        ("alltoall", {}, np.concatenate([*map(my_rows, inputs)])),
        ("reduce", {"root_rank": 0, "op": hvd.Sum}, total(inputs) if is_root else None),
        ("gather", {"root_rank": 0}, np.concatenate(inputs) if is_root else None),
        ("scatter", {"root_rank": 0}, my_rows(inputs[0])),
    ]


def result_of(name, array, out, options):
    is_grouped = name.startswith("grouped")
    if is_grouped:
        array, out = [array], iter([out])
    result = getattr(hvd, name)(array, out=out, **options)
    result = hvd.synchronize(result) if name.endswith("async") else result
    return result[0] if is_grouped or name == "alltoall_async" else result


def check_every_form(inputs, input_layout=np.copy, output_layout=np.copy):
    array = input_layout(mine(inputs))
    for kind, options, expected in cases(inputs):
        for name in (kind, f"{kind}_async", f"grouped_{kind}", f"grouped_{kind}_async"):
            if not hasattr(hvd, name):
                continue
            out = output_layout(np.zeros_like(inputs[0] if expected is None else expected))
            result = result_of(name, array, out, options)
            assert (result is out) == (expected is not None), name
            np.testing.assert_array_equal(out, 0 if expected is None else expected, name)
    out = output_layout(np.zeros_like(inputs[0]))
    handle = hvd.send_async(array, (hvd.rank() + 1) % hvd.size())
    sender = hvd.recv(out)
    hvd.synchronize(handle)
    np.testing.assert_array_equal(out, inputs[sender])
    np.testing.assert_array_equal(array, mine(inputs))


@on_ranks
def test_every_form_returns_out_and_leaves_its_input_alone():
    for shape, dtype in [([6, 2], "int16"), ([0, 2], "float64"), ([60_000, 2], "float32")]:
        check_every_form(samples(shape, dtype))


@on_ranks
def test_every_layout_as_input_and_as_output():
    inputs = samples([6, 3], "complex64")
    for layout in LAYOUTS.values():
        check_every_form(inputs, layout, layout if hvd.rank() == 1 else np.copy)
        check_every_form(inputs, np.copy, layout)
        array = layout(mine(inputs))
        assert hvd.reduce_(array, 1, op=hvd.Sum) is array
        np.testing.assert_array_equal(array, total(inputs) if hvd.rank() == 1 else mine(inputs))


@on_ranks
def test_out_may_overlap_the_input_in_any_way():
    rows = 60_000
    inputs = samples([rows, 2])
    for kind, options, expected in cases(inputs):
        length = rows if expected is None else len(expected)
        own_part = hvd.rank() * min(rows, length)
        for input_start, out_start in [(0, 0), (1, 0), (0, 1), (own_part, 0), (0, own_part)]:
            memory = np.zeros((rows * (2 * hvd.size()), 2), "float32")
            array, out = memory[input_start:][:rows], memory[out_start:][:length]
            array[:] = mine(inputs)
            result_of(kind, array, out, options)
            assert expected is None or np.array_equal(out, expected), (kind, input_start, out_start)


@on_ranks
def test_a_group_reads_all_inputs_before_it_writes_any_output():
    first, second = samples([6, 2]), [3 * array for array in samples([6, 2])]
    for (kind, options, one), (_, _, other) in zip(cases(first), cases(second)):
        if hasattr(hvd, f"grouped_{kind}"):
            memory = np.zeros((2, 6 * hvd.size(), 2), "float32")
            memory[:, :6] = mine(first), mine(second)
            out = list(memory[::-1, : len(one)])
            getattr(hvd, f"grouped_{kind}")(memory[:, :6], out=out, **options)
            assert_equal(np.array(out), np.array([one, other]))


@on_ranks
def test_rows_that_do_not_fit_fail_on_that_rank_alone_and_leave_out_untouched():
    inputs = samples([6, 2])
    for kind, options, expected in cases(inputs):
        if kind not in ("allgather", "reducescatter", "alltoall", "gather", "scatter"):
            continue
        for name in (kind, f"{kind}_async"):
            if hvd.rank() == 0:
                out = np.zeros((len(expected) + 1, 2), "float32")
                with pytest.raises(ValueError, match=f"the result has {len(expected)} rows"):
                    result_of(name, mine(inputs), out, options)
                assert not out.any()
            else:
                result = result_of(name, mine(inputs), None, options)
                assert expected is None or np.array_equal(result, expected)


@on_ranks
def test_uneven_rows_and_their_splits():
    rank, size = hvd.rank(), hvd.size()
    out = np.zeros(sum(range(size)), int)
    assert_equal(hvd.allgather(np.full(rank, rank), out=out), np.repeat(range(size), range(size)))
    output, received = hvd.alltoall(np.full(rank * size, -rank), [rank] * size, out=out)
    assert (output is out, received.tolist()) == (True, list(range(size)))
    own = np.zeros(rank, int)
    assert hvd.scatter(out if rank == 1 else None, 1, range(size), out=own) is own
    assert_equal(own, np.full(rank, -rank))


@on_ranks
def test_out_gets_the_decompressed_result():
    inputs = samples([6, 2], "float64")
    array = mine(inputs) + 2**-13
    for kind, options, expected in cases(inputs):
        for name in (kind, f"grouped_{kind}") if "reduce" in kind else ():
            if not hasattr(hvd, name):
                continue
            compressed = {**options, "compression": hvd.Compression.fp16}
            out = LAYOUTS["byte-swapped"](np.zeros_like(array if expected is None else expected))
            assert result_of(name, array, out, compressed) is (None if expected is None else out)
            np.testing.assert_array_equal(out, 0 if expected is None else expected)
    with pytest.raises(ValueError, match=r"out is float64 \[2, 6, 2\], but the result is float64 \[6, 2\]"):
        hvd.allreduce(array, compression=hvd.Compression.fp16, out=np.zeros((2, 6, 2)))


@on_ranks
def test_a_pending_output_stays_alive_and_cannot_be_resized():
    outputs = [np.zeros(hvd.size()), np.zeros(hvd.size())]
    handles = [hvd.allgather_async(1.0, out=outputs[0]), hvd.recv_async(outputs[1], hvd.rank())]
    with pytest.raises(hvd.HorovodTimeoutError):
        hvd.synchronize(handles[1], timeout=0)
    for out in outputs:
        with pytest.raises(ValueError, match="cannot resize"):
            out.resize(1000, refcheck=False)
    references = [*map(weakref.ref, outputs)]
    del outputs, out
    hvd.send(np.ones(hvd.size()), hvd.rank())
    for handle, reference in zip(handles, references):
        assert reference() is not None
        hvd.synchronize(handle)
        assert reference() is None


def repeated():
    return np.lib.stride_tricks.as_strided(np.zeros(1), [2], [0])


REFUSALS = [
    ("into this list. Pass an ndarray", lambda: hvd.allreduce([1.0], out=[0.0])),
    ("into this int. Pass an ndarray", lambda: hvd.recv(1)),
    ("into this NoneType", lambda: hvd.grouped_allgather([1], out=[None])),
    ("read-only", lambda: hvd.allgather(1.0, out=read_only(np.ones(2)))),
    ("read-only", lambda: hvd.recv_async(read_only(np.ones(2)))),
    ("read-only", lambda: hvd.reduce_(read_only(np.ones(2)), 1)),
    ("zero stride", lambda: hvd.recv(repeated())),
    ("zero stride", lambda: hvd.broadcast(np.ones(2), 0, out=repeated())),
    ("masked array", lambda: hvd.recv(np.ma.array([1.0]))),
    ("shape", lambda: hvd.allreduce(np.ones(2), out=np.ones(3))),
    ("shape", lambda: hvd.reduce(np.ones(2), 0, out=np.ones(3))),
    ("dtype", lambda: hvd.allgather(np.ones(2), out=np.ones(4, int))),
    ("out has 2 tensors, but the group has 1", lambda: hvd.grouped_allreduce([1], out=np.ones((2, 1)))),
    ("out has 0 tensors", lambda: hvd.grouped_allreduce([1], compression=hvd.Compression.fp16, out=[])),
    ("dest_rank is None", lambda: hvd.send(1, None)),
    ("global rank of a member", lambda: hvd.send(1, -1)),
    ("global rank of a member", lambda: hvd.recv(np.ones(1), hvd.size())),
    ("source_rank is -1.*None for any", lambda: hvd.recv(np.ones(1), -1)),
    ("tag", lambda: hvd.send(1, 1, tag=-1)),
    ("tag is 'a'", lambda: hvd.recv(np.ones(1), tag="a")),
    ("tag is 2147483648", lambda: hvd.send(1, 1, tag=2**31)),
    ("`root_rank`, but it is an op", lambda: hvd.reduce(1, hvd.Sum)),
    ("tensor is None", lambda: hvd.scatter(None, 1)),
    ("tensor is None", lambda: hvd.scatter(None, 0, out=np.ones(1))),
    ("scalar", lambda: hvd.scatter(1, 0)),
    ("splits is", lambda: hvd.scatter(np.ones(1), 0, [1] * hvd.size())),
    ("float64", lambda: hvd.allreduce(1.0, op=hvd.BitwiseAnd)),
    ("scal", lambda: hvd.reduce(1, 0, op=hvd.BitwiseOr, prescale_factor=2)),
]


@on_ranks
def test_a_local_mistake_is_refused_and_the_job_goes_on():
    for fragment, call in REFUSALS if hvd.rank() == 0 else []:
        with pytest.raises(ValueError, match=fragment):
            call()
    with pytest.raises(hvd.HorovodInternalError, match=r"(?i)adasum"):
        hvd.reduce(1.0, 0, op=hvd.Adasum)
    assert hvd.allreduce(1, op=hvd.Sum) == hvd.size()


@on_ranks
def test_after_a_timeout_the_call_is_pending_and_its_handle_valid():
    if hvd.rank() == 1:
        hvd.barrier()
    handle = hvd.alltoall_async(np.ones(hvd.size()), name="late")
    if hvd.rank() != 1:
        for timeout in (0, np.float32(0.01), datetime.timedelta(milliseconds=10)):
            with pytest.raises(TimeoutError, match="alltoall 'late': Timed out after ") as raised:
                hvd.synchronize(handle, timeout)
            assert isinstance(raised.value, hvd.HorovodInternalError)
        for timeout in (-1, math.nan, "1", True):
            with pytest.raises(ValueError, match="timeout is"):
                hvd.synchronize(handle, timeout)
        with pytest.raises(ValueError, match="still pending"):
            hvd.alltoall_async(np.ones(hvd.size()), name="late")
        hvd.barrier()
    assert_equal(hvd.synchronize(handle, timeout=math.inf)[1], np.ones(hvd.size(), int))
    assert hvd.synchronize(handle, timeout=0) is None
    with pytest.raises(hvd.HorovodInternalError, match="disagree"):
        hvd.synchronize(hvd.allreduce_async(np.ones(hvd.rank()), name="late"), timeout=20)


def be_alone():
    hvd.init()
    for layout in (np.copy, LAYOUTS["gaps"]):
        check_every_form(samples([30_000, 2]), layout, layout)
    handle = hvd.recv_async(np.zeros(1), tag=1)
    with pytest.raises(hvd.HorovodTimeoutError):
        hvd.synchronize(handle, timeout=0.01)
    with pytest.raises(hvd.HorovodInternalError, match="deadlock"):
        hvd.send(1, 0)
    print("finished")


def test_a_job_of_one_rank():
    finished = run_script(alone(), be_alone)
    assert (finished.exit_code, finished.output) == (0, "finished\n")
