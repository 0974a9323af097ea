"""A sharded optimizer's state goes to one rank, or is saved as a share for each rank."""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import all_ranks
from support.training import Run, network

# Two ranks saved these after one step of `stored_optimizer()`. They must load in every later release.
STORED = Path(__file__).parent / "shares-version-1"
# All ranks train on the same batches, so their number makes no difference.
SAME_DATA = Run(distributed=False, ranks=[0])


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def trained(steps=2, **options):
    """A model and its optimizer, wrapped if there are options."""
    torch.manual_seed(0)
    model = nn.Sequential(network(), network())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if options:
        hvd.DistributedOptimizer(optimizer, **options)
    SAME_DATA.train(model, optimizer, range(steps))
    return model, optimizer


def assert_same_state(actual, expected):
    assert actual["param_groups"] == expected["param_groups"]
    assert list(actual["state"]) == list(expected["state"])
    torch.testing.assert_close(actual["state"], expected["state"], check_device=False)


@on_ranks
def test_only_the_named_rank_gets_the_whole_state():
    expected = trained()[1].state_dict()
    _, optimizer = trained(shard=True)
    optimizer.consolidate_state_dict(to=1)
    if hvd.rank() == 1:
        assert_same_state(optimizer.state_dict(), expected)
    else:
        assert not optimizer._shards._host_copies
        with pytest.raises(RuntimeError, match="With to=, only that rank"):
            optimizer.state_dict()
    for to in (1, 0, None):
        optimizer.consolidate_state_dict(to)
    assert_same_state(optimizer.state_dict(), expected)


def pruned_and_trained(steps, **options):
    """The larger parameter becomes the smaller one, so a fresh division would exchange their owners."""
    weights = [nn.Parameter(torch.arange(float(size))) for size in (9, 5)]
    optimizer = torch.optim.Adam(weights, lr=0.1)
    if options:
        hvd.DistributedOptimizer(optimizer, **options)
    weights = optimizer.param_groups[0]["params"]

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            torch.cat(weights).square().sum().backward()
            optimizer.step()

    train(2)
    for index, (old, size) in enumerate(zip(weights, (2, 4))):
        weights[index] = nn.Parameter(old.detach()[:size].clone())
        if state := optimizer.state.pop(old, None):
            pruned = {key: value[:size].clone() if value.dim() else value for key, value in state.items()}
            optimizer.state[weights[index]] = pruned
    train(steps)
    return optimizer


@pytest.mark.parametrize("steps", [0, 2])
@on_ranks
def test_state_that_is_handed_to_new_parameters_is_kept(steps):
    expected = pruned_and_trained(steps).state_dict()
    optimizer = pruned_and_trained(steps, shard=True)
    shares = hvd.allgather_object(optimizer.state_dict_share())
    assert_same_state(hvd.merge_state_dict_shares(shares), expected)
    optimizer.consolidate_state_dict()
    assert_same_state(optimizer.state_dict(), expected)


@on_ranks
def test_to_is_a_global_rank_and_the_same_on_all_members():
    subset = hvd.add_process_set(all_ranks()[1:])
    _, optimizer = trained(shard=True, process_set=subset)
    for to in (0, hvd.size(), "1", True):
        with pytest.raises(ValueError, match=f"to is {to!r}"):
            optimizer.consolidate_state_dict(to=to)
    optimizer.consolidate_state_dict(to=1)
    if hvd.rank() == 1:
        assert_same_state(optimizer.state_dict(), trained()[1].state_dict())
    _, optimizer = trained(shard=True)
    with pytest.raises(hvd.HorovodInternalError, match="some ranks passed to=0 and others to=1"):
        optimizer.consolidate_state_dict(to=min(hvd.rank(), 1))


@on_ranks
def test_a_state_that_one_rank_cannot_pickle_is_an_error_on_all():
    _, optimizer = trained(shard=True)
    if hvd.rank() == 1:
        next(iter(optimizer.state.values()))["numbers"] = (number for number in range(3))
    with pytest.raises((TypeError, hvd.HorovodInternalError), match="pickle"):
        optimizer.consolidate_state_dict(to=0)


