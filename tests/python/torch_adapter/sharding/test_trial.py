"""With `shard=True`, an optimizer from outside torch stays right: it is sharded only if it is fit."""

import contextlib
import copy
import math
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.optim import SGD, Optimizer

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.training import Run, compare_with_one_process, network


class Averaging(Optimizer):
    """Fit for sharding. It keeps a running average of the weights, and has what cannot be copied."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.lock = threading.Lock()
        self.steps = 0

    def weights(self):
        return [weight for group in self.param_groups for weight in group["params"]]

    def scale(self):
        return 1

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            closure()
        self.steps += 1
        scale = self.scale()
        for weight in self.weights():
            weight.sub_(weight.grad * scale, alpha=self.param_groups[0]["lr"])
            self.state[weight].setdefault("average", weight.clone()).lerp_(weight, 0.3)

    @torch.no_grad()
    def swap(self):
        for weight, state in self.state.items():
            weight.data, state["average"] = state["average"], weight.data

    @contextlib.contextmanager
    def averaged(self):
        self.swap()
        yield
        self.swap()


class Batched(Averaging):
    """Fit as well: it takes each norm out of the batch again."""

    def scale(self):
        for weight, norm in zip(self.weights(), torch.stack([w.grad.norm() for w in self.weights()])):
            weight.grad.div_(norm + 1)
        return 1


class NormInFloats(Averaging):
    def scale(self):
        return 1 / (1 + math.hypot(*(weight.grad.norm().item() for weight in self.weights())))


class RarelyClips(Averaging):
    def scale(self):
        return min(1, 1000 / sum(weight.grad.abs().sum().item() for weight in self.weights()))


class Counting(Averaging):
    def scale(self):
        return 1 / len(self.weights())


class Random(Averaging):
    def scale(self):
        return torch.rand(())


class OwnGenerator(Averaging):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.seed = 1

    def scale(self):
        for weight in self.weights():
            self.seed = self.seed * 5 % 7
            weight.grad.mul_(self.seed / 7)
        return 1


class WithEval(Averaging):
    eval = Averaging.swap


class Extrapolating(Averaging):
    def step(self, closure):
        for weight, state in self.state.items():
            weight.data.lerp_(state["average"], -0.5)
        super().step(closure)


class StateElsewhere(Averaging):
    def state_dict(self):
        return {**super().state_dict(), "averages": [state["average"] for state in self.state.values()]}


class ReadOnlyState(Averaging):
    def __init__(self, parameters):
        self._state = SGD(network().parameters()).state
        self.param_groups, self.defaults, self.steps = [{"params": list(parameters), "lr": 0.1}], {}, 0

    state = property(lambda self: self._state)


def wide_network():
    """Its hidden side is longer than in the copies that are tried."""
    return nn.Sequential(network(20), network(20), network(20))


def train(run, kind, reason):
    model = wide_network()
    torch.manual_seed(run.ranks[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = run.wrap(kind(model.parameters()), model, shard=True)
        for step in range(3):

            def closure(step=step):
                with torch.enable_grad():
                    model.zero_grad()
                    run.backward(model, step)

            optimizer.step(closure if kind is Extrapolating else closure())
    assert optimizer.steps == 3
    if run.distributed:
        told = [str(warning.message) for warning in caught if "shard" in str(warning.message)]
        assert len(told) == (reason is not None), told
        assert all(text.startswith(f"{kind.__name__} cannot be sharded") and reason in text for text in told)
        assert (len(optimizer.state) == 12) == (reason is not None)
    if kind is WithEval:
        optimizer.eval()
    return model.state_dict()


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Averaging, None),
        (Batched, None),
        (NormInFloats, "gives other results"),
        (RarelyClips, "gives other results"),
        (Counting, "gives other results"),
        (OwnGenerator, "gives other results"),
        (Random, "draws random numbers"),
        (WithEval, "eval() computes the weights"),
        (Extrapolating, "weights for its closure"),
        (StateElsewhere, "state_dict() holds more"),
        (ReadOnlyState, "property"),
    ],
)
def test_the_weights_are_those_of_one_process_and_a_warning_says_if_nothing_is_sharded(job, kind, reason):
    digests = job.run(compare_with_one_process, {"loop": train, "kind": kind, "reason": reason})
    assert len(set(digests)) == 1


def here():
    return Run(distributed=True, ranks=[hvd.rank()])


@on_ranks
def test_a_loaded_state_is_whole_again_when_sharding_stops():
    model = wide_network()
    plain = NormInFloats(model.parameters())
    Run(distributed=False, ranks=[0]).train(model, plain, [0])
    before = [state["average"].clone() for state in plain.state.values()]
    with pytest.warns(RuntimeWarning, match="cannot be sharded"):
        here().train(model, hvd.DistributedOptimizer(plain, shard=True), [1])
    for weight, average in zip(model.parameters(), before):
        torch.testing.assert_close(plain.state[weight]["average"], average.lerp(weight.detach(), 0.3))


@on_ranks
def test_an_optimizer_that_changes_its_ways_late_is_found_out():
    class Late(Averaging):
        def scale(self):
            return 0.1 if self.steps < 12 else Counting.scale(self)

    model = wide_network()
    optimizer = hvd.DistributedOptimizer(Late(model.parameters()), shard=True)
    with pytest.warns(RuntimeWarning, match="Late cannot be sharded.*some of the 16 steps so far"):
        here().train(model, optimizer, range(17))
    assert len(optimizer.state) == 12


@on_ranks
def test_force_shards_with_no_trial():
    model = wide_network()
    optimizer = hvd.DistributedOptimizer(Random(model.parameters()), shard="force")
    here().train(model, optimizer)
    assert sum(hvd.allgather_object(len(optimizer.state))) == 12


def swap_after_consolidating(run):
    model = wide_network()
    optimizer = run.wrap(Averaging(model.parameters()), model, shard=True)
    run.train(model, optimizer, range(2))
    if run.distributed:
        optimizer.consolidate_state_dict()
    with optimizer.averaged():
        averaged = [weight.detach().clone() for weight in model.parameters()]
    optimizer.swap()
    run.train(model, optimizer, range(2, 4))
    assert (len(optimizer.state) < 12) == run.distributed
    return averaged, model.state_dict()


def test_a_method_outside_step_gets_the_whole_state_after_a_consolidation(job):
    assert len(set(job.run(compare_with_one_process, {"loop": swap_after_consolidating}))) == 1


@on_ranks
def test_a_method_that_gets_only_a_share_is_named():
    model = wide_network()
    optimizer = hvd.DistributedOptimizer(Averaging(model.parameters()), shard=True)
    here().train(model, optimizer, [0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(optimizer.weights()) == 12
    with pytest.warns(RuntimeWarning, match=r"Averaging\.swap\(\) uses the optimizer's state.*shard=True"):
        optimizer.swap()
    with pytest.warns(RuntimeWarning, match=r"Averaging\.averaged\(\)"), optimizer.averaged():
        pass


class SteppedByMethod(Averaging):
    def finish(self):
        self.step()
        self.zero_grad()


def step_by_a_method(run):
    model = wide_network()
    optimizer = run.wrap(SteppedByMethod(model.parameters()), model, shard=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        for step in range(18):  # The second trial falls into these.
            run.backward(model, step)
            optimizer.finish()
    if run.distributed:
        optimizer.consolidate_state_dict()
    return [state["average"] for state in optimizer.state_dict()["state"].values()]


def test_a_method_may_call_step(job):
    assert len(set(job.run(compare_with_one_process, {"loop": step_by_a_method}))) == 1


class WithHelpers(Averaging):
    def check(self):
        assert all(state["average"].isfinite().all() for state in self.state.values())

    def state_dict(self):
        self.check()
        return super().state_dict()

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.check()


def save_and_load_with_helpers(run):
    model = wide_network()
    optimizer = run.wrap(WithHelpers(model.parameters()), model, shard=True)
    checkpoints = []
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        for step in range(3):
            run.train(model, optimizer, [step])
            if run.distributed:
                optimizer.consolidate_state_dict()
            checkpoints.append(copy.deepcopy(optimizer.state_dict()))
            optimizer.load_state_dict(copy.deepcopy(checkpoints[0]))
    return [checkpoint["state"] for checkpoint in checkpoints]


def test_saving_and_loading_may_call_methods_that_use_the_state(job):
    assert len(set(job.run(compare_with_one_process, {"loop": save_and_load_with_helpers}))) == 1
