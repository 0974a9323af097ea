"""The same calls on a group of ours and on one of Gloo's leave the same values and version counters."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

from support.devices import DEVICE
from support.distributed import in_world


def numbers(*shape, dtype=torch.float32):
    """Small whole numbers that differ among the ranks, so that every order of summing is exact."""
    values = torch.randint(-3, 4, shape, device="cpu").to(torch.get_default_device())
    if dtype.is_complex:
        return torch.complex(values.float(), values.flip(0).float()).to(dtype)
    return values > 0 if dtype == torch.bool else values.to(dtype)


def for_each_rank(*shape, dtype):
    return [numbers(*shape, dtype=dtype) for _ in range(dist.get_world_size())]


def last_rank():
    return dist.get_world_size() - 1


# Each of these makes one call, and returns its Work and all its tensors.


def all_reduce(dtype, **options):
    tensor = numbers(3, 5, dtype=dtype)
    return dist.all_reduce(tensor, **options), [tensor]


def all_reduce_coalesced(dtype, **options):
    tensors = [numbers(4, dtype=dtype), numbers(2, 3, dtype=dtype)]
    return dist.all_reduce_coalesced(tensors, **options), tensors


def reduce(dtype, **options):
    tensor = numbers(7, dtype=dtype)
    # Gloo leaves partial sums on the other ranks.
    return dist.reduce(tensor, last_rank(), **options), [tensor] * (dist.get_rank() == last_rank())


def broadcast(dtype, **options):
    tensor = numbers(2, 3, dtype=dtype)
    return dist.broadcast(tensor, last_rank(), **options), [tensor]


def all_gather(dtype, **options):
    parts, tensor = for_each_rank(2, 3, dtype=dtype), numbers(2, 3, dtype=dtype)
    return dist.all_gather(parts, tensor, **options), [*parts, tensor]


def all_gather_coalesced(dtype, **options):
    inputs = [numbers(4, dtype=dtype), numbers(2, 3, dtype=dtype)]
    outputs = [[torch.zeros_like(tensor) for tensor in inputs] for _ in range(dist.get_world_size())]
    return dist.all_gather_coalesced(outputs, inputs, **options), [*itertools.chain(*outputs), *inputs]


def all_gather_into_tensor(dtype, **options):
    whole, tensor = numbers(2 * dist.get_world_size(), 3, dtype=dtype), numbers(2, 3, dtype=dtype)
    return dist.all_gather_into_tensor(whole, tensor, **options), [whole, tensor]


def reduce_scatter_tensor(dtype, **options):
    whole, tensor = numbers(2 * dist.get_world_size(), 3, dtype=dtype), numbers(2, 3, dtype=dtype)
    return dist.reduce_scatter_tensor(tensor, whole, **options), [whole, tensor]


def gather(dtype, **options):
    parts, tensor = for_each_rank(5, dtype=dtype), numbers(5, dtype=dtype)
    given = parts if dist.get_rank() == last_rank() else None
    return dist.gather(tensor, given, last_rank(), **options), [*parts, tensor]


def scatter(dtype, **options):
    parts, tensor = for_each_rank(5, dtype=dtype), numbers(5, dtype=dtype)
    given = parts if dist.get_rank() == last_rank() else None
    return dist.scatter(tensor, given, last_rank(), **options), [*parts, tensor]


def all_to_all_single(dtype, **options):
    output, tensor = (numbers(2 * dist.get_world_size(), 3, dtype=dtype) for _ in range(2))
    return dist.all_to_all_single(output, tensor, **options), [output, tensor]


def all_to_all_uneven(dtype, **options):
    rank, size = dist.get_rank(), dist.get_world_size()
    sent, received = [2 * rank + to for to in range(size)], [2 * source + rank for source in range(size)]
    output, tensor = numbers(sum(received), 3, dtype=dtype), numbers(sum(sent), 3, dtype=dtype)
    return dist.all_to_all_single(output, tensor, received, sent, **options), [output, tensor]


def sparse_all_reduce(dtype, **options):
    entries = 3 * dist.get_rank()  # Rank 0 has none, and the others may have duplicates.
    tensor = torch.sparse_coo_tensor(
        numbers(1, entries, dtype=torch.int64).abs(), numbers(entries, 2, dtype=dtype), (4, 2)
    )
    return dist.all_reduce(tensor, **options), [tensor]


MOVES = [
    broadcast,
    all_gather,
    all_gather_coalesced,
    all_gather_into_tensor,
    gather,
    scatter,
    all_to_all_single,
    all_to_all_uneven,
]


def on_gloo(results, *arguments):
    """Gloo lacks many calls for CUDA tensors, so its side always has CPU tensors."""
    with torch.device("cpu"):
        return results(dist.new_group(backend="gloo"), *arguments)


def compare(gloo, call, dtype, **options):
    outcomes = []
    for group, async_op in [(gloo, False), (None, False), (None, True)]:
        torch.manual_seed(dist.get_rank())
        with warnings.catch_warnings(), torch.device("cpu" if group else DEVICE):
            warnings.simplefilter("ignore")  # Some forms are deprecated.
            work, tensors = call(dtype, group=group, async_op=async_op, **options)
        if async_op:
            work.wait()
        outcomes.append((tensors, [tensor._version for tensor in tensors]))
    (expected, expected_versions), *ours = outcomes
    case = f"{call.__name__}, {dtype}, {options}"
    for tensors, versions in ours:
        torch.testing.assert_close(
            tensors, expected, rtol=0, atol=0, check_device=False, msg=lambda text: f"{case}: {text}"
        )
        assert versions == expected_versions, case


@in_world
def test_reductions():
    gloo = dist.new_group(backend="gloo")
    ordinary = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    bitwise = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.uint8, torch.int8, torch.int32, torch.int64]
    for call in (all_reduce, all_reduce_coalesced, reduce):
        for op, dtype in itertools.product(ordinary, floats + integers):
            compare(gloo, call, dtype, op=op)
        for op, dtype in itertools.product(bitwise, integers):
            compare(gloo, call, dtype, op=op)
    for dtype in floats + integers:  # The oldest Gloo sums here, whatever the op.
        compare(gloo, reduce_scatter_tensor, dtype)
    for op in ordinary + bitwise:
        compare(gloo, all_reduce, torch.bool, op=op)
    compare(gloo, all_reduce, torch.complex64)
    for dtype in (torch.float32, torch.int64):
        compare(gloo, sparse_all_reduce, dtype)


@in_world
def test_moves():
    gloo = dist.new_group(backend="gloo")
    for call, dtype in itertools.product(MOVES, [torch.float32, torch.bfloat16, torch.int64, torch.bool]):
        compare(gloo, call, dtype)
    for call in (all_gather, all_to_all_single):
        compare(gloo, call, torch.complex64)


@in_world
def test_functional_forms():
    def results(group):
        torch.manual_seed(dist.get_rank())
        size = dist.get_world_size()
        first, second = numbers(2 * size, 3), numbers(size)
        out = torch.empty(size * size)
        torch.ops._c10d_functional.all_gather_into_tensor_out(second, size, group.group_name, out=out)
        awaited = functional.all_reduce(first, "max", group)
        dist.all_reduce(awaited, ReduceOp.MIN, group)  # A tensor subclass.
        pending = [
            torch.ops._c10d_functional.wait_tensor(out),
            awaited,
            functional.broadcast(first, size - 1, group),
            functional.all_gather_tensor(first, 1, group),
            functional.reduce_scatter_tensor(first, "sum", 0, group),
            functional.all_to_all_single(first, None, None, group),
            functional.permute_tensor(second, [*range(1, size), 0], group),
            *functional.all_reduce_coalesced([first, second], "sum", group),
            *functional.all_gather_into_tensor_coalesced([first, second], group),
            *functional.reduce_scatter_tensor_coalesced([first, second], "sum", [0, 0], group),
        ]
        return [(tensor + 0).tolist() for tensor in pending]

    assert results(dist.group.WORLD) == on_gloo(results)


@in_world
def test_coalescing_manager():
    def results(group, async_ops):
        torch.manual_seed(dist.get_rank())
        size = dist.get_world_size()
        parts, wholes = [numbers(2), numbers(3)], [numbers(2 * size), numbers(3 * size)]
        for call in [
            lambda part, _: dist.all_reduce(part, group=group),
            lambda part, whole: dist.all_gather_into_tensor(whole, part, group=group),
            lambda part, whole: dist.reduce_scatter_tensor(part, whole, group=group),
        ]:
            with dist._coalescing_manager(group, async_ops=async_ops) as manager:
                for pair in zip(parts, wholes):
                    call(*pair)
            manager.wait()
        return [tensor.tolist() for tensor in parts + wholes]

    expected = on_gloo(results, False)
    assert results(dist.group.WORLD, False) == results(dist.group.WORLD, True) == expected


@in_world
def test_methods_of_the_group_and_raw_operators():
    at_rank_1 = dist.GatherOptions()
    at_rank_1.rootRank = 1

    def results(group):
        torch.manual_seed(dist.get_rank())
        tensors = [numbers(3) for _ in range(8)]
        gathered, rooted = for_each_rank(3, dtype=torch.float32), for_each_rank(3, dtype=torch.float32)
        is_root = dist.get_rank() == 1
        group.allreduce(tensors[0]).wait()
        group.allreduce([tensors[1]]).wait()
        group.allreduce([tensors[2]], op=ReduceOp.MAX).wait()
        group.broadcast(tensors[3], root=1).wait()
        group.reduce(tensors[4], 1, ReduceOp.MIN).wait()
        group.allgather(gathered, tensors[5]).wait()
        group.gather([rooted] if is_root else [], [tensors[6]], at_rank_1).wait()
        group.barrier().wait()
        torch.ops.c10d.broadcast_([tensors[7]], group.boxed(), 1, 0, True, -1)[1].wait()
        if not is_root:
            tensors[4].zero_()
        return [tensor.tolist() for tensor in tensors + gathered + rooted]

    assert results(dist.group.WORLD) == on_gloo(results)


@in_world
def test_objects():
    rank, size = dist.get_rank(), dist.get_world_size()
    everyone = [{"rank": "x" * other} for other in range(size)]
    gathered, rooted, scattered, told = [None] * size, [None] * size, [None], [everyone[rank]]
    dist.all_gather_object(gathered, everyone[rank])
    dist.gather_object(everyone[rank], rooted if rank == 1 else None, dst=1)
    dist.scatter_object_list(scattered, everyone, src=1)
    dist.broadcast_object_list(told, src=1)
    assert (gathered, scattered, told) == (everyone, [everyone[rank]], [everyone[1]])
    assert rooted == (everyone if rank == 1 else [None] * size)


@pytest.mark.parametrize("hook", [None, "fp16_compress_hook", "powerSGD_hook"])
@in_world
def test_ddp_with_many_buckets_and_a_sparse_gradient(hook):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    def gradients(group, bucket_cap_mb):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(32, 32) for _ in range(4)]
        model = torch.nn.Sequential(torch.nn.Embedding(8, 32, sparse=hook is None), *layers)
        wrapped = torch.nn.parallel.DistributedDataParallel(
            model, process_group=group, bucket_cap_mb=bucket_cap_mb
        )
        if hook == "powerSGD_hook":  # At full rank it loses nothing.
            state = powerSGD_hook.PowerSGDState(group, 32, start_powerSGD_iter=2, min_compression_rate=0)
            wrapped.register_comm_hook(
                state, powerSGD_hook.powerSGD_hook if group is None else allreduce_hook
            )
        elif hook is not None:
            wrapped.register_comm_hook(group, getattr(default_hooks, hook))
        for step in range(4):
            wrapped.zero_grad()
            wrapped(torch.tensor([dist.get_rank(), step])).square().mean().backward()
        return [parameter.grad.to_dense() for parameter in model.parameters()]

    def allreduce_hook(state, bucket):
        return default_hooks.allreduce_hook(state.process_group, bucket)

    expected = gradients(dist.new_group(backend="gloo"), 25)
    torch.testing.assert_close(gradients(None, 0.001), expected, rtol=1e-2, atol=1e-3)
