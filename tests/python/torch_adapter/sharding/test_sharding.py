"""`DistributedOptimizer(shard=True)` trains as one process does, with a share of the state on each rank."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import hvdcpp.torch as hvd
from support.devices import DEVICE
from support.job import on_ranks
from support.tensors import all_ranks, assert_runtime_works
from support.training import FEATURES, Run, batch_loss, matches_one_process, momentum_sgd, network

OPTIMIZERS = {
    "SGD": momentum_sgd,
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, amsgrad=True),
    "foreach": lambda parameters: torch.optim.Adam(parameters, lr=0.01, foreach=True),
    "fused": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, fused=True),
    # Its constructor fills the state.
    "Adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=0.05),
}


def deep_network(blocks=4):
    return nn.Sequential(*(network() for _ in range(blocks)))


def square_layers(count):
    return nn.Sequential(*(nn.Linear(FEATURES, FEATURES, bias=False) for _ in range(count)))


def here():
    return Run(distributed=True, ranks=[hvd.rank()])


def sharded(model, make=OPTIMIZERS["AdamW"], **options):
    return hvd.DistributedOptimizer(make(model.parameters()), model.named_parameters(), shard=True, **options)


def whole_state(run, optimizer):
    if run.distributed:
        optimizer.consolidate_state_dict()
    state = optimizer.state_dict()["state"]
    return {index: {key: value.cpu() for key, value in entry.items()} for index, entry in state.items()}


def state_bytes(optimizer):
    return sum(value.nbytes for entry in optimizer.state.values() for value in entry.values())


def saved(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@matches_one_process
def test_weights_and_state_are_those_of_one_process(run):
    results = {}
    for name, make in OPTIMIZERS.items():
        model = deep_network(2)
        optimizer = run.wrap(make(model.parameters()), model, shard=True)
        run.train(model, optimizer)
        results[name] = model.state_dict(), whole_state(run, optimizer)
    return results


@on_ranks
def test_every_optimizer_of_torch_gives_the_bits_that_it_gives_unsharded():
    kinds = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]
    kinds = [kind for kind in kinds if kind.__name__ not in ("Optimizer", "LBFGS", "SparseAdam")]
    assert len(kinds) >= 11
    for kind in kinds:
        first = square_layers(4)
        second = copy.deepcopy(first)
        for model, shard in [(first, True), (second, False)]:
            optimizer = hvd.DistributedOptimizer(kind(model.parameters(), lr=0.01), shard=shard)
            here().train(model, optimizer, range(3))
        torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0, msg=kind.__name__)


@on_ranks
def test_a_rank_keeps_its_share_of_the_state_whatever_is_frozen_consolidated_or_loaded():
    model = deep_network(12)
    model[::2].requires_grad_(False)
    optimizer = sharded(model)

    def assert_a_share():
        shares = hvd.allgather_object(state_bytes(optimizer))
        assert 0 < max(shares) <= 1.15 * sum(shares) / hvd.size()
        stateful = hvd.allgather_object(len(optimizer.state))
        assert sum(stateful) == sum(parameter.requires_grad for parameter in model.parameters())

    here().train(model, optimizer, [0])
    assert_a_share()
    model.requires_grad_(True)
    here().train(model, optimizer, [1])
    assert_a_share()
    optimizer.consolidate_state_dict()
    assert_a_share()
    optimizer.load_state_dict(saved(optimizer.state_dict()))
    assert_a_share()


@pytest.mark.parametrize("scheduler_first", [False, True])
@matches_one_process
def test_groups_schedulers_clipping_and_accumulation(run, scheduler_first):
    model = deep_network(3)
    groups = [{"params": model[0].parameters(), "lr": 0.3}, {"params": [model[1][0].bias], "momentum": 0}]
    optimizer = momentum_sgd(groups)
    if not scheduler_first:
        run.wrap(optimizer, model, shard=True, backward_passes_per_step=2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    if scheduler_first:
        run.wrap(optimizer, model, shard=True, backward_passes_per_step=2)
    for step in range(5):
        if step == 2:
            optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.02})
        model.zero_grad()
        run.backward(model, 2 * step)
        run.backward(model, 2 * step + 1)
        nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 0.1)
        optimizer.step()
        scheduler.step()
    return model.state_dict(), whole_state(run, optimizer)


@pytest.mark.parametrize("kind", ["AdamW", "fused"])
@matches_one_process
def test_a_scaler_skips_the_step_in_which_one_rank_overflows(run, kind):
    model = deep_network(2)
    optimizer = run.wrap(OPTIMIZERS[kind](model.parameters()), model, shard=True)
    scaler = torch.amp.GradScaler(DEVICE)
    for step in range(4):
        optimizer.zero_grad()
        losses = (batch_loss(model, r, step) * (1e38 if (r, step) == (1, 1) else 1) for r in run.ranks)
        scaler.scale(run.combine(losses)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    return model.state_dict(), whole_state(run, optimizer)


@matches_one_process
def test_parameters_that_some_ranks_or_none_use_and_a_rank_without_a_batch(run):
    model = deep_network(3)
    optimizer = run.sgd(model, shard=True)
    for step in range(5):
        optimizer.zero_grad()
        if step == 3:
            run.backward(model[0], step, only=[0])
        else:
            run.backward_each(lambda rank, step=step: model[1] if (rank, step) == (1, 1) else model[0], step)
        optimizer.step()
    return model.state_dict(), whole_state(run, optimizer)


@matches_one_process
def test_fewer_parameters_than_ranks_and_sparse_gradients(run):
    model = nn.Embedding(9, 2, sparse=True)
    optimizer = run.wrap(torch.optim.SparseAdam(model.parameters(), lr=0.1), model, shard=True)
    for step in range(3):
        optimizer.zero_grad()
        run.combine(model(torch.tensor([rank, step])).square().sum() for rank in run.ranks).backward()
        optimizer.step()
    return model.state_dict()


class LoggingAdam(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("with_closure", [False, True])
@matches_one_process
def test_closures_and_step_hooks_see_all_parameters(run, with_closure):
    model, seen = deep_network(2), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def look(*_):
        seen.append(torch.cat([p.detach().flatten() for p in optimizer.param_groups[0]["params"]]))

    optimizer.register_step_pre_hook(look)
    optimizer.register_step_post_hook(look)
    run.wrap(optimizer, model, shard=True)

    def closure():
        optimizer.zero_grad()
        loss = run.loss(model, len(seen))
        loss.backward()
        return loss

    for _ in range(3):
        if not with_closure:
            closure()
        optimizer.step(closure if with_closure else None)
    return seen


@matches_one_process
def test_a_subclass_that_calls_its_bases_step(run):
    model = deep_network(2)
    torch.optim.Adam(model.parameters())  # From now on the base's step runs the hooks too.
    run.train(model, run.wrap(LoggingAdam(model.parameters(), lr=0.01), model, shard=True))
    return model.state_dict()


@pytest.mark.parametrize("how", ["load everywhere", "load and broadcast", "broadcast", "wrap anew", "copy"])
@matches_one_process
def test_training_goes_on_from_a_consolidated_state(run, how):
    model = deep_network(2)
    optimizer = run.wrap(OPTIMIZERS["AdamW"](model.parameters()), model, shard=True)
    run.train(model, optimizer, range(2))
    if run.distributed and how != "broadcast":
        optimizer.consolidate_state_dict()
    if how.startswith("load"):
        checkpoint = saved(optimizer.state_dict())
        optimizer = run.wrap(OPTIMIZERS["AdamW"](model.parameters()), model, shard=True)
        if how == "load everywhere" or 0 in run.ranks:
            optimizer.load_state_dict(checkpoint)
    if how.endswith("broadcast"):
        run.broadcast(model, optimizer)
    if how == "copy":
        model, optimizer = copy.deepcopy((model, optimizer))
    if how in ("wrap anew", "copy"):
        run.wrap(optimizer, model, shard=how == "copy")
    run.train(model, optimizer, range(2, 4))
    return model.state_dict(), whole_state(run, optimizer)


@on_ranks
def test_a_state_moves_between_numbers_of_ranks_and_plain_optimizers():
    subset = hvd.add_process_set(all_ranks()[1:])
    expected = deep_network(2)
    model = copy.deepcopy(expected)
    reference = OPTIMIZERS["AdamW"](expected.parameters())
    checkpoint = saved(reference.state_dict())
    # All ranks train on the same batches, so their number makes no difference.
    same_data = Run(distributed=False, ranks=[0])
    for stage, process_set in enumerate([hvd.global_process_set, subset, None, hvd.global_process_set]):
        optimizer = OPTIMIZERS["AdamW"](model.parameters())
        if process_set is not None:
            hvd.DistributedOptimizer(optimizer, process_set=process_set, shard=True)
        optimizer.load_state_dict(checkpoint)
        same_data.train(model, optimizer, [stage])
        same_data.train(expected, reference, [stage])
        if process_set is not None:
            optimizer.consolidate_state_dict()
        checkpoint = saved(optimizer.state_dict())
        assert checkpoint["param_groups"] == reference.state_dict()["param_groups"]
        assert list(checkpoint["state"]) == list(reference.state_dict()["state"])
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@on_ranks
def test_a_share_is_never_passed_off_as_the_whole_state():
    model = network()
    optimizer = sharded(model)
    assert optimizer.state_dict()["state"] == {}
    for step in range(2):
        here().train(model, optimizer, [step])
        for use in (type(optimizer).state_dict, copy.deepcopy, hvd.DistributedOptimizer):
            with pytest.raises(RuntimeError, match=r"consolidate_state_dict\(\) on every rank"):
                use(optimizer)
        optimizer.consolidate_state_dict()
        assert len(optimizer.state_dict()["state"]) == 4


@on_ranks
def test_a_state_that_one_rank_loaded_is_an_error_until_it_is_broadcast():
    model = network()
    optimizer = sharded(model)
    here().train(model, optimizer, [0])
    optimizer.consolidate_state_dict()
    checkpoint = saved(optimizer.state_dict())
    here().train(model, optimizer, [1])
    if hvd.rank() == 1:
        optimizer.load_state_dict(checkpoint)
    for use in (optimizer.step, optimizer.consolidate_state_dict):
        with pytest.raises(hvd.HorovodInternalError, match="the state that rank 1 loaded"):
            use()
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    here().train(model, optimizer, [2])
    assert [entry["step"].item() for entry in whole_state(here(), optimizer).values()] == [2] * 4


@on_ranks
def test_learning_rates_that_differ_are_an_error():
    model = network()
    optimizer = sharded(model)
    optimizer.param_groups[0]["lr"] = 0.5 if hvd.rank() == 1 else 0.25
    with pytest.raises(
        hvd.HorovodInternalError, match=r"'lr' of parameter group 0 is 0.25 on rank 0 but 0.5"
    ):
        here().train(model, optimizer, [0])


@on_ranks
def test_tensors_pairs_and_swapped_numbers_that_differ_are_an_error_too():
    own, other = (0.5, 0.25) if hvd.rank() == 1 else (0.25, 0.5)
    for first, second in [
        ({"lr": torch.tensor(own, device="cpu")}, {}),
        ({"betas": (0.5, own)}, {}),
        ({"eps": own}, {"eps": other}),
    ]:
        model = deep_network(2)
        groups = [{"params": model[0].parameters(), **first}, {"params": model[1].parameters(), **second}]
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam(groups), shard=True)
        with pytest.raises(hvd.HorovodInternalError, match=f"'{next(iter(first))}' of parameter group 0 is"):
            here().train(model, optimizer, [0])


@pytest.mark.parametrize("thaws_late", [False, True])
@matches_one_process
def test_parameters_that_share_memory_get_both_updates(run, thaws_late):
    model = square_layers(4)
    model[1].weight = nn.Parameter(model[0].weight.detach().t(), requires_grad=not thaws_late)
    optimizer = run.sgd(model, shard=True)
    run.train(model, optimizer, [0])
    run.train(model.requires_grad_(True), optimizer, [1, 2])
    return model.state_dict(), whole_state(run, optimizer)


@on_ranks
def test_tying_the_parameters_of_different_owners_is_refused_until_a_new_wrap():
    model = square_layers(3)
    model[2].requires_grad_(False)
    optimizer = sharded(model)
    here().train(model, optimizer, [0])
    model[1].weight.data = model[0].weight.data
    with pytest.raises(ValueError, match="have come to share memory"):
        here().train(model.requires_grad_(True), optimizer, [1])
    optimizer.consolidate_state_dict()
    here().train(model, hvd.DistributedOptimizer(optimizer, shard=True), [2])
    assert len(set(hvd.allgather_object(model[0].weight.sum().item()))) == 1


class DecayByName(torch.optim.Optimizer):
    """It also moves the parameters that have no gradient."""

    def step(self):
        for group in self.param_groups:
            for name, parameter in zip(group["param_names"], group["params"]):
                parameter.data.mul_(1 - int(name[0]) / 10)


@matches_one_process
def test_an_optimizer_that_reads_names_and_needs_no_gradient(run):
    model = square_layers(4)
    names = [name for name, _ in model.named_parameters()]
    optimizer = DecayByName([{"params": model.parameters(), "param_names": names}], {})
    run.train(model, run.wrap(optimizer, model, shard=True), [0])
    model[2].requires_grad_(False)
    run.train(model, optimizer, [1])
    return model.state_dict(), optimizer.param_groups[0]["param_names"] == names


@on_ranks
def test_a_step_that_takes_a_global_norm_gets_one_warning():
    def clip(parameters, foreach):
        nn.utils.clip_grad_norm_(parameters, 0.1, foreach=foreach)

    def accumulate(parameters):
        total = torch.zeros(1)
        for parameter in parameters:
            total.add_(parameter.grad.data.square().sum())

    for prepare, expected in [
        (lambda parameters: clip(parameters, True), 1),
        (lambda parameters: clip(parameters, False), 1),
        (accumulate, 1),
        (lambda parameters: [clip(parameter, True) for parameter in parameters], 0),
        (lambda parameters: torch._foreach_norm([parameter.grad for parameter in parameters]), 0),
        (lambda parameters: torch.stack(parameters).norm(dim=(1, 2)), 0),
    ]:

        class Preparing(torch.optim.Adam):
            def step(self, prepare=prepare):
                prepare(self.param_groups[0]["params"])
                super().step()

        model = square_layers(2 * hvd.size())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            here().train(model, sharded(model, Preparing), range(2))
        can_watch = hasattr(TorchDispatchMode, "ignore_compile_internals")  # Not in old versions of torch.
        warned = sum("Preparing.step() computes one number" in str(w.message) for w in caught)
        assert warned == (expected if can_watch else 0)


@on_ranks
def test_join_is_an_error_only_while_others_step():
    model = network()
    optimizer = sharded(model)
    here().train(model, optimizer, [0])
    before = copy.deepcopy(model.state_dict())
    if hvd.rank() != 1:
        with pytest.raises(hvd.HorovodInternalError, match=r"shard=True: rank 1 called join\(\)"):
            here().train(model, optimizer, [1])
    hvd.join()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    here().train(model, optimizer, [2])


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner


@on_ranks
def test_what_cannot_be_sharded_is_refused_by_name():
    model = network()
    with pytest.raises(ValueError, match="LBFGS cannot be sharded"):
        sharded(model, torch.optim.LBFGS)
    with pytest.raises(ValueError, match="Lookahead cannot be sharded"):
        sharded(model, lambda parameters: Lookahead(momentum_sgd(parameters)))
    with pytest.raises(ValueError, match="Adasum"):
        sharded(model, op=hvd.Adasum)
    with pytest.raises(ValueError, match="shard is 2"):
        hvd.DistributedOptimizer(momentum_sgd(model.parameters()), shard=2)
    assert_runtime_works()


@on_ranks
def test_a_second_call_of_the_closure_is_refused():
    model = network()

    class Twice(torch.optim.Optimizer):
        def step(self, closure):
            closure()
            closure()

    optimizer = sharded(model, lambda parameters: Twice(parameters, {}))
    with pytest.raises(ValueError, match="Twice cannot be sharded"):
        optimizer.step(lambda: here().backward(model, 0))
    assert len(optimizer.param_groups[0]["params"]) == 4
