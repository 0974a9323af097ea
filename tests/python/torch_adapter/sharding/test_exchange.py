"""How the updated weights of a sharded optimizer get from their owners to the other ranks."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from hvdcpp._native import BROADCAST, IN_PLACE, WAIT
from hvdcpp.torch import _collectives
from hvdcpp.torch._sharding import exchange
from support.devices import DEVICE
from support.job import on_ranks


def broadcast(tensors, splits):
    _collectives.submit(WAIT | IN_PLACE, BROADCAST, tensors, "all", hvd.global_process_set, splits=splits)


def test_parts_are_even_and_hold_every_row_once():
    shapes = [(), (0, 3), (7,), (1, 40), (50, 4), (300,)]
    share = [torch.zeros(shape, device="cpu") for shape in shapes]
    parts = exchange.cut_share(share, length=500, count=4)
    for part in parts:
        for rows in part:
            rows.view().add_(1)
    assert all(tensor.eq(1).all() for tensor in share)
    assert [sum(rows.view().nbytes for rows in part) for part in parts] == [496, 504, 500, 692]


@pytest.mark.every_backend
@on_ranks
def test_each_rank_is_the_root_of_its_own_tensors():
    def tensors_of(root):
        """Some are staged together, and some span several rounds. The last rank's end first."""
        generator = torch.Generator().manual_seed(root)
        counts = [3, 0, 70_001, 5, 400_003 * (hvd.size() - 1 - root), 200_000 + root]
        dtypes = [torch.uint8, torch.float32, torch.float16, torch.int64, torch.float32, torch.float32]
        values = [torch.randint(100, (n,), generator=generator, device="cpu") for n in counts]
        return [value.to(DEVICE, dtype) for value, dtype in zip(values, dtypes)][root:]

    shares = [tensors_of(root) for root in range(hvd.size())]
    tensors = [
        tensor.clone() if root == hvd.rank() else torch.zeros_like(tensor)
        for root, share in enumerate(shares)
        for tensor in share
    ]
    broadcast(tensors, list(map(len, shares)))
    assert all(map(torch.equal, tensors, [tensor for share in shares for tensor in share]))
    with pytest.raises(ValueError, match="that sum to the 1 tensors"):
        broadcast(tensors[:1], [1] * hvd.size())


@on_ranks
def test_memory_that_has_several_roots_ends_alike_on_all_ranks_with_a_warning():
    tensor = torch.full((200_000,), hvd.rank(), device="cpu")
    with pytest.warns(RuntimeWarning, match="overlaps another one in memory"):
        broadcast([tensor] * hvd.size(), [1] * hvd.size())
    assert tensor.eq(hvd.size() - 1).all()


def odd_parameters(is_tied):
    torch.manual_seed(0)
    values = [torch.randn(shape) for shape in [(), (9,), (40, 30), (33, 20), (8, 4, 3, 3), (500,), (64, 5)]]
    if hvd.rank() == 1:
        values[2] = values[2].t().contiguous().t()
    values[4] = values[4].contiguous(memory_format=torch.channels_last)
    return nn.ParameterList([*values, values[5][100:110]] if is_tied else values)


@pytest.mark.every_backend
@pytest.mark.skipif(DEVICE != "cpu", reason="only CPU parameters travel in parts")
@pytest.mark.parametrize("case", ["plain", "closure", "tied"])
@on_ranks
def test_an_update_in_parts_gives_the_bits_of_an_unsharded_one(case):
    def train(shard):
        model, hooks = odd_parameters(case == "tied"), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=False)
        optimizer.register_step_post_hook(lambda *_: hooks.append(copy.deepcopy(model.state_dict())))
        hvd.DistributedOptimizer(optimizer, shard=shard)

        def closure():
            optimizer.zero_grad()
            # Whole numbers, so that neither the layout nor the order of a sum changes a bit.
            sum((parameter * parameter.detach().round()).sum() * hvd.size() for parameter in model).backward()

        for _ in range(3):
            if case != "closure":
                closure()
            optimizer.step(closure if case == "closure" else None)
        optimizer.consolidate_state_dict()
        return hooks, optimizer.state_dict()["state"]

    early = []
    finish = exchange.WeightExchange.finish

    def noting_finish(self):
        early.append(len(self._handles))
        finish(self)

    with (
        mock.patch.multiple(exchange, _SMALLEST_PART=64, local_size=lambda: 1),
        mock.patch.object(exchange.WeightExchange, "finish", noting_finish),
    ):
        sharded = train(shard=True)
    torch.testing.assert_close(sharded, train(shard=False), rtol=0, atol=0)
    # Only the owner of the tied parameters waits for the end of its update.
    expected = [[0] * 3] * (case == "tied") + [[7] * 3] * (hvd.size() - (case == "tied"))
    assert sorted(hvd.allgather_object(early)) == expected
