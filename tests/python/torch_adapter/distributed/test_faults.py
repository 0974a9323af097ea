"""Ranks that disagree, deadlock, die or leave work behind."""

import importlib
import os
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hvdcpp.torch as hvd
from support.distributed import in_world, world
from support.script import alone, run_script


def line_below(distance=1):
    return f"{__file__}:{sys._getframe(1).f_lineno + distance}"


@in_world
def test_a_disagreement_names_the_ranks_and_the_line():
    rank = dist.get_rank()
    line = line_below(2)
    with pytest.raises(hvd.HorovodInternalError, match=r"number of elements.*\n  rank 0: +\[1\]") as caught:
        dist.all_reduce(torch.ones(1 + rank))
    assert f"Rank {rank} made this call at {line}." in str(caught.value)

    line = line_below()
    work = dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM, async_op=True)
    for wait in (work.get_future().then(lambda future: future.value()).wait, work.wait, work.wait):
        with pytest.raises(RuntimeError, match="disagree on the op") as caught:
            wait()
        assert line in str(caught.value)

    with pytest.raises(RuntimeError, match="disagree on the dimensions of a sparse tensor"):
        dist.all_reduce(torch.ones(1 + rank).to_sparse())
    dist.barrier()


@in_world
def test_ddp_trains_on_after_a_disagreement():
    model = DistributedDataParallel(torch.nn.Linear(2, 1))

    def step():
        model.zero_grad()
        model(torch.ones(2)).sum().backward()

    for _ in range(2):  # The second one rebuilds the buckets.
        step()
    with pytest.raises(hvd.HorovodInternalError, match="disagree on the kind"):
        step() if dist.get_rank() == 0 else dist.barrier()
    step()
    torch.testing.assert_close(model.module.bias.grad, torch.ones(1))


def own_hook(_, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda future: future.value()[0])


def deadlock_in_backward(has_hook):
    with pytest.raises(RuntimeError, match="deadlock") as caught, world():  # noqa: PT012
        model, other = DistributedDataParallel(torch.nn.Linear(2, 2)), dist.new_group()
        if has_hook:
            model.register_comm_hook(None, own_hook)
        for _ in range(2):  # Completing these futures must leave the check on.
            model(torch.ones(2)).sum().backward()
            if hvd.rank() > 0:
                time.sleep(0.02)
            dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: None).wait()
        loss = model(torch.ones(2)).sum()
        line = line_below()
        loss.backward() if hvd.rank() == 0 else dist.barrier(other)
    hvd.shutdown()
    hvd.init()
    return line, str(caught.value), isinstance(caught.value, hvd.HorovodInternalError)


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_deadlock_in_ddp_names_each_ranks_line(job, has_hook):
    for line, message, is_our_error in job.run(deadlock_in_backward, {"has_hook": has_hook}):
        assert is_our_error or has_hook
        assert "rank 0 waits in allreduce" in message
        assert message.count(f"at {line}, for") == 2


def in_two_forks(main):
    """Runs `main(rank)` as two whole programs, for the price of one import of torch."""
    assert "hvdcpp.torch" not in sys.modules
    if not hasattr(dist.Backend, "_ensure_backend_registered"):  # Otherwise the entry point must suffice.
        importlib.import_module("hvdcpp.torch")
    rank = int(os.fork() == 0)
    dist.init_process_group("hvdcpp", f"file://{sys.argv[0]}.store", rank=rank, world_size=2)
    main(rank)
    if rank == 0:
        print("rank 1 ended with", os.waitstatus_to_exitcode(os.wait()[1]))


# The name puts these tests among those that also run on the oldest torch.
whole_programs = pytest.mark.parametrize("launcher", [alone()], ids=["shm-2-forked"])


def die_during_training(rank):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    if rank == 1:
        dist.recv(torch.ones(1), 0)
        os._exit(3)
    future = dist.barrier(dist.group.WORLD, async_op=True).get_future()
    dist.isend(torch.ones(1), 1)
    for wait in (loss.backward, future.wait):
        with pytest.raises(RuntimeError, match=r"(?s)rank 1.*Rank 0 made this call at .*test_faults"):
            wait()
    dist.destroy_process_group()


@whole_programs
def test_a_dead_rank_fails_ddp_and_futures(launcher):
    finished = run_script(launcher, in_two_forks, die_during_training)
    assert finished.exit_code == 0
    assert "rank 1 ended with 3" in finished.output


def listen(source):
    try:
        dist.recv(torch.ones(1), source, tag=1)
    except RuntimeError:
        time.sleep(0.1)  # Python would have finalised by now.
        print("the listener has ended", flush=True)


def exit_with_pending_work(rank):
    tensor = torch.ones(1)
    if rank == 1:
        threading.Thread(target=listen, args=[0], daemon=True).start()
        time.sleep(0.1)
        dist.isend(torch.full((1,), 7.0), 0, tag=2)
    dist.irecv(torch.ones(1), 1 - rank).get_future().then(lambda _: None)
    if rank == 1:
        dist.all_reduce(tensor, async_op=True).get_future().then(lambda _: time.sleep(0.1))
    else:
        time.sleep(0.5)  # Rank 1 is at its exit by now.
        dist.all_reduce(tensor)
        time.sleep(0.1)
        dist.recv(message := torch.zeros(1), 1, tag=2)
        assert message == 7
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: dist.barrier())
        print("sum", tensor.item())


@whole_programs
def test_an_exit_with_pending_work_is_clean(launcher):
    finished = run_script(launcher, in_two_forks, exit_with_pending_work)
    assert finished.exit_code == 0
    for text in ("sum 2.0", "the listener has ended", "rank 1 ended with 0"):
        assert text in finished.output
    assert "Traceback" not in finished.output
