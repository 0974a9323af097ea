"""What `DistributedOptimizer` accepts, refuses and returns."""

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.setups import shared_memory
from support.tensors import all_ranks, assert_runtime_works
from support.training import FEATURES, Run, matches_one_process, momentum_sgd, network, with_both_bucket_sizes


def wrap(model, **options):
    options.setdefault("named_parameters", model.named_parameters())
    return hvd.DistributedOptimizer(momentum_sgd(model.parameters()), **options)


@on_ranks
def test_the_optimizer_is_wrapped_in_place():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    Run(distributed=False, ranks=[0]).train(model, optimizer, [0])
    moment = optimizer.state[model[0].bias]["exp_avg"]

    wrapped = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    assert wrapped is optimizer
    assert isinstance(wrapped, torch.optim.Adam)
    assert type(wrapped).__name__ == "Adam"
    assert not type(wrapped).__module__.startswith("torch.optim")
    assert wrapped.defaults["lr"] == 0.03
    assert wrapped.state[model[0].bias]["exp_avg"] is moment
    assert not hasattr(torch.optim.Adam(model.parameters()), "synchronize")


@on_ranks
def test_options_come_in_horovods_order_and_become_attributes():
    model, subset = network(), hvd.add_process_set([0])
    options = (hvd.Compression.none, 3, hvd.Average, 2.0, 0, None, True, subset)
    optimizer = hvd.DistributedOptimizer(momentum_sgd(model.parameters()), model.named_parameters(), *options)
    assert optimizer.backward_passes_per_step == 3
    assert optimizer.op == hvd.Average
    assert optimizer.gradient_predivide_factor == 2.0
    assert optimizer.sparse_as_dense is True
    assert optimizer.process_set is subset
    assert optimizer._parameter_names[model[2].bias] == "2.bias"


@on_ranks
def test_default_names_count_groups_and_parameters():
    model = network()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(groups, lr=0.1))
    names = [optimizer._parameter_names[parameter] for parameter in model.parameters()]
    assert names == [f"allreduce.noname.{suffix}" for suffix in ("0.0", "0.1", "1.0", "1.1")]


@on_ranks
def test_bad_options_are_refused():
    model = network()
    parameters = list(model.parameters())
    for fragment, options in [
        ("named_parameters", {"named_parameters": parameters}),
        ("twice", {"named_parameters": [("twice", parameter) for parameter in parameters]}),
        ("name", {"named_parameters": list(model.named_parameters())[:-1]}),
        ("backward_passes_per_step", {"backward_passes_per_step": 0}),
        ("is an op", {"backward_passes_per_step": hvd.Sum}),
        ("gradient_predivide_factor", {"gradient_predivide_factor": 2.0, "op": hvd.Sum}),
        ("groups", {"groups": -1}),
        ("groups", {"groups": [[parameters[0], "2.bias"]]}),
        ("groups", {"groups": [parameters[:2], parameters[1:]]}),
    ]:
        with pytest.raises(ValueError, match=fragment):
            wrap(model, **options)
    with pytest.raises(ValueError, match="passes"):
        wrap(model).set_backward_passes_per_step(0)


@pytest.mark.parametrize("difference", ["shape", "dtype", "an extra parameter"])
@on_ranks
def test_models_that_differ_are_an_error_at_the_wrap(difference):
    model = nn.ModuleDict({"body": network(), "head": nn.Linear(FEATURES, 2, bias=False)})
    if hvd.rank() == 1:
        model["head"] = {
            "shape": nn.Linear(2, FEATURES, bias=False),
            "dtype": nn.Linear(FEATURES, 2, bias=False).double(),
            "an extra parameter": nn.Linear(FEATURES, 2),
        }[difference]
    culprit = "head.bias" if difference == "an extra parameter" else "head.weight"
    with pytest.raises(hvd.HorovodInternalError, match=culprit) as raised:
        wrap(model)
    assert "rank 1" in str(raised.value)
    assert_runtime_works()


