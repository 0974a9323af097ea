"""The gradients of the collectives are Horovod's, also where those are not the true derivative."""

import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import all_ranks, assert_equal, last_rank, mine, my_rows, reduced, sample, samples


def leaf(*shape):
    return sample(hvd.rank(), shape, seed=7).requires_grad_()


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])
@on_ranks
def test_allreduce_reduces_the_gradient_with_the_same_op_and_factors(op):
    tensor, incoming = leaf(4, 3), samples([4, 3])
    hvd.allreduce(tensor, op=op, prescale_factor=0.5, postscale_factor=8.0).backward(mine(incoming))
    assert_equal(tensor.grad, reduced(incoming, op, 0.5, 8.0))


@on_ranks
def test_an_expanded_gradient_comes_through_a_named_allreduce():
    tensor = leaf(4, 3)
    hvd.allreduce(tensor, name="activations", op=hvd.Sum).sum().backward()
    assert_equal(tensor.grad, torch.full([4, 3], float(hvd.size())))


@on_ranks
def test_a_compressed_allreduce_has_a_gradient():
    tensor, incoming = leaf(5), samples([5])
    hvd.allreduce(tensor, compression=hvd.Compression.fp16, op=hvd.Sum).backward(mine(incoming))
    assert_equal(tensor.grad, reduced(incoming, hvd.Sum))


@on_ranks
def test_allgather_gives_my_rows_of_the_average():
    rows = [2 * rank for rank in all_ranks()]
    tensor, incoming = leaf(rows[hvd.rank()], 3), samples([sum(rows), 3])
    hvd.allgather(tensor).backward(mine(incoming))
    assert_equal(tensor.grad, reduced(incoming, hvd.Average).split(rows)[hvd.rank()])


@on_ranks
def test_allgather_gives_my_rows_of_the_sum_if_asked():
    rows = [2 * rank for rank in all_ranks()]
    tensor, incoming = leaf(rows[hvd.rank()], 3), samples([sum(rows), 3])
    hvd.allgather(tensor, gradient_op=hvd.Sum).backward(mine(incoming))
    assert_equal(tensor.grad, reduced(incoming, hvd.Sum).split(rows)[hvd.rank()])
    for op in (hvd.Max, torch.distributed.ReduceOp.MAX):
        with pytest.raises(ValueError, match=r"hvd\.Average or hvd\.Sum"):
            hvd.allgather(tensor, gradient_op=op)


@on_ranks
def test_broadcast_gives_the_average_to_the_root_and_zeros_to_the_others():
    tensor, incoming = leaf(4, 3), samples([4, 3])
    hvd.broadcast(tensor, last_rank()).backward(mine(incoming))
    expected = reduced(incoming, hvd.Average) if hvd.rank() == last_rank() else torch.zeros(4, 3)
    assert_equal(tensor.grad, expected)


@on_ranks
def test_alltoall_sends_the_gradient_back():
    # Each target weighs what it gets by its own number, so a row's gradient tells where the row went.
    splits = [1 + hvd.rank() + 2 * target for target in all_ranks()]
    tensor = leaf(sum(splits))
    output, _received = hvd.alltoall(tensor, splits)
    (output * (hvd.rank() + 1)).sum().backward()
    assert tensor.grad.tolist() == [target + 1 for target in all_ranks() for _ in range(splits[target])]


@on_ranks
def test_alltoall_without_splits_sends_the_gradient_back():
    tensor = leaf(2 * hvd.size())
    (hvd.alltoall(tensor) * (hvd.rank() + 1)).sum().backward()
    assert tensor.grad.tolist() == [target + 1 for target in all_ranks() for _ in range(2)]


@on_ranks
def test_rows_that_alltoall_did_not_send_get_a_zero_gradient():
    tensor = leaf(hvd.size() + 2)
    hvd.alltoall(tensor, [1] * hvd.size())[0].sum().backward()
    assert tensor.grad.tolist() == [1] * hvd.size() + [0, 0]


@on_ranks
def test_reducescatter_gathers_the_gradient_and_leaves_the_incoming_one_alone():
    whole = sample(0, [7, 3])
    for op, multiplier in [(hvd.Sum, hvd.size()), (hvd.Average, 1)]:
        tensor, incoming = leaf(7, 3), my_rows(whole).clone()
        hvd.reducescatter(tensor, op=op, prescale_factor=0.5, postscale_factor=8.0).backward(incoming)
        assert_equal(tensor.grad, whole * 4 * multiplier, f"op {op}")
        assert_equal(incoming, my_rows(whole), "incoming")


