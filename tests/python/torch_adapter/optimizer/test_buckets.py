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
        hvd.start_timeline(self.path)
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
