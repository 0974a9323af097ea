"""Optimizers whose classes, or whose ways of stepping, are unlike those of torch's own."""

import abc
import copy
import warnings
from collections import defaultdict

import pytest
import torch
from torch.optim import SGD, Optimizer

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.setups import shared_memory
from support.training import Run, batch_loss, matches_one_process, momentum_sgd, network


class AbcFirst(abc.ABC, SGD):
    pass


class Helper:
    __slots__ = ()


class Slotted(Helper, SGD):
    __slots__ = ("factor", "never_set")

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.factor = 0.9

    def step(self):
        self.param_groups[0]["lr"] *= self.factor
        super().step()


class Final(SGD):
    def __init_subclass__(cls):
        raise TypeError("This class is final.")


class WithCommonNames(SGD):
    def step(self):
        self._follow = self._cleanup = 0.5
        for parameter in self.param_groups[0]["params"]:
            self._update(parameter)

    def _update(self, parameter):
        parameter.data.sub_(parameter.grad, alpha=self._cleanup * self._follow)


class WithProperties(SGD):
    state = property(lambda self: self._state, lambda self, state: setattr(self, "_state", state))
    param_groups = property(lambda self: self._groups, lambda self, groups: setattr(self, "_groups", groups))


@pytest.mark.parametrize("shard", [False, True])
@matches_one_process
def test_classes_of_other_layouts(run, shard):
    results, aliases = [], []

    class Registering(abc.ABCMeta):
        def __new__(cls, name, bases, namespace, *, alias):
            aliases.append(alias)
            return super().__new__(cls, name, bases, namespace)

    class WithMetaclass(SGD, metaclass=Registering, alias="sgd"):
        pass

    for kind in (AbcFirst, Slotted, WithMetaclass, Final, WithCommonNames, WithProperties):
        model = network()
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            optimizer = run.wrap(kind(model.parameters(), lr=0.1, momentum=0.5), model, shard=shard)
            run.train(model, optimizer, range(3))
        assert isinstance(optimizer, kind)
        assert type(optimizer).__name__ == kind.__name__
        assert isinstance(optimizer, hvd.WrappedOptimizer) == run.distributed
        results.append(model.state_dict())
    assert aliases == ["sgd"]
    return results


@on_ranks
def test_the_type_has_a_public_name_and_horovods():
    plain = AbcFirst(network().parameters())
    assert not isinstance(plain, hvd.optimizer._DistributedOptimizer)
    wrapped = hvd.DistributedOptimizer(plain)
    for kind in (hvd.WrappedOptimizer, hvd._DistributedOptimizer, hvd.optimizer._DistributedOptimizer):
        assert isinstance(wrapped, kind)
    assert not isinstance(wrapped, hvd.optimizer._DistributedAdasumOptimizer)
    assert type(copy.deepcopy(wrapped)) is AbcFirst


@on_ranks
def test_an_attribute_that_the_wrap_hides_gets_a_warning():
    optimizer = momentum_sgd(network().parameters())
    optimizer.op = "mine"
    with pytest.warns(RuntimeWarning, match=r"gives SGD the attributes \['op'\]"):
        hvd.DistributedOptimizer(optimizer)


class Lookahead(Optimizer):
    """It never calls `Optimizer.__init__`, and forwards what it lacks."""

    def __init__(self, inner):
        slow = {p: p.detach().clone() for p in inner.param_groups[0]["params"]}
        vars(self).update(inner=inner, slow=slow)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __setattr__(self, name, value):
        setattr(self.inner, name, value)

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        loss = self.inner.step(closure)
        for parameter, slow in self.slow.items():
            parameter.data.copy_(slow.lerp_(parameter.data, 0.5))
        return loss


@pytest.mark.parametrize("wrapped", ["outer", "inner", "both", "sharded inner"])
@matches_one_process
def test_an_optimizer_that_drives_another(run, wrapped):
    model = network()
    inner = SGD(model.parameters(), lr=0.02, momentum=0.5)
    if wrapped != "outer":
        run.wrap(inner, model, op=hvd.Sum, shard=wrapped == "sharded inner")
    outer = Lookahead(inner)
    if wrapped in ("outer", "both"):
        run.wrap(outer, model, op=hvd.Sum)

    def closure():
        outer.zero_grad()
        loss = run.loss(model, 5)
        loss.backward()
        return loss

    run.train(model, outer, range(2))
    return outer.step(closure).detach(), model.state_dict()