@on_ranks
def test_shares_load_at_any_number_of_ranks_sharded_or_not():
    subset = hvd.add_process_set(all_ranks()[1:])
    expected_model, expected = trained(steps=4)
    for shard in (True, False):
        model, optimizer = trained(shard=shard)
        shares = hvd.allgather_object(saved(optimizer.state_dict_share()))
        sizes = [len(share["content"].get("state", {})) for share in shares]
        assert sum(sizes) == 8
        assert (max(sizes) < 8) == shard
        for options in ({"shard": True}, {"shard": True, "process_set": subset}, {"shard": False}, {}):
            resumed_model, resumed = trained(steps=0, **options)
            resumed_model.load_state_dict(model.state_dict())
            resumed.load_state_dict(hvd.merge_state_dict_shares(copy.deepcopy(shares[::-1])))
            SAME_DATA.train(resumed_model, resumed, [2, 3])
            torch.testing.assert_close(resumed_model.state_dict(), expected_model.state_dict())
            if options:
                resumed.consolidate_state_dict()
            assert_same_state(resumed.state_dict(), expected.state_dict())


@on_ranks
def test_shares_can_be_saved_before_any_step_and_after_a_load_or_a_broadcast():
    def merged():
        return hvd.merge_state_dict_shares(hvd.allgather_object(optimizer.state_dict_share()))

    _, optimizer = trained(steps=0, shard=True)
    assert_same_state(merged(), trained(steps=0)[1].state_dict())
    expected = trained()[1].state_dict()
    optimizer.load_state_dict(expected)
    assert_same_state(merged(), expected)
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    assert_same_state(merged(), expected)


@on_ranks
def test_shares_of_different_steps_do_not_merge():
    model, optimizer = trained(shard=True)
    early = optimizer.state_dict_share()
    SAME_DATA.train(model, optimizer, [2])
    mixed = hvd.allgather_object(early if hvd.rank() == 1 else optimizer.state_dict_share())
    with pytest.raises(ValueError, match="items 0 and 1 were saved at different steps"):
        hvd.merge_state_dict_shares(mixed)
    for given in (early, mixed):
        with pytest.raises(ValueError, match="merge_state_dict_shares"):
            optimizer.load_state_dict(given)


def stored_optimizer():
    weights = [torch.zeros(size, requires_grad=True, device="cpu") for size in (1, 2, 3)]
    for weight in weights:
        weight.grad = torch.full_like(weight, len(weight))
    return torch.optim.SGD(weights, lr=0.5, momentum=0.25)


def stored_shares():
    return [torch.load(path, weights_only=True) for path in sorted(STORED.glob("*.pt"))]


def test_stored_shares_load_in_a_plain_process():
    optimizer = stored_optimizer()
    optimizer.load_state_dict(hvd.merge_state_dict_shares(stored_shares()))
    optimizer.step()
    weights = [weight.tolist() for weight in optimizer.param_groups[0]["params"]]
    assert weights == [[-0.625], [-1.25] * 2, [-1.875] * 3]


@pytest.mark.parametrize(
    ("choose", "message"),
    [
        (lambda first, second: [], "no share was given"),
        (lambda first, second: first, "a list of all ranks' shares, not a dict"),
        (lambda first, second: [first], r"of 2 shares, those at the positions \[1\] are missing"),
        (lambda first, second: [first, first], "share 0 of 2 was given twice"),
        (lambda first, second: [first, {**second, "count": 3}], "item 1 is one of 3"),
        (lambda first, second: [first, {**second, "version": 2}], "version 2.*Upgrade"),
        (lambda first, second: [first, {**second, "content": None}], "item 1 is damaged"),
        (lambda first, second: [first, "share-1.pt"], "item 1, a str, is not a share"),
    ],
)
def test_shares_that_make_no_whole_are_refused(choose, message):
    with pytest.raises(ValueError, match=message):
        hvd.merge_state_dict_shares(choose(*stored_shares()))
