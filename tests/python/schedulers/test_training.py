"""torch and C++ programs on two test hosts, with no mpirun and no hvdrun."""

import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist

import hvdcpp.torch as hvd
from cpp.building import ROOT, compile_by_hand, lines_with, may_build, pi_on, run
from mpi.commands import fails, scheduled, succeeds
from mpi.rank import say

pytestmark = [pytest.mark.root, pytest.mark.timeout(300)]


def loss_of(model, ranks):
    batches = [torch.randn(8, 4, generator=torch.Generator().manual_seed(rank)) for rank in ranks]
    return model(torch.cat(batches)).square().mean()


def train(ranks, wrap_model=lambda model: model, wrap_optimizer=lambda optimizer: optimizer):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    wrapped, optimizer = wrap_model(model), wrap_optimizer(torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(wrapped, ranks).backward()
        optimizer.step()
    return model.weight


def check_training(rank, size, **wrappers):
    torch.testing.assert_close(train([rank], **wrappers), train(range(size)))


def name_the_killed(rank, victim, call):
    if rank == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=f"rank {victim} has died"):
        call(torch.ones(1))
    say("named", victim)


def test_training_beside_gloo_on_the_same_port_under_bare_variables():
    def main():
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo")
        hvd.init()
        assert (hvd.rank(), hvd.size(), hvd.local_size()) == (rank, 2, 1)
        check_training(rank, 2, wrap_optimizer=hvd.DistributedOptimizer)
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("hvdcpp", init_method="tcp://host1:29501", rank=rank, world_size=2)
        check_training(rank, 2, wrap_model=torch.nn.parallel.DistributedDataParallel)
        hvd.barrier()
        name_the_killed(rank, 1, hvd.allreduce)

    assert lines_with("named", fails([*scheduled("host1,host2"), sys.executable], main)) == ["named 1"]


def test_torchrun_restarts_the_job_after_a_rank_was_killed(tmp_path):
    def main():
        rank = int(os.environ["RANK"])
        is_first_attempt = not (tmp_path / "failed").exists()
        if not is_first_attempt:
            # As when one agent has restarted its ranks only because the other asked for it.
            os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
            dist.init_process_group("hvdcpp")
            check_training(rank, 2, wrap_model=torch.nn.parallel.DistributedDataParallel)
        hvd.init()
        check_training(rank, 2, wrap_optimizer=hvd.DistributedOptimizer)
        hvd.barrier()
        if is_first_attempt:
            (tmp_path / "failed").touch()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun must not end it before it has spoken.
            name_the_killed(rank, 1, hvd.allreduce)
            sys.exit(1)
        say("trained", rank)

    flags = "--nnodes=2 --node-rank=$RANK --master-addr=host1 --master-port=29500 --max-restarts=1"
    torchrun = ["sh", "-c", f'exec "$0" -m torch.distributed.run {flags} "$@"', sys.executable]
    output = "\n".join(succeeds([*scheduled("host1,host2"), *torchrun], main))
    assert lines_with("named ", output) == ["named 1"]
    assert lines_with("trained ", output) == ["trained 0", "trained 1"]


def test_ranks_that_no_variables_describe_meet_through_torchs_store():
    def main():
        rank = int(os.environ.pop("RANK"))
        os.environ["MASTER_PORT"] = "29500"
        for _ in range(2):
            dist.init_process_group("hvdcpp", init_method="tcp://host1:29500", rank=rank, world_size=2)
            total = torch.tensor([rank + 1])
            dist.all_reduce(total)
            say(total.item())
            dist.destroy_process_group()

    assert succeeds([*scheduled("host1,host2"), sys.executable], main) == ["3"] * 4


@may_build
def test_a_cpp_program_runs_under_bare_variables(tmp_path):
    compile_by_hand(ROOT / "examples" / "cpp" / "allreduce.cpp", tmp_path / "program")
    assert lines_with("rank", run(*scheduled("host1,host2,host2"), tmp_path / "program")) == pi_on(3)
