"""What needs a job of its own: other launchers and sizes, and how processes start, fork and end."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import hvdcpp.torch as hvd
from support.job import Job
from support.script import alone, hvdrun, run_script, torchrun
from support.setups import shared_memory
from support.tensors import (
    all_ranks,
    assert_all_equal,
    assert_equal,
    assert_runtime_works,
    concatenated,
    digest,
    last_rank,
    mine,
    my_rows,
    noises,
    reduced,
    samples,
)
from support.training import Run, batch, compare_with_one_process, network


@pytest.fixture(scope="module")
def two_ranks():
    with Job(shared_memory(2)) as job:
        yield job


def train(run):
    model = network()
    run.broadcast(model)
    run.train(model, run.sgd(model))
    return model.state_dict()


def check_every_collective():
    inputs = samples([2 * hvd.size(), 5003])
    tensor, average = mine(inputs), reduced(inputs, hvd.Average, 0.5, 4.0)
    factors = {"prescale_factor": 0.5, "postscale_factor": 4.0}
    assert_equal(hvd.allreduce(tensor, **factors), average, "allreduce")
    assert_equal(hvd.allreduce_(mine(inputs), **factors), average, "allreduce_")
    assert_all_equal(hvd.grouped_allreduce([tensor, tensor[0]], **factors), [average, average[0]], "group")
    assert_equal(hvd.reducescatter(tensor, **factors), my_rows(average), "reducescatter")
    assert_equal(hvd.allgather(tensor), concatenated(inputs), "allgather")
    assert_equal(hvd.broadcast(tensor, last_rank()), inputs[-1], "broadcast")
    assert_equal(hvd.alltoall(tensor), concatenated([*map(my_rows, inputs)]), "alltoall")
    assert hvd.allgather_object(hvd.rank()) == all_ranks()
    assert hvd.join() in all_ranks()
    hvd.barrier()


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def test_the_import_without_torch_says_what_to_install():
    program = "import sys; sys.modules['torch'] = None; import hvdcpp.torch"
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert finished.returncode == 1
    assert "pip install torch" in finished.stderr


def test_calls_before_init_say_to_call_it():
    advice = r"has not been initialized; use hvd\.init\(\)"
    # The process of pytest never calls init().
    assert not hvd.is_initialized()
    for query in (hvd.rank, hvd.size, hvd.local_rank, hvd.local_size, hvd.cross_rank, hvd.cross_size):
        with pytest.raises(ValueError, match=advice):
            query()
    tensor = torch.ones(2)
    for collective in [
        lambda: hvd.allreduce(tensor),
        lambda: hvd.grouped_allreduce_async_([tensor]),
        lambda: hvd.allgather(tensor),
        lambda: hvd.broadcast(tensor, 0),
        lambda: hvd.alltoall(tensor),
        lambda: hvd.reducescatter(tensor),
        hvd.barrier,
        hvd.join,
    ]:
        with pytest.raises(hvd.HorovodInternalError, match=advice):
            collective()
    hvd.shutdown()


def test_without_a_launcher_there_is_one_rank():
    def main():
        hvd.init()
        assert (hvd.rank(), hvd.local_rank(), hvd.cross_rank()) == (0, 0, 0)
        assert (hvd.size(), hvd.local_size(), hvd.cross_size()) == (1, 1, 1)
        check_every_collective()
        compare_with_one_process(train)

        tensor = torch.ones(2)
        for result in (hvd.allreduce(tensor), hvd.allgather(tensor), hvd.broadcast(tensor, 0)):
            result.zero_()
        assert tensor.tolist() == [1, 1], "a result shares the memory of its input"

    assert run_script(alone(), main).exit_code == 0


@pytest.mark.slow
def test_torchrun_on_one_host():
    def main():
        for _ in range(2):
            hvd.init()
            assert hvd.rank() == hvd.local_rank() == int(os.environ["RANK"])
            assert hvd.size() == hvd.local_size() == 2
            check_every_collective()
            hvd.shutdown()

    assert run_script(torchrun(2), main).exit_code == 0


@pytest.mark.slow
def test_eight_ranks():
    def reduce_many_small_tensors():
        return [hvd.allreduce(torch.tensor(hvd.rank() + turn), op=hvd.Sum).item() for turn in range(200)]

    def reduce_in_interleaved_sets():
        sets = [hvd.add_process_set(all_ranks()[first::3]) for first in range(3)]
        return hvd.allreduce(torch.tensor(hvd.rank()), op=hvd.Sum, process_set=sets[hvd.rank() % 3]).item()

    with Job(shared_memory(8)) as job:
        job.run(check_every_collective)
        assert job.run(reduce_many_small_tensors) == [[28 + 8 * turn for turn in range(200)]] * 8
        assert job.run(reduce_in_interleaved_sets) == [9, 12, 7, 9, 12, 7, 9, 12]


@pytest.mark.slow
def test_two_runs_give_the_same_bits():
    def compute():
        weights = train(Run(distributed=True, ranks=[hvd.rank()]))
        handles = [hvd.allreduce_async(mine(noises([length]))) for length in (1, 999, 70_001)]
        return digest([*weights.values(), *map(hvd.synchronize, handles)])

    digests = []
    for _ in range(2):
        # The order of a sum matters only from three terms on.
        with Job(shared_memory(3)) as job:
            digests += job.run(compute)
    assert len(set(digests)) == 1


@pytest.mark.slow
def test_a_tensor_larger_than_two_gibibytes(two_ranks):
    def reduce_and_broadcast():
        # A prime period, so that a part in the wrong place cannot look right.
        pattern = (torch.arange(1_000_003) % 61).to(torch.uint8)
        tensor = (pattern + hvd.rank()).repeat(2148, 1)
        assert tensor.numel() > 2**31

        hvd.allreduce_(tensor, op=hvd.Sum)
        total = 2 * pattern + 1
        assert all(torch.equal(row, total) for row in tensor)

        tensor += hvd.rank()
        hvd.broadcast_(tensor, 1)
        total += 1
        assert all(torch.equal(row, total) for row in tensor)

    two_ranks.run(reduce_and_broadcast, time_limit=120)


def test_an_idle_rank_and_a_waiting_one_use_under_one_percent_of_a_core(two_ranks):
    seconds = 2

    def processor_time_of_a_pause():
        assert_runtime_works()
        start = time.process_time()
        if hvd.rank() == 0:
            time.sleep(seconds)
        hvd.barrier()
        return time.process_time() - start

    assert max(two_ranks.run(processor_time_of_a_pause)) < seconds / 100


def test_forked_data_loader_workers_do_no_harm(two_ranks):
    def load_and_reduce():
        dataset = TensorDataset(*batch(rank=0, index=0, rows=6))
        loader = DataLoader(dataset, batch_size=2, num_workers=2, multiprocessing_context="fork")
        for _epoch in range(2):
            for inputs, _targets in loader:
                assert_equal(hvd.allreduce(inputs, op=hvd.Sum), 2 * inputs)
        assert_runtime_works()

    two_ranks.run(load_and_reduce)


def test_ctrl_c_interrupts_a_blocked_collective(two_ranks, tmp_path):
    def interrupt_rank_0():
        if hvd.rank() == 0:
            # A shell that starts a job in the background leaves this signal ignored.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                hvd.allreduce(torch.ones(1), name="never")
            (tmp_path / "interrupted").touch()
        wait_for(tmp_path / "interrupted")
        assert_runtime_works()

    two_ranks.run(interrupt_rank_0)


def test_a_forked_child_gets_an_error_and_its_exit_spares_the_parent():
    def main():
        hvd.init()
        child = os.fork()
        if child == 0:
            with pytest.raises(hvd.HorovodInternalError, match="fork"):
                hvd.allreduce(torch.ones(1))
            hvd.shutdown()
            # Unlike a DataLoader's worker, this runs the exit handlers.
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert_runtime_works()

    assert run_script(hvdrun(2), main).exit_code == 0


def test_a_killed_rank_is_named_though_its_child_holds_its_sockets(tmp_path):
    report = tmp_path / "error"

    def main():
        # hvdrun asks the survivors to end, maybe before they have seen the error.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        hvd.init()
        hvd.barrier()
        if hvd.rank() == 1:
            if os.fork() == 0:
                time.sleep(10)
                os._exit(0)
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(hvd.HorovodInternalError) as raised:
            hvd.allreduce(torch.ones(1))
        report.write_text(str(raised.value))

    assert run_script(hvdrun(2), main).exit_code != 0
    assert "rank 1" in report.read_text()


def test_a_rank_that_exits_with_requests_pending_does_not_block_and_is_named():
    def main():
        hvd.init()
        handle = hvd.allreduce_async(torch.ones(100_000), name=f"only on rank {hvd.rank()}")
        hvd.barrier()
        if hvd.rank() == 1:
            return
        with pytest.raises(hvd.HorovodInternalError, match="Horovod has been shut down") as raised:
            hvd.synchronize(handle)
        assert "rank 1" in str(raised.value)

    assert run_script(hvdrun(2), main).exit_code == 0
