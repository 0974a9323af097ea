"""Requests on which ranks disagree, and requests that one rank can tell are wrong."""

import re

import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import (
    assert_all_equal,
    assert_equal,
    assert_runtime_works,
    last_rank,
    mine,
    reduced,
    samples,
)

pytestmark = pytest.mark.every_backend

NAME = "encoder.weight"

COLLECTIVES = {
    "allreduce": lambda tensor: hvd.allreduce(tensor, name=NAME),
    "allgather": lambda tensor: hvd.allgather(tensor, NAME),
    "broadcast": lambda tensor: hvd.broadcast(tensor, 0, NAME),
    "alltoall": lambda tensor: hvd.alltoall(tensor, [0] * hvd.size(), NAME),
    "reducescatter": lambda tensor: hvd.reducescatter(tensor, NAME),
}
with_every_kind = pytest.mark.parametrize("kind", COLLECTIVES)


def on_rank_0(value, elsewhere):
    return value if hvd.rank() == 0 else elsewhere


def shown(kind, rows, *rest):
    """A shape as an error shows it: with a star where ranks may differ."""
    sizes = ["*" if kind in ("allgather", "alltoall") else rows, *rest]
    return re.escape(f"[{', '.join(map(str, sizes))}]")


def check_disagreement(call, fragment, rank_0_said, others_said):
    """All ranks get the same text, which tells who said what, and can go on."""
    with pytest.raises(hvd.HorovodInternalError, match=fragment) as raised:
        call()
    message = str(raised.value)
    others = "rank 1" if hvd.size() == 2 else f"ranks 1-{last_rank()}"
    assert NAME in message
    assert re.search(rf"rank 0: +{rank_0_said}", message), message
    assert re.search(rf"{others}: +{others_said}", message), message
    assert hvd.allgather_object(message) == [message] * hvd.size()
    assert_runtime_works()


def test_internal_errors_are_runtime_errors():
    assert issubclass(hvd.HorovodInternalError, RuntimeError)


@with_every_kind
@on_ranks
def test_shapes_differ_though_their_element_counts_match(kind):
    tensor = torch.ones(on_rank_0([2, 3], [3, 2]))
    fragment = f"Mismatched {kind.upper()} tensor shapes"
    check_disagreement(lambda: COLLECTIVES[kind](tensor), fragment, shown(kind, 2, 3), shown(kind, 3, 2))


@with_every_kind
@on_ranks
def test_numbers_of_dimensions_differ(kind):
    tensor = torch.ones(on_rank_0([6], [6, 1]))
    fragment = f"Mismatched {kind.upper()} tensor shapes"
    check_disagreement(lambda: COLLECTIVES[kind](tensor), fragment, shown(kind, 6), shown(kind, 6, 1))


@pytest.mark.parametrize("kind", ["allreduce", "broadcast", "reducescatter"])
@on_ranks
def test_one_rank_has_no_rows(kind):
    tensor = torch.ones(on_rank_0(0, 4))
    check_disagreement(lambda: COLLECTIVES[kind](tensor), "tensor shapes", r"\[0\]", r"\[4\]")


@with_every_kind
@on_ranks
def test_dtypes_of_one_size_differ(kind):
    tensor = torch.ones(6, dtype=on_rank_0(torch.int32, torch.float32))
    check_disagreement(lambda: COLLECTIVES[kind](tensor), "Mismatched data types", ".*int32", ".*float32")


@pytest.mark.parametrize("collective", [hvd.allreduce, hvd.reducescatter], ids=["allreduce", "reducescatter"])
@on_ranks
def test_ops_differ(collective):
    def call():
        collective(torch.ones(6), name=NAME, op=on_rank_0(hvd.Sum, hvd.Average))

    check_disagreement(call, "Mismatched reduction operation", "(?i:sum)", "(?i:average)")


@pytest.mark.parametrize("factor", ["prescale_factor", "postscale_factor"])
@on_ranks
def test_factors_differ(factor):
    def call():
        hvd.allreduce(torch.ones(6), name=NAME, **{factor: on_rank_0(0.5, 0.25)})

    check_disagreement(call, "Mismatched prescale", r".*0\.5", r".*0\.25")


@on_ranks
def test_roots_differ():
    check_disagreement(
        lambda: hvd.broadcast(torch.ones(6), on_rank_0(1, 0), NAME), "root ranks", ".*1", ".*0"
    )


@on_ranks
def test_one_tensor_of_a_group_differs():
    tensors = [torch.ones(4), torch.ones(on_rank_0([2, 3], [3, 2])), torch.ones(5)]
    check_disagreement(
        lambda: hvd.grouped_allreduce(tensors, name=NAME), "tensor shapes", r".*\[2, 3\]", r".*\[3, 2\]"
    )


