"""What a step asks of the GPU and of the host's threads must not grow with the number of parameters."""

import pytest
import torch

import hvdcpp.torch as hvd
from hvdcpp.torch._sharding import shares
from support import costs
from support.costs import FEW, LOOPS, MANY, STEPS_BEFORE_CHECK, Trainer
from support.emulation import host_waits, work_of
from support.job import on_ranks

PLAIN = LOOPS[0]
ON_GPU = [loop for loop in LOOPS if loop.name in ("plain", "fp16", "no-sync", "channels-last")]
OF_THREADS = ["hand-off", "NCCL starts a thread", "new thread", "sleep"]

with_four_buckets = pytest.mark.parametrize("environment", [costs.ENVIRONMENT], ids=["four-buckets"])


def added_work(loop, count):
    """What the wrapper adds to a step that compares the replicas, and to the steady step after it."""
    plain = work_of(Trainer(loop, count, is_wrapped=False).take_steps(1).step)
    wrapped = Trainer(loop, count).take_steps(STEPS_BEFORE_CHECK)
    checking, steady = work_of(wrapped.step) - plain, work_of(wrapped.step) - plain
    if hvd.local_size() < hvd.size():
        # MPI can only be polled, so a rank sleeps while it waits for another host to make the same call.
        del checking["sleep"], steady["sleep"]
    return checking, steady


@with_four_buckets
@pytest.mark.parametrize("loop", ON_GPU, ids=str)
@on_ranks
def test_launches_hand_offs_and_host_waits(loop):
    checking, steady = added_work(loop, FEW)
    assert steady["ncclAllReduce"] == 4
    assert set(steady) <= {"ncclAllReduce", "kernel"}
    assert steady["kernel"] <= 2 * 4
    assert host_waits(checking) == 1
    assert not checking.keys() & OF_THREADS
    assert added_work(loop, MANY) == (checking, steady)


@pytest.mark.parametrize("environment", [{}], ids=["one-bucket"])
@on_ranks
def test_a_bucket_of_many_gradients_is_packed_by_one_launch():
    _, steady = added_work(PLAIN, MANY)
    assert steady == {"kernel": 2, "ncclAllReduce": 1}


@with_four_buckets
@pytest.mark.parametrize("loop", ON_GPU[:2], ids=str)
@on_ranks
def test_python_does_not_grow(loop):
    # A default device makes torch run Python for every method of a tensor.
    torch.set_default_device(None)
    try:
        assert 0 < costs.added_python(loop, 72) <= costs.added_python(loop, FEW)
    finally:
        torch.set_default_device("cuda")


@on_ranks
def test_the_replica_check_still_names_the_parameter():
    trainer = Trainer(PLAIN, 72)
    trainer.weights[40].detach()[-1, 1] += hvd.rank() % 2
    with pytest.raises(hvd.HorovodInternalError, match=r"differ before step 1, in parameter '[^']*\.40'\."):
        trainer.step()


def uneven_passes(count):
    """Rank 0 runs a second pass, so it takes checksums of its gradients."""
    trainer = Trainer(PLAIN, count).take_steps(2)
    trainer.optimizer.zero_grad()

    def rest_of_step():
        trainer.backward()
        if hvd.rank() == 0:
            trainer.backward()
        trainer.optimizer.step()

    return rest_of_step


def local_gradients_zeroed_in_place(count):
    trainer = Trainer(PLAIN, count).take_steps(2)

    def passes():
        with trainer.optimizer.no_sync():
            trainer.backward()
            trainer.model.zero_grad(set_to_none=False)
            trainer.backward()

    return passes


def unwrapped_step(count):
    trainer = Trainer(PLAIN, count, is_wrapped=False)
    hvd.broadcast_parameters(trainer.model)
    return trainer.take_steps(1).step


def closing(count):
    """The weights are recorded, to be compared when the job ends."""
    trainer = Trainer(PLAIN, count).take_steps(1)
    return lambda: trainer.optimizer._registration.close()


def stamping_sharded_state(count):
    states = {torch.ones(2): {"momentum": torch.ones(2), "step": 1} for _ in range(count)}
    return lambda: shares.stamp_of(states)


@pytest.mark.parametrize(
    "prepare",
    [stamping_sharded_state, uneven_passes, local_gradients_zeroed_in_place, unwrapped_step, closing],
    ids=lambda f: f.__name__,
)
@on_ranks
def test_the_other_checks_do_not_wait_for_each_parameter(prepare):
    few, many = (host_waits(work_of(prepare(count))) for count in (FEW, 72))
    assert few == many
    assert max(hvd.allgather_object(few)) > 0


@on_ranks
def test_sync_batch_norm_takes_few_launches():
    layer, batch = hvd.SyncBatchNorm(3), torch.randn(4, 3, 5).half().requires_grad_()
    gradient = torch.ones_like(batch)
    layer(batch)
    work = work_of(lambda: torch.autograd.grad(layer(batch), [batch, *layer.parameters()], gradient))
    assert work["ncclAllReduce"] == 2
    assert host_waits(work) == 0
    assert sum(work.values()) <= 25, work
