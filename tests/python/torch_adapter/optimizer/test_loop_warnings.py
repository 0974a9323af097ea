"""Loops that cannot give the result of one process are warned of, and loops like them that can are not."""

import contextlib
import re
import warnings

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from support.job import on_ranks, with_log
from support.training import Run, batch_loss, network, with_both_bucket_sizes


@contextlib.contextmanager
def warned_once(pattern=None):
    """With no pattern, there must be no warning."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield
    texts = [str(warning.message) for warning in seen if warning.category is RuntimeWarning]
    assert [bool(pattern and re.search(pattern, text)) for text in texts] == [True] * bool(pattern), texts


def start(**options):
    run, model = Run(distributed=True, ranks=[hvd.rank()]), network()
    return run, model, run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model, **options)


def clip_by_norm(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def clip_through_data(model):
    for parameter in model.parameters():
        parameter.grad.data.clamp_(-0.01, 0.01)


def clip_one_through_data(model):
    model[0].weight.grad.data.clamp_(-0.01, 0.01)


def clip_into_new_tensors(model):
    for parameter in model.parameters():
        parameter.grad = parameter.grad.clamp(-0.01, 0.01)


@pytest.mark.parametrize("clip", [clip_by_norm, clip_one_through_data, clip_into_new_tensors])
@pytest.mark.parametrize("synchronizes", [False, True])
@on_ranks
def test_clipping_on_a_short_window(clip, synchronizes):
    run, model, optimizer = start(backward_passes_per_step=3)
    with warned_once(None if synchronizes else r"still local.*synchronize\(\)"):
        for passes in [3, 3, 2] * 3:
            for index in range(passes):
                run.backward(model, index)
            if synchronizes:
                optimizer.synchronize()
            clip(model)
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("clip", [clip_by_norm, clip_through_data])
@on_ranks
def test_clipping_between_local_passes(clip):
    run, model, optimizer = start()
    with optimizer.no_sync():
        run.backward(model, 0)
    clip(model)
    with warned_once("still local"):
        run.backward(model, 1)


@pytest.mark.parametrize("set_to_none", [True, False])
@on_ranks
def test_clearing_local_gradients_is_no_edit(set_to_none):
    run, model, optimizer = start()
    with warned_once():
        for step in range(3):
            if hvd.rank() == 0:
                with optimizer.no_sync():
                    run.backward(model, 9)
            model.zero_grad(set_to_none=set_to_none)
            run.backward(model, step)
            clip_by_norm(model)
            optimizer.step()


@on_ranks
def test_clearing_some_local_gradients_is_no_edit_of_the_others():
    run, model, optimizer = start()
    with optimizer.no_sync():
        run.backward(model, 0)
    model[2].zero_grad(set_to_none=False)
    with warned_once():
        run.backward(model, 1)


@with_both_bucket_sizes
@pytest.mark.parametrize("clearing", ["optimizer", "model", "model, in place"])
@on_ranks
def test_an_extra_pass_on_one_rank(clearing):
    run, model, optimizer = start()
    with warned_once(r"different backward passes.*no_sync\(\)"):
        for step in range(3):
            if step == 2 and hvd.rank() == 0:
                run.backward(model, 9)
            (optimizer if clearing == "optimizer" else model).zero_grad(set_to_none="place" not in clearing)
            run.backward(model, step)
            optimizer.step()


@on_ranks
def test_a_batch_that_one_rank_drops_after_backward():
    run, model, optimizer = start()
    run.backward(model, 0)
    if hvd.rank() == 1:
        optimizer.zero_grad()
    with warned_once("different backward passes"):
        optimizer.step()


@on_ranks
def test_ranks_may_clear_in_different_ways_and_unequally_often():
    run, model, optimizer = start()
    with warned_once():
        for step in range(6):
            for _ in range(1 + hvd.rank()):
                (optimizer if hvd.rank() else model).zero_grad()
            run.backward(model, step)
            if step % 3:
                optimizer.step()


@pytest.mark.parametrize("steps_before", [0, 3])
@on_ranks
def test_updates_in_gradient_hooks(steps_before):
    run, model, optimizer = start()
    run.train(model, optimizer, range(steps_before))

    def update(parameter):
        parameter.data.sub_(parameter.grad, alpha=0.1)
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    with warned_once(r"(?s)weights differ after backward passes with no step.*hook"):
        for index in range(6):
            run.backward(model, index)


@on_ranks
def test_updates_by_hand_after_backward_need_no_step():
    run, model, _optimizer = start()
    with warned_once():
        for index in range(8):
            run.backward(model, index)
            for parameter in model.parameters():
                parameter.data.sub_(parameter.grad, alpha=0.1)
            model.zero_grad()


@pytest.mark.parametrize("setting", ["lr", "momentum"])
@on_ranks
def test_hyperparameters_that_part_late_stop_the_next_step(setting):
    run, model, optimizer = start()
    optimizer.param_groups[0]["momentum"] = 0.5
    run.train(model, optimizer, range(30))
    optimizer.param_groups[0][setting] /= 1 + hvd.rank()
    with warned_once("learning rates or other hyperparameters differ in step 31"):
        run.train(model, optimizer, [30])
    with pytest.raises(hvd.HorovodInternalError, match=r"(?s)before step 32.*differed in step 31"):
        run.train(model, optimizer, [31])


@on_ranks
def test_equal_hyperparameters_of_different_types():
    run, model, optimizer = start()
    optimizer.param_groups[0].update(lr=torch.tensor(0.5) if hvd.rank() else 0.5, note=float(hvd.rank()))
    optimizer.param_groups[0]["weight_decay"] = 0.0 if hvd.rank() else 0
    with warned_once():
        run.train(model, optimizer)


class LocalAscent(torch.optim.SGD):
    """Sharpness-aware: the closure runs on weights that each rank has moved by its own gradient."""

    puts_back = True

    def step(self, closure):
        weights = self.param_groups[0]["params"]
        kept = [weight.detach().clone() for weight in weights]
        for weight in weights:
            weight.data.add_(weight.grad, alpha=0.05)
        self.zero_grad()
        closure()
        for weight, old in zip(weights, kept if self.puts_back else []):
            weight.data.copy_(old)
        super().step()


@on_ranks
def test_weights_may_differ_while_a_closure_runs_but_not_afterwards():
    def train(puts_back):
        model = network()
        optimizer = hvd.DistributedOptimizer(LocalAscent(model.parameters(), lr=0.1))
        optimizer.puts_back = puts_back
        for step in range(3):
            optimizer.zero_grad()
            with optimizer.no_sync():
                batch_loss(model, hvd.rank(), step).backward()
            optimizer.step(lambda step=step: batch_loss(model, hvd.rank(), step).backward())

    with warned_once():
        train(puts_back=True)
    with pytest.raises(hvd.HorovodInternalError, match=r"weights differ after step\(\)"):
        train(puts_back=False)


def end_after_training(ending):
    run, model, optimizer = start()
    run.train(model, optimizer, range(9))
    if "drift" in ending:
        model[0].bias.data.add_(hvd.rank() == 1)
    run.train(model, optimizer, range(2))
    if ending == "load on rank 0" and hvd.rank() == 0:
        model.load_state_dict(network().state_dict())
    if ending == "drift, dropped":
        del optimizer
    hvd.shutdown()
    hvd.init()


@pytest.mark.every_backend
@pytest.mark.parametrize("ending", ["drift", "drift, dropped", "equal", "load on rank 0"])
def test_weights_are_compared_at_the_end_of_the_job(job, ending):
    outcomes = job.run(with_log, {"call": end_after_training, "ending": ending})
    count = sum(log.count("weights differ at the end of the job") for _, log in outcomes)
    assert count == ("drift" in ending)