@on_ranks
def test_one_rank_changes_a_request_that_all_ranks_know():
    inputs = samples([3, 2])
    for _ in range(2):
        for _ in range(3):
            assert_equal(hvd.allreduce(mine(inputs), name=NAME), reduced(inputs, hvd.Average))
        tensor = torch.ones(on_rank_0([2, 3], [3, 2]))
        check_disagreement(
            lambda tensor=tensor: hvd.allreduce(tensor, name=NAME), "tensor shapes", r"\[2, 3\]", r"\[3, 2\]"
        )


@on_ranks
def test_a_mismatch_comes_from_synchronize_and_spares_other_requests():
    inputs, bad = samples([4]), torch.full([on_rank_0(4, 5)], float(hvd.rank()))
    before, failing, after = (hvd.allreduce_async_(tensor) for tensor in (mine(inputs), bad, mine(inputs)))
    assert_equal(hvd.synchronize(after), reduced(inputs, hvd.Average))
    with pytest.raises(hvd.HorovodInternalError, match="Mismatched ALLREDUCE tensor shapes"):
        hvd.synchronize(failing)
    assert_equal(hvd.synchronize(before), reduced(inputs, hvd.Average))
    assert_equal(bad, torch.full_like(bad, hvd.rank()), "the refused tensor")


@on_ranks
def test_reducescatter_only_sums_and_averages():
    for op in (hvd.Min, hvd.Max, hvd.Product):
        with pytest.raises(hvd.HorovodInternalError, match="only supports AVERAGE and SUM"):
            hvd.reducescatter(torch.ones(6), op=op)
        with pytest.raises(hvd.HorovodInternalError, match="only supports AVERAGE and SUM"):
            hvd.grouped_reducescatter([torch.ones(6)], op=op)
    assert_runtime_works()


@on_ranks
def test_float8_cannot_be_reduced():
    with pytest.raises((ValueError, hvd.HorovodInternalError), match="float8"):
        hvd.allreduce(torch.ones(4).to(torch.float8_e4m3fn))
    assert_runtime_works()


def alltoall_with(splits):
    return hvd.alltoall_async(torch.ones(2 * hvd.size()), splits)


REFUSED_AT_SUBMIT = {
    "op and average": ("average", lambda: hvd.allreduce_async(torch.ones(1), average=True, op=hvd.Sum)),
    "unknown op": ("op", lambda: hvd.allreduce_async(torch.ones(1), op=17)),
    "root too high": ("invalid root rank", lambda: hvd.broadcast_async(torch.ones(1), hvd.size())),
    "root negative": ("invalid root rank", lambda: hvd.broadcast_async_(torch.ones(1), -1)),
    "scalar": ("scalar", lambda: hvd.reducescatter_async(torch.tensor(1.0))),
    "scalar in a group": (
        "scalar",
        lambda: hvd.grouped_reducescatter_async([torch.ones(6), torch.tensor(1.0)]),
    ),
    "int64 splits": ("splits", lambda: alltoall_with(torch.ones(hvd.size(), dtype=torch.int64))),
    "float splits": ("splits", lambda: alltoall_with(torch.ones(hvd.size()))),
    "2-D splits": ("splits", lambda: alltoall_with(torch.ones(hvd.size(), 1, dtype=torch.int32))),
    "too many splits": ("splits", lambda: alltoall_with([1] * (hvd.size() + 1))),
    "too few splits": ("splits", lambda: alltoall_with([1] * (hvd.size() - 1))),
    "splits too large": ("splits", lambda: alltoall_with([3] * hvd.size())),
    "negative splits": ("splits", lambda: alltoall_with([-1] + [1] * (hvd.size() - 1))),
    "rows not divisible": ("splits", lambda: hvd.alltoall_async(torch.ones(hvd.size() + 1))),
}


@pytest.mark.parametrize("mistake", REFUSED_AT_SUBMIT)
@on_ranks
def test_a_local_mistake_is_refused_and_leaves_unnamed_requests_in_step(mistake):
    fragment, submit = REFUSED_AT_SUBMIT[mistake]
    if hvd.rank() == 0:
        with pytest.raises(ValueError, match=fragment):
            submit()
    ones = torch.ones(hvd.size())
    assert_equal(hvd.allreduce(ones), ones)
    assert_equal(hvd.broadcast(ones, 0), ones)
    assert_equal(hvd.alltoall(ones), ones)
    assert_equal(hvd.reducescatter(ones), ones[:1])
    assert_all_equal(hvd.grouped_reducescatter([ones]), [ones[:1]])