class TwoHalves(Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.bases = [momentum_sgd(self.param_groups)]
        self.param_groups = self.bases[0].param_groups

    def first_step(self):
        self.kept = {p: p.detach().clone() for p in self.param_groups[0]["params"]}
        for parameter in self.kept:
            parameter.data.add_(parameter.grad, alpha=0.05)
        self.zero_grad()

    def second_step(self):
        for parameter, kept in self.kept.items():
            parameter.data.copy_(kept)
        self.bases[0].step()
        self.zero_grad()


@matches_one_process
def test_a_second_half_reduces_what_is_still_local(run):
    model = network()
    optimizer = run.wrap(TwoHalves(model.parameters()), model)
    for step in range(3):
        run.backward(model, step)
        optimizer.first_step()
        with run.no_sync(optimizer):
            run.backward(model, step)
        optimizer.second_step()
    return model.state_dict()


@pytest.mark.parametrize("job", [shared_memory(2)], ids=str, indirect=True)
@on_ranks
def test_adasum_combines_the_updates_of_driven_optimizers():
    model = network()
    halves, start = copy.deepcopy(model), copy.deepcopy(model)
    here = Run(distributed=True, ranks=[hvd.rank()])
    here.train(model, here.sgd(model, op=hvd.Adasum), [0])
    optimizer = here.wrap(TwoHalves(halves.parameters()), halves, op=hvd.Adasum)
    optimizer.kept = {}
    here.backward(halves, 0)
    optimizer.second_step()
    torch.testing.assert_close(halves.state_dict(), model.state_dict())
    assert not torch.equal(model[0].weight, start[0].weight)


class Curvature(Optimizer):
    """Scales each step by Hutchinson's estimate of the Hessian's diagonal."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        if closure is not None:
            closure()
        weights = self.param_groups[0]["params"]
        vectors = [torch.randn_like(weight) for weight in weights]
        products = torch.autograd.grad([weight.grad for weight in weights], weights, vectors)
        for weight, vector, product in zip(weights, vectors, products):
            weight.data.sub_(0.1 * weight.grad.detach() / (1 + (vector * product).abs()))


@pytest.mark.parametrize(
    ("shard", "with_closure"), [(False, False), (False, True), (True, False), (True, True)]
)
@matches_one_process
def test_second_derivatives_are_those_of_all_ranks_data(run, shard, with_closure):
    model = network()
    optimizer = run.wrap(Curvature(model.parameters()), model, shard=shard)
    torch.manual_seed(run.ranks[0])

    def closure():
        optimizer.zero_grad()
        run.loss(model, 0).backward(create_graph=True)

    for _ in range(3):
        optimizer.step(closure if with_closure else closure())
    return model.state_dict()


class Noisy(SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(torch.randn_like(parameter))


@on_ranks
def test_an_optimizer_that_draws_other_numbers_on_each_rank_is_named():
    model = network()
    optimizer = hvd.DistributedOptimizer(Noisy(model.parameters()))
    torch.manual_seed(hvd.rank())
    with pytest.raises(hvd.HorovodInternalError, match=r"Noisy may be the cause.*random numbers"):
        Run(distributed=True, ranks=[hvd.rank()]).train(model, optimizer)


class InBackward(Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.seen = defaultdict(int)
        for parameter in self.param_groups[0]["params"]:
            parameter.register_hook(lambda gradient: self.seen.update(last=gradient))


@on_ranks
def test_an_optimizer_that_works_in_gradient_hooks_is_named():
    with pytest.raises(ValueError, match="InBackward has put hooks on its parameters"):
        hvd.DistributedOptimizer(InBackward(network().parameters()))

    class AlsoSteps(InBackward):
        def step(self):
            pass

    with pytest.warns(RuntimeWarning, match="AlsoSteps has put hooks"):
        hvd.DistributedOptimizer(AlsoSteps(network().parameters()))


@on_ranks
def test_torchs_reduce_op_is_never_read_as_another_op():
    for op, combine in [
        (torch.distributed.ReduceOp.SUM, torch.sum),
        (torch.distributed.ReduceOp.AVG, torch.mean),
    ]:
        model = network()
        plain = copy.deepcopy(model)
        optimizer = hvd.DistributedOptimizer(momentum_sgd(model.parameters()), op=op)
        assert optimizer.op == (hvd.Sum if combine is torch.sum else hvd.Average)
        batch_loss(model, hvd.rank(), 0).backward()
        combine(torch.stack([batch_loss(plain, rank, 0) for rank in range(hvd.size())])).backward()
        torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)
    for op in (torch.distributed.ReduceOp.BAND, True, "sum", 1.0):
        with pytest.raises((TypeError, ValueError), match="op"):
            hvd.DistributedOptimizer(momentum_sgd(network().parameters()), op=op)
