"""Tensors that share memory, in one group or in separate pending requests."""

import contextlib
import warnings

import pytest
import torch

import hvdcpp.torch as hvd
from support.devices import KIND
from support.job import on_ranks
from support.tensors import all_ranks, assert_all_equal, assert_equal, concatenated, mine, reduced, samples

# Below and above the size up to which a backend reads everything before it writes.
LENGTHS = [12, 300_000]
OVERLAP = "overlaps that of an earlier"


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


VIEWS = {
    "the same": lambda block: [block, block.detach(), block],
    "partly": lambda block: [block[: 2 * len(block) // 3], block[1:]],
    "one within another": lambda block: [block[3:7], block, block[-2:]],
    "transposed": lambda block: [block.view(4, -1), block.view(4, -1).t()],
    "with gaps": lambda block: [block[::2], block, block[::3]],
    "another dtype": lambda block: [block, torch.view_as_complex(block.view(-1, 2))],
}


@pytest.mark.every_backend
@on_ranks
def test_memory_that_comes_twice_in_a_group_is_reduced_once():
    for length in LENGTHS:
        inputs = samples([length])
        for case, views_of in VIEWS.items():
            block = mine(inputs)
            with no_warning():
                hvd.grouped_allreduce_(views_of(block), op=hvd.Sum, prescale_factor=2)
            assert_equal(block, reduced(inputs, hvd.Sum, prescale=2), case)


@pytest.mark.every_backend
@on_ranks
def test_ranks_may_differ_in_what_overlaps():
    for length in LENGTHS:
        inputs = samples([length])
        views = VIEWS["partly"](mine(inputs))
        tensors = views if hvd.rank() == 0 else [view.clone() for view in views]
        with no_warning():
            hvd.synchronize(hvd.grouped_allreduce_async_(tensors, op=hvd.Sum))
        assert_all_equal(tensors, VIEWS["partly"](reduced(inputs, hvd.Sum)))


@pytest.mark.skipif(KIND != "cpu", reason="results on a GPU are not read back")
@on_ranks
def test_a_rank_is_told_when_its_memory_cannot_hold_both_results():
    first = torch.ones(3)
    second = first if hvd.rank() == 0 else torch.full([3], 5.0)
    with pytest.warns(RuntimeWarning, match="results differ") if hvd.rank() == 0 else no_warning():
        hvd.grouped_allreduce_([first, second], op=hvd.Sum)
    assert second.tolist() == [1 + 5 * (hvd.size() - 1)] * 3

    module = torch.nn.Linear(3, 3)
    tensors = [module.weight, module.weight.detach() + 1 if hvd.rank() == 0 else module.weight.detach()]
    with no_warning() if hvd.rank() == 0 else pytest.warns(RuntimeWarning, match="tie the same tensors"):
        hvd.broadcast_parameters(tensors, 0)


@pytest.mark.parametrize("environment", [{}, {"HOROVOD_FUSION_THRESHOLD": "0"}], ids=["fusion", "no-fusion"])
@on_ranks
def test_separate_requests_reduce_shared_memory_once_and_warn():
    for length in LENGTHS:
        inputs = samples([length])
        for case in ("the same", "partly", "one within another", "transposed"):
            block = mine(inputs)
            handles = [hvd.allreduce_async_(view, op=hvd.Sum) for view in VIEWS[case](block)]
            with pytest.warns(RuntimeWarning, match=OVERLAP):
                list(map(hvd.synchronize, handles))
            assert_equal(block, reduced(inputs, hvd.Sum), case)


@on_ranks
def test_reading_what_a_pending_request_writes_warns_and_so_does_the_reverse():
    tensor = torch.ones(LENGTHS[1])
    handle = hvd.allreduce_async_(tensor, name="weight")
    with pytest.warns(RuntimeWarning, match=f"allgather: its memory {OVERLAP} allreduce 'weight'"):
        hvd.allgather(tensor[:2])
    hvd.synchronize(handle)

    handle = hvd.allgather_async(tensor)
    with pytest.warns(RuntimeWarning, match=f"broadcast: its memory {OVERLAP} allgather"):
        hvd.broadcast_(tensor[5:9], 0)
    hvd.synchronize(handle)


@on_ranks
def test_new_values_are_reduced_after_a_wait_that_implies_the_earlier_result():
    tensor = torch.ones(4)
    forgotten = hvd.allreduce_async_(tensor, op=hvd.Sum)
    hvd.allreduce(torch.ones(1), op=hvd.Max)
    hvd.barrier()
    tensor.fill_(10)
    with pytest.warns(RuntimeWarning, match=OVERLAP):
        assert hvd.allreduce_(tensor, op=hvd.Sum).tolist() == [10 * hvd.size()] * 4
    hvd.synchronize(forgotten)


@pytest.mark.skipif(KIND != "cpu", reason="only inputs in host memory are copied")
@on_ranks
def test_a_small_input_is_read_when_it_is_submitted():
    inputs = samples([5, 2])
    tensor = mine(inputs)
    with no_warning():
        handles = [hvd.allgather_async(tensor[:, 1]), hvd.allreduce_async_(tensor, op=hvd.Sum)]
        results = [hvd.synchronize(handle) for handle in handles]
    assert_all_equal(results, [concatenated(inputs)[:, 1], reduced(inputs, hvd.Sum)])


@on_ranks
def test_requests_that_cannot_disturb_each_other_give_no_warning():
    inputs = samples([20_000, 4])
    total, root = reduced(inputs, hvd.Sum), all_ranks()[-1]
    by_columns, by_rows, tied, read = (mine(inputs) for _ in range(4))
    with no_warning():
        for _ in range(2):
            handles = [hvd.allreduce_async(read, op=hvd.Sum) for _ in range(2)]
            handles += [hvd.broadcast_async_(tied, root) for _ in range(2)]
            handles += [hvd.allreduce_async_(part, op=hvd.Sum) for part in by_columns.copy_(read).unbind(1)]
            handles += [hvd.allreduce_async_(part, op=hvd.Sum) for part in by_rows.copy_(read).chunk(3)]
            results = [hvd.synchronize(handle) for handle in handles]
    assert_all_equal([*results[:2], by_columns, by_rows, tied], [*[total] * 4, inputs[root]])
