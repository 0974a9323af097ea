"""Threads, finalizers and signal handlers that meet a reduction which is under way."""

import copy
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
from torch import nn

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.setups import shared_memory
from support.tensors import all_ranks, assert_runtime_works

# Each weight of `Weights` then has a bucket of its own, and all but the first leave during backward.
with_small_buckets = pytest.mark.parametrize(
    "environment", [{"HOROVOD_FUSION_THRESHOLD": "4096"}], ids=["small-buckets"]
)


class Interceptor:
    """A compressor that changes no value, and runs a test's action once from inside the reducer."""

    def __init__(self):
        self.on_compress, self.on_decompress = [], []

    def compress(self, tensor):
        if self.on_compress:
            self.on_compress.pop()()
        return tensor.clone(), None

    def decompress(self, tensor, _context):
        if self.on_decompress:
            self.on_decompress.pop()()
        return tensor


class Weights:
    """Three weights and their wrapped optimizer, after a first step."""

    def __init__(self, **options):
        self.all = [torch.zeros(1024, requires_grad=True) for _ in range(3)]
        self.optimizer = hvd.DistributedOptimizer(torch.optim.SGD(self.all, lr=0), op=hvd.Sum, **options)
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def loss(self, *indices):
        return sum(self.all[index].sum() for index in indices) * (hvd.rank() + 1)

    def backward(self):
        self.loss(0, 1, 2).backward()

    def backward_with_a_pause(self, action):
        """Reports the last weight's gradient, calls `action`, and reports that of the first."""
        first = self.all[0] * 1
        first.register_hook(lambda _: action())
        (first.sum() * (hvd.rank() + 1) + self.loss(2)).backward()

    def assert_reduced(self, ranks=None):
        total = sum(rank + 1 for rank in ranks or all_ranks())
        assert [weight.grad.unique().tolist() for weight in self.all] == [[total]] * 3


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


@with_small_buckets
@pytest.mark.parametrize("job", [shared_memory(2)], indirect=True, ids=str)
@pytest.mark.parametrize("ending", ["backward raises", "the optimizer is dropped"])
@on_ranks
def test_other_threads_run_while_a_bucket_in_transfer_is_given_up(ending):
    """Rank 1 stops once it has asked for a bucket, so that the transfer on rank 0 cannot end."""
    weights = Weights()
    pid = hvd.broadcast_object(os.getpid(), 1)
    pool = ThreadPoolExecutor()

    def meet():
        hvd.allreduce(torch.ones(1), name="afterwards")

    def pause():
        if hvd.rank() == 0:
            time.sleep(0.3)  # If the transfer has not begun by then, there is nothing to wait for.
            threading.Timer(1, os.kill, (pid, signal.SIGCONT)).start()
        else:
            hvd.barrier()
            os.kill(pid, signal.SIGSTOP)
        if ending == "the optimizer is dropped":
            del weights.optimizer
        raise ZeroDivisionError

    if hvd.rank() == 0:
        hvd.barrier()
        while not is_stopped(pid):
            time.sleep(0.01)
        # This thread runs the transfer while it waits, and needs the GIL to look for signals.
        meeting = pool.submit(meet)
    with pytest.raises(ZeroDivisionError):
        weights.backward_with_a_pause(pause)
    (meeting if hvd.rank() == 0 else pool.submit(meet)).result()
    pool.shutdown()
    assert_runtime_works()


@with_small_buckets
@on_ranks
def test_hooks_on_two_threads_take_turns():
    """Autograd runs the hooks of a model that is on both the CPU and a GPU on two threads."""
    interceptor, second, overlapped = Interceptor(), [], []
    weights = Weights(compression=interceptor)
    loss = weights.loss(1)
    with ThreadPoolExecutor() as pool:

        def report_on_another_thread():
            second.append(pool.submit(loss.backward))
            overlapped.extend(wait(second, timeout=0.3).done)

        interceptor.on_compress.append(report_on_another_thread)
        weights.backward_with_a_pause(lambda: second[0].result())
    assert not overlapped
    weights.assert_reduced()


@with_small_buckets
@on_ranks
def test_a_second_thread_that_trains_is_refused_and_leaves_the_first_unharmed():
    interceptor, errors = Interceptor(), []
    weights, other = Weights(compression=interceptor), Weights()
    with weights.optimizer.no_sync():
        weights.backward()
    with ThreadPoolExecutor() as pool:
        interceptor.on_decompress.append(lambda: errors.append(pool.submit(other.backward).exception()))
        weights.optimizer.synchronize()
    assert "two threads train at the same time" in str(errors[0])
    weights.assert_reduced()


@on_ranks
def test_two_threads_may_step_at_once_on_different_process_sets():
    subset, interceptor = hvd.add_process_set(all_ranks()[1:]), Interceptor()
    weights, other = Weights(compression=interceptor), Weights(process_set=subset)
    with weights.optimizer.no_sync(), other.optimizer.no_sync():
        weights.backward()
        other.backward()
    with ThreadPoolExecutor() as pool:
        interceptor.on_decompress.append(lambda: pool.submit(other.optimizer.step).result())
        weights.optimizer.step()
    weights.assert_reduced()
    other.assert_reduced(subset.ranks if subset.included() else [hvd.rank()])


