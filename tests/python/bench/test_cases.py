"""The checker, against collectives that torch computes in one process."""

import functools

import pytest
import torch

from hvdcpp._bench import flags
from hvdcpp._bench.cases import Case

CPU = torch.device("cpu")


def inputs_of(case):
    return [case.input_of(rank, 1, CPU) for rank in range(case.ranks)]


@pytest.mark.parametrize("datatype", flags.DATATYPES)
@pytest.mark.parametrize(("op", "combine"), [("sum", torch.add), ("prod", torch.mul), ("max", torch.maximum)])
def test_a_reduction_in_the_narrowest_arithmetic_is_exact_on_many_ranks(datatype, op, combine):
    case = Case("allreduce", 500, datatype, op, None, ranks=50)
    assert case.count_wrong(functools.reduce(combine, inputs_of(case)), 0, 1) == 0


@pytest.mark.parametrize("op", ["sum", "avg"])
def test_each_wrong_element_is_counted(op):
    case = Case("allreduce", 20_000, "float", op, None, ranks=3)
    result = sum(inputs_of(case)) / (3 if op == "avg" else 1)
    assert case.count_wrong(result, 0, 1) == 0
    result[[0, 9_000]] += 0.01
    result[-1] = torch.nan
    assert case.count_wrong(result, 0, 1) == 3
    assert case.count_wrong(result[1:], 0, 1) == case.count


def test_misplaced_and_stale_data_is_wrong():
    case = Case("alltoall", 16_384, "int32", None, None, ranks=2)
    parts = [source.chunk(2)[1] for source in inputs_of(case)]
    assert case.count_wrong(torch.cat(parts), rank=1, seed=1) == 0
    for result, rank, seed in [(parts, 0, 1), (parts, 1, 2), (parts[::-1], 1, 1)]:
        assert case.count_wrong(torch.cat(result), rank, seed) > 30_000


def test_sendrecv_must_bring_the_data_of_the_previous_rank():
    case = Case("sendrecv", 1000, "float", None, None, ranks=3)
    assert [case.count_wrong(source, 0, 1) == 0 for source in inputs_of(case)] == [False, False, True]
