"""The first checks of `make test-gpu`: NCCL, streams and the training step."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hvdcpp.torch as hvd
from support.devices import KIND, keep_busy
from support.distributed import world
from support.job import on_ranks, with_log
from support.tensors import all_ranks, assert_equal, digest, mine, reduced, samples
from support.training import Run, batch_loss, matches_one_process, network, with_both_bucket_sizes


@on_ranks
def test_a_first_allreduce_goes_through_nccl():
    inputs = samples([1000])
    result, log = with_log(hvd.allreduce, tensor=mine(inputs), op=hvd.Sum)
    assert_equal(result, reduced(inputs, hvd.Sum))
    assert "through host memory" not in log


@on_ranks
def test_torchs_own_nccl_works_on_this_machine():
    """If this fails too, the fault lies with the machine or its NCCL."""
    inputs = samples([1000])
    tensor = mine(inputs)
    # torch.distributed expects its own tensors to start on the CPU.
    with torch.device("cpu"), world("nccl", device_id=tensor.device):
        dist.all_reduce(tensor)
        assert_equal(tensor, reduced(inputs, hvd.Sum))


@on_ranks
def test_results_are_on_the_gpu_and_cpu_tensors_work_beside_them():
    tensor = torch.ones(hvd.size(), 3)
    for collective in (hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter):
        assert collective(tensor).device == tensor.device
        assert_equal(collective(tensor.cpu()), collective(tensor))
    with pytest.raises(hvd.HorovodInternalError, match="both CPU and CUDA"):
        hvd.grouped_allreduce([tensor, tensor.cpu()])


@on_ranks
def test_a_request_follows_its_producer_and_a_wait_holds_back_the_current_stream():
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    for turn in range(4):
        inputs = samples([1000], seed=turn)
        values, tensor = mine(inputs), torch.zeros(1000)
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            keep_busy(0.05 * (1 + hvd.rank()))
            handle = hvd.allreduce_async_(tensor.copy_(values), op=hvd.Sum)
        with torch.cuda.stream(consumer):
            assert_equal(hvd.synchronize(handle).clone(), reduced(inputs, hvd.Sum), turn)


@on_ranks
def test_an_input_that_is_freed_at_once_is_not_reused_under_nccl():
    hvd.allreduce(torch.ones(1))
    inputs = samples([2**20])
    if hvd.rank() == 0:
        keep_busy(0.2)
    result = hvd.allreduce(mine(inputs), op=hvd.Sum)
    _reusers = [torch.full([2**20], 99.0) for _ in range(4)]
    assert_equal(result, reduced(inputs, hvd.Sum))


@with_both_bucket_sizes
@on_ranks
def test_the_host_runs_a_whole_step_ahead_of_the_gpu():
    model, inputs = network(), torch.ones(3, 5)
    optimizer = Run(distributed=True, ranks=[hvd.rank()]).sgd(model)

    def step():
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()

    for _ in range(3):
        step()
    torch.cuda.synchronize()
    hvd.barrier()
    keep_busy(2)
    busy_until = torch.cuda.current_stream().record_event()
    step()
    # On the emulation, each of torch's operators waits for the stream.
    assert busy_until.query() == (KIND == "emulated")


@matches_one_process
def test_the_gradients_of_one_bucket_come_from_two_streams(run):
    model, side = nn.ModuleList([network(), network()]), torch.cuda.Stream()

    def forward(inputs):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            branch = model[1](inputs)
            branch.register_hook(lambda _gradient: keep_busy(0.02))
        inputs.record_stream(side)
        trunk = model[0](inputs)
        torch.cuda.current_stream().wait_stream(side)
        return trunk + branch

    run.train(forward, run.sgd(model))
    return model.state_dict()


@matches_one_process
def test_a_model_on_both_devices_that_moves_after_the_wrap(run):
    model = nn.Sequential(network(), network()).cpu()
    optimizer = run.sgd(model)
    model[1].cuda()
    run.broadcast(model)
    run.train(lambda inputs: model[1](model[0](inputs.cpu()).cuda()), optimizer)
    return model.state_dict()


@pytest.mark.parametrize("compression", ["none", "fp16"])
def test_autocast_with_grad_scaler_skips_together_and_learns(job, compression):
    def train():
        model = network(64)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        optimizer = hvd.DistributedOptimizer(optimizer, compression=getattr(hvd.Compression, compression))
        scaler, losses = torch.amp.GradScaler("cuda", init_scale=256.0), []
        for step in range(12):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = batch_loss(model, hvd.rank(), 0)
            scaler.scale(loss * (1e30 if (hvd.rank(), step) == (1, 3) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(hvd.allreduce(loss.detach()).item())
        assert scaler.get_scale() == 128
        assert losses[4] == pytest.approx(losses[3])
        assert losses[-1] < losses[0]
        return digest(model.parameters())

    assert len(set(job.run(train))) == 1


@pytest.mark.parametrize("environment", [{"HVDCPP_NCCL_LIBRARY": "libmissing.so"}], ids=["through-the-host"])
@on_ranks
def test_without_nccl_the_results_are_the_same():
    inputs = samples([1000])
    assert_equal(hvd.allreduce(mine(inputs)), reduced(inputs, hvd.Average))
    assert hvd.allgather(torch.tensor([hvd.rank()])).tolist() == all_ranks()
