"""What travels in a step, as the timeline shows it."""

import json
from collections import defaultdict

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from support.job import on_ranks

pytestmark = pytest.mark.every_backend

MIB = 1 << 18  # In float32 elements.


class Chain:
    """Weights named by letters, whose gradients arrive in any order that is asked for."""

    def __init__(self, path, names="abcd", size=MIB):
        self.path = path
        self.weights = {name: nn.Parameter(torch.zeros(size)) for name in names}
        self.optimizer = self.wrap(names)

    def wrap(self, names):
        named = [(name, self.weights[name]) for name in names]
        return hvd.DistributedOptimizer(torch.optim.SGD([weight for _, weight in named], lr=0), named)

    def backward(self, order):
        loss = 0
        for name in reversed(order):
            loss = loss + self.weights[name].sum() * (ord(name) + 2 * hvd.rank())
        loss.backward()

    def step(self, order):
        self.optimizer.zero_grad()
        self.backward(order)
        self.assert_averaged(order)
        self.optimizer.step()

    def assert_averaged(self, names):
        for name in names:
            assert self.weights[name].grad[-1].item() == ord(name) + hvd.size() - 1

    def transfers(self, work):
        """This rank's all-reduces during `work`, in order: a bucket's letters, or the last word of a name."""
        hvd.barrier()  # All have read the last trace.
        hvd.start_timeline(self.path)
        hvd.barrier()
        work()
        hvd.barrier()
        hvd.stop_timeline()
        hvd.barrier()
        events = [event for event in json.loads(self.path.read_text()) if event.get("pid") == hvd.rank()]
        rows = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
        groups = defaultdict(str)
        for event in events:
            if event["name"] == "ALLREDUCE":
                groups[event["args"]["fusion_group"]] += rows[event["tid"]].rpartition(".")[2]
        return [groups[group] for group in sorted(groups)]

    def buckets(self, order):
        return [each for each in self.transfers(lambda: self.step(order)) if set(each) <= set(self.weights)]


@on_ranks
def test_buckets_follow_the_gradients_from_the_first_step_on(tmp_path):
    chain = Chain(tmp_path / "trace.json", "abcdef", MIB // 2)
    assert [chain.buckets("cafbed") for _ in range(2)] == [["ca", "fb", "ed"]] * 2


@on_ranks
def test_a_new_order_is_followed_once_it_has_come_twice(tmp_path):
    chain = Chain(tmp_path / "trace.json", "abcdef", MIB // 2)
    for order in ("abcdef", "acbedf", "abcdef", "acbedf"):
        assert chain.buckets(order) == ["ab", "cd", "ef"]
    chain.step("acbedf")
    assert chain.buckets("acbedf") == ["ac", "be", "df"]


@on_ranks
def test_a_gradient_has_the_latest_place_that_any_rank_gives_it(tmp_path):
    chain = Chain(tmp_path / "trace.json")
    assert chain.buckets("bcda" if hvd.rank() == 1 else "abcd") == ["b", "c", "d", "a"]


@on_ranks
def test_ranks_find_the_order_again_after_one_has_missed_it_in_join(tmp_path):
    chain = Chain(tmp_path / "trace.json")
    for _ in range(2 if hvd.rank() == 0 else 0):
        chain.backward("bdac")
        chain.optimizer.step()
    hvd.join()
    assert chain.buckets("bdac") == ["b", "d", "a", "c"]


def settled(chain, order):
    """Runs the first steps, in which the ranks agree on the order and compare their weights."""
    for _ in range(2):
        chain.step(order)
    return chain


@pytest.mark.parametrize(("size", "buckets"), [(MIB, ["b", "d", "a", "c"]), (1, ["bdac"])])
@on_ranks
def test_a_steady_step_has_one_control_round(tmp_path, size, buckets):
    chain = settled(Chain(tmp_path / "trace.json", size=size), "bdac")
    for _ in range(2):
        assert chain.transfers(lambda: chain.step("bdac")) == [*buckets, "control_round"]


@on_ranks
def test_a_pass_through_two_optimizers_needs_no_control_round(tmp_path):
    chain = Chain(tmp_path / "trace.json", size=1)
    del chain.optimizer
    optimizers = [chain.wrap("ab"), chain.wrap("cd")]
    chain.backward("abcd")
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    assert chain.transfers(lambda: chain.backward("abcd")) == ["ab", "cd"]
    chain.assert_averaged("abcd")


@pytest.mark.parametrize("order_of_rank_1", ["abc", "bcd", ""])
@on_ranks
def test_a_step_in_which_one_rank_differs_is_tallied_and_the_next_is_not(tmp_path, order_of_rank_1):
    chain = settled(Chain(tmp_path / "trace.json"), "abcd")

    def uneven_step():
        chain.optimizer.zero_grad()
        if order := order_of_rank_1 if hvd.rank() == 1 else "abcd":
            chain.backward(order)
        chain.optimizer.step()

    assert chain.transfers(uneven_step).count("tally") == 1
    assert "failed" not in chain.path.read_text()
    for name, weight in chain.weights.items():
        ranks = [rank for rank in range(hvd.size()) if rank != 1 or name in order_of_rank_1]
        assert weight.grad[0].item() == pytest.approx(sum(ord(name) + 2 * r for r in ranks) / hvd.size())
    assert chain.transfers(lambda: chain.step("abcd")) == [*"abcd", "control_round"]


@on_ranks
def test_gradients_of_one_shape_are_not_mixed_up_when_ranks_use_different_ones(tmp_path):
    chain = settled(Chain(tmp_path / "trace.json", size=1), "abcd")
    chain.optimizer.zero_grad()
    chain.backward("a" if hvd.rank() == 0 else "b")
    assert chain.weights["a"].grad.item() == pytest.approx(ord("a") / hvd.size())
    assert chain.weights["c"].grad is None