@on_ranks
def test_step_hooks_run_once_for_each_step():
    model, calls = network(), []
    optimizer = momentum_sgd(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    run = Run(distributed=True, ranks=[hvd.rank()])
    run.train(model, optimizer, [0])
    # Loading makes torch install its hooks again, on the class that it finds.
    optimizer.load_state_dict(optimizer.state_dict())
    run.train(model, optimizer, [1])
    assert calls == ["before", "after"] * 2


class Descent(torch.optim.Optimizer):
    """A user's optimizer, whose constructor and `step` have arguments of their own."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})

    @torch.no_grad()
    def step(self, closure=None, *, rate=0.0):
        for parameter in self.param_groups[0]["params"]:
            parameter -= rate * parameter.grad


@matches_one_process
def test_a_users_optimizer_keeps_the_arguments_of_its_step(run):
    model = network()
    optimizer = run.wrap(Descent(model), model)
    for step in range(3):
        optimizer.zero_grad()
        run.backward(model, step)
        optimizer.step(rate=0.1)
    return model.state_dict()


@pytest.mark.parametrize("groups", [None, 2, 100, "lists"])
@matches_one_process
def test_groups_and_predividing_change_no_value(run, groups):
    model = network()
    if groups == "lists":
        groups = [[model[0].weight, model[2].bias], [model[2].weight]]
    run.train(model, run.sgd(model, groups=groups, gradient_predivide_factor=3.0))
    return model.state_dict()


@on_ranks
def test_num_groups_is_deprecated():
    with pytest.warns(DeprecationWarning, match="groups"):
        wrap(network(), num_groups=2)


@pytest.mark.parametrize("groups", [None, 1])
@on_ranks
def test_the_predivide_factor_applies_before_the_sum(groups):
    weight = torch.zeros(2, dtype=torch.float16, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1.0)
    optimizer = hvd.DistributedOptimizer(optimizer, gradient_predivide_factor=4.0, groups=groups)
    # A quarter of the smallest float16 is zero.
    weight.backward(torch.tensor([2**-24, 1], dtype=torch.float16))
    optimizer.step()
    assert weight.tolist() == [0, -1]


@on_ranks
def test_sparse_as_dense_applies_compression_and_the_predivide_factor():
    def reduced(dtype, value, **options):
        table = nn.Embedding(2, 1, sparse=True, dtype=dtype)
        optimizer = wrap(table, sparse_as_dense=True, **options)
        table(torch.tensor([0])).backward(torch.full((1, 1), value, dtype=dtype))
        optimizer.synchronize()
        assert table.weight.grad.is_sparse
        return table.weight.grad.to_dense().flatten().tolist()

    assert reduced(torch.float32, 1.001, compression=hvd.Compression.bf16) == [1, 0]
    # A quarter of the smallest float16 is zero.
    assert reduced(torch.float16, 2**-24, op=hvd.Sum) == [hvd.size() * 2**-24, 0]
    assert reduced(torch.float16, 2**-24, gradient_predivide_factor=4.0) == [0, 0]


@with_both_bucket_sizes
@on_ranks
def test_members_of_a_process_set_train_together_and_an_outsider_alone():
    subset = hvd.add_process_set(all_ranks()[1:])

    def train(run):
        torch.manual_seed(0)
        model = network()
        run.train(model, run.sgd(model, process_set=subset), range(4 if subset.included() else 2))
        return model.state_dict()

    expected = train(Run(distributed=False, ranks=subset.ranks if subset.included() else [hvd.rank()]))
    torch.testing.assert_close(train(Run(distributed=True, ranks=[hvd.rank()])), expected)


@with_both_bucket_sizes
@on_ranks
def test_only_members_wrap_on_their_set_before_all_ranks_wrap():
    subset = hvd.add_process_set(all_ranks()[1:])

    def train(run, **options):
        torch.manual_seed(0)
        model = network()
        run.train(model, run.sgd(model, **options))
        return model.state_dict()

    me = Run(distributed=True, ranks=[hvd.rank()])
    if subset.included():
        torch.testing.assert_close(train(me, process_set=subset), train(Run(False, subset.ranks)))
    torch.testing.assert_close(train(me), train(Run(False, all_ranks())))


@on_ranks
def test_sparse_as_dense_takes_a_sparse_parameter():
    weight = torch.nn.Parameter(torch.eye(3).to_sparse())
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=hvd.Sum, sparse_as_dense=True)
    if hvd.rank() > 0:
        torch.sparse.mm(weight, torch.ones(3, 1)).sum().backward()
    optimizer.synchronize()
    assert weight.grad.is_sparse
    assert torch.equal(weight.grad.to_dense(), torch.eye(3) * (hvd.size() - 1))


@pytest.mark.parametrize("job", [shared_memory(3)], indirect=True, ids=str)
@on_ranks
def test_an_optimizer_follows_a_process_set_that_is_added_again():
    pair = hvd.add_process_set([0, 1])
    first, second = torch.nn.Parameter(torch.zeros(1)), torch.nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([first], lr=1), op=hvd.Sum, process_set=pair)
    hvd.remove_process_set(pair)
    hvd.add_process_set(pair)
    optimizer.add_param_group({"params": [second]})
    (first + second).sum().backward()
    assert first.grad.item() == second.grad.item() == (2 if pair.included() else 1)
