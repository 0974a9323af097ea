"""Reduce, gather and scatter, and the bitwise ops."""

import functools
import json
import warnings

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from support.arrays import assert_equal, mine, samples, total
from support.job import on_ranks

pytestmark = pytest.mark.every_backend

BITWISE = {hvd.BitwiseAnd: np.bitwise_and, hvd.BitwiseOr: np.bitwise_or, hvd.BitwiseXor: np.bitwise_xor}


def assert_on_root(root, result, expected):
    if hvd.rank() == root:
        assert_equal(result, expected)
    else:
        assert result is None


@on_ranks
def test_reduce_writes_on_the_root_alone():
    for root in range(hvd.size()):
        for shape in ([], [0, 2], [5, 3], [700_001]):
            inputs = samples(shape)
            array = mine(inputs)
            assert_on_root(root, hvd.reduce(array, root, op=hvd.Sum), total(inputs))
            assert_equal(array, mine(inputs))
            assert hvd.reduce_(array, root, op=hvd.Sum) is array
            assert_equal(array, total(inputs) if hvd.rank() == root else mine(inputs))


@on_ranks
def test_reduce_gives_what_allreduce_gives():
    for dtype in ("bool", "uint8", "int64", "float16", "float64"):
        array = mine(samples([9], dtype))
        for op in (hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product):
            for factors in ({}, {"prescale_factor": 0.5, "postscale_factor": 4}):
                assert_on_root(
                    1, hvd.reduce(array, 1, op=op, **factors), hvd.allreduce(array, op=op, **factors)
                )


@on_ranks
def test_pending_reduces_to_different_roots_may_read_the_same_array():
    inputs = samples([30_000])
    array = mine(inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        handles = [hvd.reduce_async(array, root, op=hvd.Sum) for root in range(hvd.size())]
        for root, handle in enumerate(handles):
            assert_on_root(root, hvd.synchronize(handle), total(inputs))


@on_ranks
def test_scatter_undoes_a_gather_of_any_numbers_of_rows():
    for root, unit in [(0, 1), (1, 0), (hvd.size() - 1, 100_001)]:
        rows = [unit * rank for rank in range(hvd.size())]
        parts = [np.arange(2 * count, dtype="int32").reshape(-1, 2) + count for count in rows]
        gathered = hvd.gather(mine(parts), root)
        assert_equal(gathered, np.concatenate(parts) if hvd.rank() == root else parts[0])
        assert_equal(hvd.scatter(gathered, root, rows if hvd.rank() == root else None), mine(parts))


@on_ranks
def test_scatter_divides_rows_as_reducescatter_does_and_ignores_what_the_others_pass():
    rank, size = hvd.rank(), hvd.size()
    rows = np.arange(2 * size + 1) if rank == 1 else np.full(5 * size, -1)
    assert hvd.scatter(rows, 1).tolist() == ([0, 1, 2] if rank == 0 else [2 * rank + 1, 2 * rank + 2])
    assert hvd.scatter(rows, 1, [1] * size if rank == 1 else [99]).tolist() == [rank]


@on_ranks
def test_named_calls_match_in_any_order():
    rank, size = hvd.rank(), hvd.size()
    starts = {
        "reduce": lambda: hvd.reduce_async_(np.array([rank]), 2, "a", hvd.Max),
        "gather": lambda: hvd.gather_async(rank, 2, "b"),
        "scatter": lambda: hvd.scatter_async(np.arange(size), 2, name="c"),
    }
    handles = {kind: starts[kind]() for kind in np.roll(list(starts), rank)}
    assert {kind: hvd.synchronize(handle).tolist() for kind, handle in handles.items()} == {
        "reduce": [size - 1 if rank == 2 else rank],
        "gather": list(range(size)) if rank == 2 else [],
        "scatter": [rank],
    }


@on_ranks
def test_the_root_of_a_process_set_is_a_global_rank():
    others = hvd.add_process_set(range(1, hvd.size()))
    if not others.included():
        return
    assert_on_root(1, hvd.reduce(hvd.rank(), 1, op=hvd.Sum, process_set=others), np.array(sum(others.ranks)))
    assert hvd.gather(hvd.rank(), 2, process_set=others).tolist() == (others.ranks if hvd.rank() == 2 else [])
    assert hvd.scatter(others.ranks, 2, process_set=others).tolist() == [hvd.rank()]
    for call in (hvd.reduce, hvd.gather, hvd.scatter):
        with pytest.raises(ValueError, match="invalid root rank 0"):
            call(others.ranks, 0, process_set=others)


@on_ranks
def test_ranks_that_disagree_all_get_the_error_and_go_on():
    odd, size = int(hvd.rank() == 2), hvd.size()
    for call in (hvd.reduce, hvd.gather, hvd.scatter):
        for subject, array, root in [
            ("root", np.ones(size), odd),
            ("shape", np.ones((size, 1 + odd)), 0),
            ("dtype", np.ones(size, "fd"[odd]), 0),
        ]:
            with pytest.raises(hvd.HorovodInternalError, match=f"ranks disagree on the {subject}"):
                call(array, root)
    with pytest.raises(hvd.HorovodInternalError, match="ranks disagree on the op"):
        hvd.reduce(1, 0, op=[hvd.BitwiseOr, hvd.BitwiseXor][odd])
    with pytest.raises(hvd.HorovodInternalError, match="ranks disagree on the kind"):
        [hvd.gather, hvd.scatter][odd](np.ones(size), 0)


@on_ranks
def test_a_rank_in_join_serves_none_of_them():
    for call in (hvd.reduce, hvd.gather, hvd.scatter) if hvd.rank() != 2 else ():
        with pytest.raises(hvd.HorovodInternalError, match="not supported with Join"):
            call(np.ones(hvd.size()), 0)
    hvd.join()


@on_ranks
def test_bitwise_ops_on_every_integer_dtype():
    bits = np.random.default_rng(0).integers(0, 256, (hvd.size(), 8 * 1001), "uint8")
    for inputs in [bits > 99, *(bits.view(code) for code in "bhilBHIL")]:
        for op, combine in BITWISE.items():
            expected = functools.reduce(combine, inputs)
            assert_equal(hvd.allreduce(mine(inputs), op=op), expected)
            assert_on_root(2, hvd.reduce(mine(inputs), 2, op=op), expected)


@on_ranks
def test_a_rank_in_join_changes_no_bit():
    numbers = [~(1 << rank) for rank in range(1, hvd.size())]
    for op, combine in BITWISE.items() if hvd.rank() != 0 else ():
        number, flag = hvd.grouped_allreduce([~(1 << hvd.rank()), True], op=op)
        assert number == functools.reduce(combine, numbers)
        assert flag == functools.reduce(combine, [True] * len(numbers))
    hvd.join()


@on_ranks
def test_each_has_its_slices_in_the_timeline(tmp_path):
    path = tmp_path / "trace.json"
    hvd.start_timeline(path)
    hvd.barrier()
    for call in (hvd.reduce, hvd.gather, hvd.scatter):
        call(np.ones(hvd.size()), 1)
    hvd.barrier()
    hvd.stop_timeline()
    if hvd.rank() == 0:
        slices = {(event["pid"], event["name"]) for event in json.loads(path.read_text())}
        assert slices >= {
            (rank, kind) for rank in range(hvd.size()) for kind in ("REDUCE", "GATHER", "SCATTER")
        }
