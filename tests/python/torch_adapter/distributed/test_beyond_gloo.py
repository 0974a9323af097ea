"""Calls that Gloo refuses or gets wrong, in some version of torch or in all."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from support.distributed import in_world


def of_rank(rank, length=4):
    return torch.arange(length, dtype=torch.float32) * 6 + 12 * rank


@pytest.mark.every_backend
@in_world
def test_average_and_premultiplied_sum():
    rank, size = dist.get_rank(), dist.get_world_size()
    everyone = torch.stack([of_rank(other, 2 * size) for other in range(size)])
    weighted = (everyone * torch.arange(1.0, size + 1)[:, None]).sum(0)
    for op, expected in [
        (ReduceOp.AVG, everyone.mean(0)),
        (dist._make_nccl_premul_sum(0.5), everyone.sum(0) / 2),
        (dist._make_nccl_premul_sum(torch.tensor([rank + 1.0])), weighted),
    ]:
        own = everyone[rank]
        everywhere, at_root, part, listed_part = own.clone(), own.clone(), torch.empty(2), torch.empty(2)
        dist.all_reduce(everywhere, op)
        dist.reduce(at_root, 1, op)
        dist.reduce_scatter_tensor(part, own, op)
        dist.reduce_scatter(listed_part, list(own.split(2)), op, async_op=True).wait()
        torch.testing.assert_close(everywhere, expected)
        torch.testing.assert_close(at_root, expected if rank == 1 else own)
        torch.testing.assert_close([part, listed_part], [expected.split(2)[rank]] * 2)
        assert torch.equal(own, of_rank(rank, 2 * size))
    sparse = of_rank(rank, 2 * size).to_sparse()
    dist.all_reduce(sparse, ReduceOp.AVG)
    torch.testing.assert_close(sparse.to_dense(), everyone.mean(0))


@in_world
def test_reduce_scatter_with_every_op():
    rank, size = dist.get_rank(), dist.get_world_size()
    for name in ("PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        whole, part = of_rank(rank, size).long() + 5, torch.empty(1, dtype=torch.int64)
        dist.reduce_scatter_tensor(part, whole, getattr(ReduceOp, name))
        dist.all_reduce(whole, getattr(ReduceOp, name))
        assert part == whole[rank], name


@pytest.mark.every_backend
@in_world
def test_lists_of_uneven_parts():
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    gathered = [torch.empty(other) for other in ranks]
    dist.all_gather(gathered, of_rank(rank, rank))
    torch.testing.assert_close(gathered, [of_rank(other, other) for other in ranks])

    part = torch.empty(rank)
    dist.reduce_scatter(part, [of_rank(rank, other) for other in ranks])
    torch.testing.assert_close(part, sum(of_rank(other, rank) for other in ranks))

    received = [torch.empty(2 * other + rank) for other in ranks]
    dist.all_to_all(received, [of_rank(rank, 2 * rank + other) for other in ranks])
    torch.testing.assert_close(received, [of_rank(other, 2 * other + rank) for other in ranks])


@in_world
def test_views_and_odd_tensors():
    rank, size = dist.get_rank(), dist.get_world_size()
    everyone = torch.stack([of_rank(other) for other in range(size)])

    spaced = of_rank(rank)
    dist.all_reduce(spaced[::2])
    assert torch.equal(spaced[::2], everyone.sum(0)[::2])
    assert torch.equal(spaced[1::2], everyone[rank, 1::2])

    negative, parts = torch.complex(torch.zeros(4), of_rank(rank)).conj().imag, torch.empty(size, 4)
    dist.all_gather_into_tensor(parts, negative)
    assert torch.equal(parts, -everyone)
    dist.scatter(parts[0], [negative] * size if rank == 0 else None)
    assert torch.equal(parts[0], -everyone[0])
    with pytest.raises(ValueError, match="negative view"):
        dist.all_gather([negative] * size, parts[0])

    other_shape = of_rank(rank).reshape((4, 1) if rank else (4,))
    dist.all_reduce(other_shape)
    assert torch.equal(other_shape.flatten(), everyone.sum(0))

    stacked = torch.zeros(size, 4)
    stacked[rank] = of_rank(rank)
    dist.all_gather_into_tensor(stacked, stacked[rank])
    assert torch.equal(stacked, everyone)

    tiny = torch.full((2,), rank + 1.0).to(torch.float8_e4m3fn)
    dist.broadcast(tiny, 1)
    assert tiny.float().tolist() == [2, 2]

    with torch.inference_mode():
        parts, sparse = list(torch.empty(size, 4)), of_rank(rank).to_sparse()
        dist.all_gather(parts, of_rank(rank))
        dist.all_reduce(sparse, async_op=True).get_future().wait()
        torch.testing.assert_close([torch.stack(parts), sparse.to_dense()], [everyone, everyone.sum(0)])

    dist.all_reduce(torch.empty(0))


@in_world
def test_a_pending_call_keeps_the_memory_that_its_tensor_has_given_up():
    rank, side = dist.get_rank(), dist.new_group()
    tensor = torch.ones(9 << 20)  # So large that freeing it unmaps it.
    if rank > 0:
        dist.barrier(side)
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        tensor.data = torch.empty(0)
        dist.barrier(side)
    work.wait()
    assert rank == 0 or tensor[-1] == dist.get_world_size()


@in_world
def test_bad_arguments_are_refused_and_the_group_works_on():
    rank, size, tensor = dist.get_rank(), dist.get_world_size(), torch.ones(6)
    for call, message in [
        (lambda: dist.all_reduce(tensor, ReduceOp.BAND), "float32"),
        (lambda: dist.all_reduce(tensor.long(), dist._make_nccl_premul_sum(0.5)), "cannot scale"),
        (lambda: dist.all_reduce(tensor.to_sparse(), ReduceOp.MAX), "to_dense"),
        (lambda: dist.group.WORLD.allreduce([tensor, tensor]), "one tensor for each process"),
        (lambda: dist.all_gather([tensor.clone()], tensor), "one for each of the group's"),
        (lambda: dist.all_gather_into_tensor(torch.ones(6 * size + 1), tensor), "allgather"),
        (lambda: dist.all_to_all_single(torch.ones(7), torch.ones(7)), "cannot be split equally"),
        (lambda: dist.all_to_all_single(tensor.clone(), tensor, [1] * size, [1] * size), "add up"),
        (lambda: dist.broadcast(tensor, size), "invalid root rank"),
        (lambda: dist.isend(tensor, size), "invalid rank"),
        (lambda: dist.isend(tensor, 1 - min(rank, 1), tag=-1), "tag"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            call()
        assert isinstance(caught.value, RuntimeError)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [size] * 6