@pytest.mark.parametrize("kind", ["allreduce", "allgather", "reducescatter"])
@pytest.mark.parametrize("passes", ["one backward", "a backward for each output"])
@on_ranks
def test_a_group_has_the_gradients_of_its_tensors(kind, passes):
    options = {} if kind == "allgather" else {"op": hvd.Sum, "prescale_factor": 0.5, "postscale_factor": 8.0}
    shapes = [[5, 2], [7], [4, 1, 3]]
    grouped, single = [leaf(*shape) for shape in shapes], [leaf(*shape) for shape in shapes]
    outputs = getattr(hvd, f"grouped_{kind}")(grouped, **options)
    incoming = [sample(hvd.rank(), output.shape) for output in outputs]
    if passes == "one backward":
        torch.autograd.backward(outputs, incoming)
    else:
        for output, gradient in zip(outputs, incoming):
            output.backward(gradient)

    for actual, expected, gradient in zip(grouped, single, incoming):
        getattr(hvd, kind)(expected, **options).backward(gradient)
        assert_equal(actual.grad, expected.grad)


@on_ranks
def test_gradients_stay_within_a_process_set():
    members = all_ranks()[1:]
    subset = hvd.add_process_set(members)
    if not subset.included():
        return
    tensors, incoming = [leaf(len(members)) for _ in range(4)], samples([len(members)])
    average = reduced(incoming[1:], hvd.Average)

    hvd.allreduce(tensors[0], process_set=subset).backward(mine(incoming))
    assert_equal(tensors[0].grad, average, "allreduce")
    hvd.broadcast(tensors[1], 1, process_set=subset).backward(mine(incoming))
    assert_equal(tensors[1].grad, average * (hvd.rank() == 1), "broadcast")
    hvd.allgather(tensors[2][:1], process_set=subset).backward(mine(incoming))
    assert_equal(tensors[2].grad[0], average[subset.rank()], "allgather")
    hvd.reducescatter(tensors[3], op=hvd.Sum, process_set=subset).sum().backward()
    assert tensors[3].grad.tolist() == [len(members)] * len(members)


@on_ranks
def test_async_forms_have_no_gradient():
    tensor = leaf(hvd.size())
    handles = [
        hvd.allreduce_async(tensor),
        hvd.allgather_async(tensor),
        hvd.broadcast_async(tensor, 0),
        hvd.reducescatter_async(tensor),
    ]
    assert [hvd.synchronize(handle).requires_grad for handle in handles] == [False] * 4


@on_ranks
def test_in_place_forms_take_a_parameter():
    inputs = samples([4, 3])
    for parameter in (torch.nn.Parameter(mine(inputs)), torch.nn.Parameter(mine(inputs).repeat(1, 2)[:, :3])):
        hvd.allreduce_(parameter, op=hvd.Sum)
        assert_equal(parameter, reduced(inputs, hvd.Sum))
        assert parameter.is_leaf
        assert parameter.requires_grad


@on_ranks
def test_autograd_notices_that_an_in_place_form_overwrote_a_saved_tensor():
    writers = {
        "allreduce_": hvd.allreduce_,
        "allreduce_async_": lambda tensor: hvd.synchronize(hvd.allreduce_async_(tensor)),
        "grouped_allreduce_": lambda tensor: hvd.grouped_allreduce_([tensor]),
        "grouped_allreduce_async_": lambda tensor: hvd.synchronize(hvd.grouped_allreduce_async_([tensor])),
        "broadcast_": lambda tensor: hvd.broadcast_(tensor, 0),
        "broadcast_async_": lambda tensor: hvd.synchronize(hvd.broadcast_async_(tensor, 0)),
    }
    for form, write in writers.items():
        saved = torch.ones(3)
        loss, version = (leaf(3) * saved).sum(), saved._version
        write(saved)
        assert saved._version > version, form
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@on_ranks
def test_out_of_place_forms_keep_the_version():
    tensor = torch.ones(hvd.size())
    for collective in (hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter):
        collective(tensor)
    hvd.broadcast(tensor, 0)
    assert tensor._version == 0


@on_ranks
def test_collectives_work_in_inference_mode():
    inputs = samples([4])
    with torch.inference_mode():
        assert_equal(hvd.allreduce(mine(inputs), op=hvd.Sum), reduced(inputs, hvd.Sum))
        assert_equal(hvd.allreduce_(mine(inputs), op=hvd.Sum), reduced(inputs, hvd.Sum))
        assert_equal(hvd.broadcast_(mine(inputs), 1), inputs[1])