@with_small_buckets
@pytest.mark.parametrize("thread", ["the same", "another"])
@on_ranks
def test_an_optimizer_may_be_dropped_in_the_middle_of_a_reduction(thread):
    interceptor = Interceptor()
    weights = Weights(compression=interceptor)
    newer = [hvd.DistributedOptimizer(torch.optim.SGD(weights.all[:1], lr=0), op=hvd.Sum)]
    with ThreadPoolExecutor() as pool:
        drop = newer.clear if thread == "the same" else lambda: pool.submit(newer.clear).result()
        interceptor.on_decompress.append(drop)
        weights.loss(1, 2).backward()
    assert not newer
    weights.optimizer.zero_grad()
    weights.backward()
    weights.assert_reduced()


@with_small_buckets
@on_ranks
def test_a_signal_handler_that_steps_inside_a_hook_is_refused():
    interceptor, errors = Interceptor(), []
    weights = Weights(compression=interceptor)

    def handler(*_):
        with pytest.raises(hvd.HorovodInternalError, match="signal handler") as raised:
            weights.optimizer.step()
        errors.append(raised.type)

    earlier = signal.signal(signal.SIGUSR2, handler)
    try:
        interceptor.on_compress.append(lambda: signal.raise_signal(signal.SIGUSR2))
        weights.backward()
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert errors
    weights.assert_reduced()


@on_ranks
def test_a_rank_that_goes_on_after_its_wait_was_interrupted_is_an_error_on_all(tmp_path):
    interceptor, mark = Interceptor(), tmp_path / "interrupted"
    weights = Weights(compression=interceptor)

    def handler(_signal, frame):
        is_waiting = frame.f_globals["__name__"].endswith("_optimizer.passes")
        if is_waiting and not mark.exists():
            mark.touch()
            raise ZeroDivisionError

    def keep_signalling():
        while not mark.exists():
            os.kill(os.getpid(), signal.SIGUSR2)
            time.sleep(0.05)

    if hvd.rank() == 0:
        signaller = threading.Thread(target=keep_signalling)
        interceptor.on_compress.append(signaller.start)
        earlier = signal.signal(signal.SIGUSR2, handler)
        with pytest.raises(ZeroDivisionError):
            weights.backward()
        signaller.join()
        signal.signal(signal.SIGUSR2, earlier)
        weights.optimizer.zero_grad()
    else:
        while not mark.exists():
            time.sleep(0.01)
        weights.backward()
    with pytest.raises(hvd.HorovodInternalError, match=r"interrupted backward\(\) on rank 0"):
        weights.optimizer.step()


@on_ranks
def test_a_state_dict_taken_in_the_middle_of_a_step_is_whole():
    torch.manual_seed(0)
    model, checkpoints = nn.Linear(1024, 512), []
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))

    class SavingAtEachOperation(torch.overrides.TorchFunctionMode):
        """A signal handler can run between any two of the update's operations."""

        def __torch_function__(self, function, _types, args=(), kwargs=None):
            if function.__name__.removeprefix("_foreach_") in ("lerp_", "addcdiv_"):
                checkpoints.append(optimizer.state_dict())
            return function(*args, **(kwargs or {}))

    model(torch.ones(1024)).sum().backward()
    optimizer.step()
    with SavingAtEachOperation():
        optimizer.step()
    assert checkpoints
    for checkpoint in checkpoints:
        assert [state["exp_avg"].shape for state in checkpoint["state"].values()] == [(512, 1024), (512,)]
        torch.optim.Adam(model.parameters()).load_state_dict(copy.deepcopy(checkpoint))


def wrapped(weight, **options):
    return hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), **options)


def while_the_main_thread_reduces(interceptor, action):
    """Has `action` run to its end on another thread, while this one holds the training lock."""
    results = []

    def run():
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(action).result())

    interceptor.on_decompress.append(run)
    return results


@on_ranks
def test_another_thread_may_wrap_an_optimizer_or_call_grad_during_a_reduction():
    first, second, interceptor = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1)), Interceptor()
    optimizer = wrapped(first, op=hvd.Sum, compression=interceptor)
    first.sum().backward()  # With Sum, this gives the parameter a guard.
    optimizer.zero_grad()
    results = while_the_main_thread_reduces(
        interceptor, lambda: (torch.autograd.grad(first.sum(), [first]), wrapped(second, op=hvd.Sum))
    )
    first.sum().backward()
    second.sum().backward()
    assert results[0][0][0].item() == 1
    assert (first.grad.item(), second.grad.item()) == (hvd.size(), hvd.size())


@on_ranks
def test_a_pass_that_ends_while_another_thread_reduces_is_refused_and_not_left_local():
    first, second, interceptor = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1)), Interceptor()
    optimizers = wrapped(first), wrapped(second, compression=interceptor)
    second.grad = torch.ones(1)
    in_closure, has_reported, is_reducing, has_ended = (threading.Event() for _ in range(4))

    def hand_over(signal_first, then_wait_for):
        signal_first.set()
        then_wait_for.wait()

    interceptor.on_decompress.append(lambda: hand_over(is_reducing, has_ended))
    first.register_post_accumulate_grad_hook(lambda _: hand_over(has_reported, is_reducing))
    other = threading.Thread(target=optimizers[1].step, args=[lambda: hand_over(in_closure, has_reported)])
    other.start()
    in_closure.wait()
    try:
        with pytest.raises(hvd.HorovodInternalError, match="two threads train"):
            first.sum().backward()
    finally:
        has_ended.set()
        other.join()
