"""`TorchState` and `ElasticSampler` within one start of the ranks."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hvdcpp.torch as hvd
from hvdcpp._elastic import counters
from hvdcpp.common.exceptions import HostsUpdatedInterrupt
from hvdcpp.torch import elastic
from hvdcpp.torch.elastic.state import StateHandler, get_handler_registry, set_handler_registry
from support.job import on_ranks
from support.setups import shared_memory

pytestmark = pytest.mark.parametrize("job", [shared_memory(2)], ids=str, indirect=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def model_and_optimizer(**options):
    torch.manual_seed(hvd.rank())
    model = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(300))
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.1 + hvd.rank()), **options)
    return model, optimizer


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4, 300)).sum(0).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("shard", [False, True])
@on_ranks
def test_restore_goes_back_to_the_commit_in_place_any_number_of_times(shard):
    model, optimizer = model_and_optimizer(shard=shard)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    generator, scale = torch.Generator(), torch.ones(2, requires_grad=True)
    state = elastic.TorchState(model, optimizer, schedule=schedule, generator=generator, scale=scale, seen=[])
    state.sync()

    def advance():
        step(model, optimizer)
        schedule.step()
        scale.detach().add_(1)
        state.seen.append(torch.rand((), generator=generator).item())

    def everything():
        optimizer.consolidate_state_dict()
        moments, rate = optimizer.state_dict()["state"], optimizer.param_groups[0]["lr"]
        parts = [
            model.state_dict(),
            moments,
            rate,
            schedule.last_epoch,
            generator.get_state(),
            scale,
            state.seen,
        ]
        return copy.deepcopy(parts)

    advance()
    state.commit()
    committed = everything()
    for _ in range(2):
        advance()
        state.restore()
        assert_same(everything(), committed)


@on_ranks
def test_sync_takes_rank_zeros_present_state_and_saves_it():
    model, optimizer = model_and_optimizer()
    state = elastic.TorchState(model, optimizer, epoch=0)
    state.epoch = 10 + hvd.rank()
    first = hvd.broadcast_object(copy.deepcopy(model.state_dict()))
    state.sync()
    step(model, optimizer)
    state.epoch = -1
    state.restore()
    assert_same(model.state_dict(), first)
    assert (state.epoch, optimizer.param_groups[0]["lr"], len(optimizer.state)) == (10, 0.1, 0)


@on_ranks
def test_values_come_back_with_their_types_and_layouts():
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tensors = {
        "image": image,
        "gaps": torch.arange(12).view(3, 4)[:, ::2],
        "repeated": torch.ones(1).expand(5),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "empty": torch.zeros(0, 3),
        "small": torch.randn(3).bfloat16(),
        "flag": torch.tensor(True),
        "sparse": torch.eye(3).to_sparse(),
    }
    expected = copy.deepcopy(tensors)
    array = np.asfortranarray(np.arange(6).reshape(2, 3))
    state = elastic.TorchState(tensors=tensors, tied=[image, image], array=array, twice=lambda x: 2 * x)
    image.zero_()
    array[:] = 0
    state.restore()
    assert_same(state.tensors, expected)
    assert state.tensors["image"].is_contiguous(memory_format=torch.channels_last)
    assert state.tied[0] is state.tied[1]
    assert (state.array.tolist(), state.array.flags.writeable) == ([[0, 1, 2], [3, 4, 5]], True)
    assert state.twice(2) == 4


@on_ranks
def test_a_save_that_fails_keeps_the_one_before():
    state = elastic.TorchState(item=1)
    state.item = (number for number in range(3))
    with pytest.raises(TypeError, match="pickle"):
        state.commit()
    state.restore()
    assert state.item == 1


@pytest.mark.parametrize("failure", ["value", "object", "interrupt"])
@on_ranks
def test_a_commit_that_fails_after_some_parts_are_saved_changes_none(failure):
    class Fragile:
        error = None

        def state_dict(self):
            if self.error:
                raise self.error
            return {}

        def load_state_dict(self, _):
            pass

    class Subclass(elastic.TorchState):
        def save(self):
            self.rebound = self.step
            vars(self).setdefault("in_place", torch.zeros(())).fill_(self.step)
            super().save()

    model, optimizer = model_and_optimizer(shard=True)
    state = Subclass(model, optimizer, fragile=Fragile(), step=1, log=None)
    state.sync()
    committed = copy.deepcopy(model.state_dict())
    step(model, optimizer)
    state.step = 2
    if failure == "value":
        state.log = (line for line in ())
    else:
        state.fragile.error = {"object": TypeError, "interrupt": KeyboardInterrupt}[failure]
    with pytest.raises((TypeError, KeyboardInterrupt)):
        state.commit()
    state.restore()
    assert_same(model.state_dict(), committed)
    assert (state.step, state.rebound, state.in_place.item(), len(optimizer.state)) == (1, 1, 1, 0)


@on_ranks
def test_objects_in_containers_and_those_assigned_later_are_synced_and_restored_in_place():
    model, optimizer = model_and_optimizer()
    state = elastic.TorchState(nets={"all": [model], "first": model[0]}, best=None)
    state.optimizer = optimizer
    if hvd.rank() == 0:
        state.best = copy.deepcopy(model)
    state.sync()
    assert_same(state.best.state_dict(), model.state_dict())
    step(model, optimizer)
    state.nets.clear()
    state.restore()
    assert state.nets == {"all": [model], "first": model[0]}
    assert state.optimizer is optimizer
    assert (optimizer.param_groups[0]["lr"], len(optimizer.state)) == (0.1, 0)
    assert_same(model.state_dict(), state.best.state_dict())


@pytest.mark.parametrize("shard", [False, True])
@on_ranks
def test_restore_takes_back_a_group_that_was_added_since_the_commit(shard):
    model = nn.Sequential(nn.Linear(300, 300).requires_grad_(False), nn.Linear(300, 2))
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model[1].parameters()), shard=shard)
    state = elastic.TorchState(model, optimizer)
    state.sync()
    step(model, optimizer)
    state.commit()
    results = []
    for _ in range(2):
        torch.manual_seed(hvd.rank())
        optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
        step(model, optimizer)
        results.append(copy.deepcopy(model.state_dict()))
        state.restore()
        assert (len(optimizer.param_groups), model[0].weight.requires_grad) == (1, False)
    assert_same(*results)


@on_ranks
def test_what_could_not_come_back_from_a_restart_is_warned_of():
    model, optimizer = model_and_optimizer()
    with pytest.warns(UserWarning, match="Use a TorchState"):
        elastic.ObjectState(optimizers=[optimizer])

    state = elastic.TorchState(model, optimizer, later=None)
    elastic.run(lambda _: None)(state)
    state.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.add_param_group({"params": nn.Linear(1, 1).parameters()})
    state.later = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)
    state.save()
    with pytest.warns(UserWarning, match="restart") as caught:
        state._commit_parts()
    for fragment, warning in zip(
        ["state.schedule will not", "'later[0]' would train copies", "has gained"], caught
    ):
        assert fragment in str(warning.message)
    assert len(caught) == 3


@on_ranks
def test_a_module_that_keeps_what_it_loads_cannot_change_the_commit():
    class Counting(torch.nn.Linear):
        def get_extra_state(self):
            return self.counts

        def set_extra_state(self, counts):
            self.counts = counts

    model = Counting(1, 1)
    model.counts = torch.zeros(2)
    state = hvd.elastic.TorchState(model)
    for _ in range(2):
        state.restore()
        assert model.counts.tolist() == [0, 0]
        model.counts += 1


@on_ranks
def test_an_assigned_module_is_saved_and_restored_in_place():
    state = elastic.TorchState(nn.Linear(1, 1))
    state.model = other = nn.Linear(2, 2)
    weight = other.weight.detach().clone()
    nn.init.zeros_(other.weight)
    state.restore()
    assert state.model is other
    assert_same(other.weight.detach(), weight)


@on_ranks
def test_the_first_matching_handler_of_the_registry_wins():
    class SetHandler(StateHandler):
        def save(self):
            self._saved = set(self.value)

        def restore(self):
            self.value.intersection_update(self._saved)

    registry, members = get_handler_registry(), {1}
    set_handler_registry([(set, SetHandler), *registry, (set, StateHandler)])
    try:
        state = elastic.TorchState(members=members)
    finally:
        set_handler_registry(registry)
    members.add(2)
    state.restore()
    assert members == {1}


@on_ranks
def test_run_works_in_a_plain_job():
    state, events = elastic.TorchState(epoch=hvd.rank()), []
    state.register_reset_callbacks([lambda: events.append("reset")])

    @elastic.run
    def train(state, result):
        events.append(state.epoch)
        state.epoch += 1
        state.commit(wait=True)
        state.check_host_updates()
        if state.epoch == 1:
            raise HostsUpdatedInterrupt(skip_sync=False)
        return result

    assert train(state, result="done") == "done"
    assert events == [0, "reset", 1]


@on_ranks
def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="'commit' is one of its methods"):
        elastic.TorchState(commit=1)
    with pytest.raises(ValueError, match="Pass a State"):
        elastic.run(print)(nn.Linear(1, 1))
    with pytest.raises(ValueError, match="not a subclass of StateHandler"):
        set_handler_registry([(int, int)])


@on_ranks
def test_the_sampler_divides_what_is_left_and_pads_by_cycling():
    sampler = elastic.ElasticSampler(range(9), shuffle=False)
    assert hvd.allgather_object(list(sampler)) == [[0, 2, 4, 6, 8], [1, 3, 5, 7, 0]]
    sampler.record_batch(0, 2)
    assert (len(sampler), sampler.state_dict()) == (5, {"epoch": 0, "processed_num": 4})
    sampler.reset()
    assert hvd.allgather_object(list(sampler)) == [[4, 6, 8], [5, 7, 4]]
    sampler.record_batch(1, 2)
    sampler.reset()
    assert list(sampler) == [8]
    sampler.record_batch(2, 2)
    sampler.reset()
    assert (sampler.processed_num, len(sampler), list(sampler)) == (9, 0, [])
    sampler.set_epoch(0)
    assert len(sampler) == 5


@on_ranks
def test_the_order_follows_from_the_seed_and_the_epoch_in_every_release():
    sampler = elastic.ElasticSampler(range(8), seed=3)
    sampler.set_epoch(4)
    assert hvd.allgather_object(list(sampler)) == [[6, 2, 0, 1], [7, 4, 3, 5]]


@pytest.mark.parametrize("is_in_loop", [False, True])
@on_ranks
def test_a_resumed_loop_draws_the_numbers_of_an_undisturbed_one(is_in_loop):
    """A DataLoader draws a seed as a loop begins, and a script may commit before it records a batch."""
    sampler = elastic.ElasticSampler(range(8))
    loader = DataLoader(range(8), sampler=sampler)
    list(loader)  # A loop that has ended, such as the last validation, must not count.
    batches = iter(loader) if is_in_loop else None
    if is_in_loop:
        next(batches)
    position, generator = sampler._position(), torch.get_rng_state()
    if not is_in_loop:
        next(iter(loader))
    expected = torch.rand(1)

    torch.set_rng_state(generator)
    resumed = elastic.ElasticSampler(range(8))
    resumed._resume(position)
    next(iter(DataLoader(range(8), sampler=resumed)))
    assert_same(torch.rand(1), expected)


@on_ranks
def test_counters_move_with_the_scripts_place_but_not_with_a_repeated_step():
    model, optimizer = model_and_optimizer()
    schedule, sampler = torch.optim.lr_scheduler.StepLR(optimizer, 1), elastic.ElasticSampler(range(8))
    state = elastic.TorchState(
        model, optimizer, schedule=schedule, sampler=sampler, epoch=torch.tensor(0), loss=torch.ones(3)
    )

    def place():
        state.save()
        return counters.checksum(state._counter_holders())

    state.sync()
    first = place()
    step(model, optimizer)
    schedule.step()
    state.loss += 1
    assert place() == first
    sampler.record_batch(0, 1)
    second = place()
    state.epoch += 1
    assert len({first, second, place()}) == 3


@on_ranks
def test_a_module_in_a_container_gets_back_the_data_outside_its_state_dict():
    metric = nn.Sequential(nn.Module())
    inner, shared, rank = metric[0], ["setting"], hvd.rank()
    vars(inner).update(total=torch.tensor(rank + 1.0), count=0, seen=[], rank=rank, shared=shared, head=None)
    state = elastic.TorchState(metrics={"loss": metric})

    def update(value):
        inner.total += value
        inner.count += value
        inner.seen.append(value)

    update(10 + rank)
    state.commit()
    update(100)
    metric.eval()
    state.restore()
    assert state.metrics["loss"] is metric
    assert inner.training
    assert (inner.total.item(), inner.count, inner.seen) == (11 + 2 * rank, 10 + rank, [10 + rank])

    head = inner.head = nn.ReLU()
    state.sync()
    assert (inner.total.item(), inner.count, inner.seen, inner.rank) == (11, 10, [10], rank)
    assert inner.shared is shared
    assert inner.head is head


@on_ranks
def test_a_schedulers_new_function_that_does_not_pickle_does_not_stop_a_commit():
    model, optimizer = model_and_optimizer()
    schedule = torch.optim.lr_scheduler.LambdaLR
    state = elastic.TorchState(model, optimizer, schedule=schedule(optimizer, lambda _: 1))
    state._begin_run()
    factors = (0.5 for _ in range(2))
    state.schedule = schedule(optimizer, lambda _: next(factors))
    with pytest.warns(UserWarning, match="state.schedule has a new function that does not pickle"):
        assert "rebuilt" not in state._commit_parts()
