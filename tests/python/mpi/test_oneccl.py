"""`--backend ccl`, on the real oneCCL. It listens on ports, so its jobs run on test hosts."""

import contextlib
import os
import re
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hvdcpp.numpy as hvd
from hvdcpp._launcher.command_line.options import parse_options
from hvdcpp.common.exceptions import HorovodInternalError
from launcher.harness import wait_until
from mpi.commands import env, fails, hvdrun, mpirun, on_hosts, scheduled, succeeds
from mpi.rank import mapped_mpi_libraries, say, total
from mpi.test_library_choice import check_build
from support import mpi
from support.arrays import assert_equal, mine, my_rows, samples
from support.job import Job, on_ranks
from support.setups import Setup, without_torch


def ccl_library():
    return mpi.prefix("intel") / "lib" / "libccl.so.2"


# oneCCL runs on Intel MPI itself, and on libfabric beside any other MPI.
SETUPS = [Setup(f"hosts-{kind}", 3, on_hosts(2), mpi_kind=kind) for kind in ("intel", "openmpi")]

pytestmark = pytest.mark.every_backend


@pytest.fixture(scope="module", params=SETUPS, ids=str)
def job(request):
    flags = ["-H", "host1:2,host2:1", "--backend", "ccl"]
    if request.param.mpi_kind != "intel":
        flags += ["-x", f"HVDCPP_CCL_LIBRARY={ccl_library()}"]
    with Job(without_torch(replace(request.param, flags=flags))) as shared_job:
        yield shared_job


def ccl_thread():
    """The folder in /proc of the thread that calls oneCCL. Those that oneCCL starts inherit its name."""
    while True:  # A new thread takes a moment to name itself.
        for task in sorted(Path("/proc/self/task").iterdir(), key=lambda task: int(task.name)):
            with contextlib.suppress(OSError):  # That thread has ended.
                if (task / "comm").read_text() == "hvd-ccl\n":
                    return task
        time.sleep(0.01)


def is_in_ccl():
    return "\nState:\tR" in (ccl_thread() / "status").read_text()


def assert_uses_ccl(call):
    """That thread goes to sleep after each call of oneCCL, and at no other time."""

    def count_sleeps():
        return re.search(r"\nvoluntary_ctxt_switches:\s+(\d+)", (ccl_thread() / "status").read_text())[1]

    wait_until(lambda: not is_in_ccl())
    before = count_sleeps()
    call()
    wait_until(lambda: count_sleeps() != before)


@on_ranks
def test_oneccl_carries_what_it_can():
    floats = np.ones(6, "float32")
    assert_uses_ccl(lambda: hvd.allreduce(floats))
    assert_uses_ccl(lambda: hvd.broadcast(floats, 1))
    assert_uses_ccl(lambda: hvd.allgather(floats))
    assert_uses_ccl(lambda: hvd.reducescatter(floats))
    assert len(mapped_mpi_libraries()) == 1


@on_ranks
def test_every_dtype_and_op():
    for code in "bhilBHILefdFD":
        inputs = samples([7, 2], code)
        ops = [(hvd.Sum, np.sum), (hvd.Product, np.prod), (hvd.Min, np.min), (hvd.Max, np.max)]
        for op, reduce in ops[:2] if code in "FD" else ops:
            expected = reduce(inputs, axis=0).astype(code)
            assert_equal(hvd.allreduce(mine(inputs), op=op), expected)
            if op is hvd.Sum:
                assert_equal(hvd.reducescatter(mine(inputs), op=op), my_rows(expected))
        assert_equal(hvd.broadcast(mine(inputs), 2), inputs[2])
        assert_equal(hvd.allgather(mine(inputs)), np.concatenate(inputs))
        assert_equal(hvd.alltoall(mine(inputs), [3, 2, 2])[0], np.concatenate([*map(my_rows, inputs)]))


@on_ranks
def test_what_oneccl_alone_would_get_wrong():
    rank = hvd.rank()
    for op in (hvd.Min, hvd.Max):
        assert np.isnan(hvd.allreduce(np.where(np.arange(3) == rank, np.nan, 1.0), op=op)).all()
    assert hvd.allreduce(np.array([2**31 - 1], "int32")) == 2**31 - 1
    assert hvd.allreduce(np.array([2**63 - 1])) == 2**63 - 1
    assert hvd.allreduce(np.array([60000], "float16")) == 60000
    assert hvd.allreduce(np.array([2048 if rank == 0 else 1], "float16"), op=hvd.Sum) == 2050


@on_ranks
def test_averages_and_factors_round_once():
    own = np.arange(1000, dtype="float32") * (hvd.rank() + 1)
    assert_equal(hvd.allreduce(own + (hvd.rank() == 0)), (np.arange(1000, dtype="float32") * 6 + 1) / 3)
    factors = {"op": hvd.Sum, "prescale_factor": 0.5, "postscale_factor": 8}
    assert_equal(hvd.allreduce(own, **factors), np.arange(1000, dtype="float32") * 24)
    assert_equal(hvd.reducescatter(own, **factors), my_rows(np.arange(1000, dtype="float32") * 24))


@on_ranks
def test_large_uneven_empty_and_fused_tensors():
    count = 1_300_001  # More than one call of oneCCL takes.
    inputs = [np.arange(count, dtype="float32") + rank for rank in range(3)]
    assert_equal(hvd.broadcast(mine(inputs), 1), inputs[1])
    assert_equal(hvd.reducescatter(mine(inputs), op=hvd.Sum), my_rows(sum(inputs)))
    for lengths in ([count, count - 5, count // 2], [0, 9, 0], [0, 0, 0]):
        parts = [array[:length] for array, length in zip(inputs, lengths)]
        assert_equal(hvd.allgather(mine(parts)), np.concatenate(parts))
    lengths = [3, 0, count, 5]
    results = hvd.grouped_allreduce([mine(inputs)[:length] for length in lengths], op=hvd.Sum)
    for result, length in zip(results, lengths):
        assert_equal(result, sum(inputs)[:length])


@on_ranks
def test_all_ranks_get_the_same_bits():
    for count in (3, 3000, 300_000):
        result = hvd.allreduce(np.random.default_rng(hvd.rank()).normal(size=count).astype("float32"))
        assert len(set(hvd.allgather_object(result.tobytes()))) == 1


@on_ranks
def test_process_sets():
    for ranks in ([0, 2], [1, 2], [0, 2]):
        members = hvd.add_process_set(ranks)
        if members.included():
            assert total(hvd.rank(), process_set=members) == sum(ranks)
            assert hvd.broadcast(np.array([hvd.rank()]), 2, process_set=members) == 2
        hvd.remove_process_set(members)


def sum_through_ccl():
    hvd.init()
    assert_uses_ccl(lambda: say("result", total(1)))


def results(command):
    return [line.partition("result ")[2] for line in succeeds(command, sum_through_ccl) if "result" in line]


@pytest.mark.root
def test_horovods_variable_chooses_it_under_plain_mpirun():
    command = mpirun("intel", 2, HOROVOD_CPU_OPERATIONS="CCL")
    assert results([*on_hosts(1), *command]) == ["2"] * 2


@pytest.mark.parametrize(("kind", "flag"), [("intel", "--mpi-threads-disable"), ("mpich", "--mpi")])
@pytest.mark.root
def test_it_shares_the_libfabric_of_an_mpi_that_it_cannot_call(kind, flag):
    command = hvdrun(kind, "-np", "2", "--backend", "ccl", flag, CCL_ROOT=mpi.prefix("intel"))
    assert results([*on_hosts(1), *command]) == ["2"] * 2


@pytest.mark.parametrize(
    ("flags", "backend", "notices"),
    [
        ("", "ccl", []),
        ("--mpi", "ccl", []),
        ("--mpi --backend ccl", "ccl", []),
        ("--backend shm", "shm", ["HOROVOD_CPU_OPERATIONS has no effect here"]),
    ],
)
def test_hvdrun_reads_horovods_variable(monkeypatch, flags, backend, notices):
    monkeypatch.setenv("HOROVOD_CPU_OPERATIONS", "ccl")
    options = parse_options(["-np", "2", *flags.split(), "true"])
    assert (options.value("backend"), list(options.notices)) == (backend, notices)


def reduce_until_struck(number):
    """Rank 1 gets that signal inside a call of oneCCL."""
    gradient = np.ones(1 << 21, "float32")

    def strike():
        while not is_in_ccl():
            time.sleep(0.001)
        os.kill(os.getpid(), number)

    if hvd.rank() == 1:
        threading.Thread(target=strike, daemon=True).start()
    while True:
        hvd.allreduce_(gradient, name="gradient")


def fail_inside_ccl(number):
    hvd.init()
    total(1)  # To connect may take longer than the limit below.
    hvd.shutdown()
    os.environ["HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"] = "4"
    hvd.init()
    try:
        reduce_until_struck(number)
    except HorovodInternalError as error:
        say("error:", error)
    if number == signal.SIGKILL:
        signal.pause()  # Otherwise this rank's exit would race with the news of the other's death.
    sys.exit(1)


@pytest.mark.parametrize(
    ("kind", "number", "ending"),
    [
        ("openmpi", signal.SIGKILL, "hvdrun: rank 1 on host2 was killed by SIGKILL"),
        ("intel", signal.SIGSTOP, r"(?s)\[0\] error: .*'gradient'.*rank 1.*hvdrun: rank 1 on host2 "),
    ],
    ids=["dead", "stalled"],
)
@pytest.mark.root
def test_a_peer_that_fails_inside_a_call_ends_the_job(kind, number, ending):
    command = hvdrun(kind, "-H", "host1,host2", "--backend", "ccl", CCL_ROOT=mpi.prefix("intel"))
    assert re.search(ending, fails([*on_hosts(2), *command], fail_inside_ccl, number))


@pytest.mark.root
def test_over_libfabric_nans_get_the_same_bits_and_a_survivor_keeps_its_exit_code():
    def main():
        hvd.init()
        result = hvd.allreduce(np.roll(np.array([np.nan, np.inf, -np.inf], "float32"), hvd.rank()))
        say("patterns:", len(set(hvd.allgather_object(result.tobytes()))))
        hvd.barrier()
        with contextlib.suppress(HorovodInternalError):
            reduce_until_struck(signal.SIGKILL)
        sys.exit(7)

    command = scheduled("host1,host2,host3", HVDCPP_BACKEND="ccl", HVDCPP_CCL_LIBRARY=ccl_library())
    output = fails([*command, sys.executable], main)
    assert output.count("patterns: 1") == 3
    # ssh gives 255 for any signal. A library that aborts at the broken connection gives another code.
    assert re.findall(r"rank (\d) ended with 255", output) == ["1"]


def test_a_missing_library_is_an_error_that_says_how_to_get_it():
    command = hvdrun("mpich", "-np", "2", "--backend", "ccl", HVDCPP_CCL_LIBRARY="/no/such/libccl.so.2")
    assert re.search(r"cannot load oneCCL \(/no/such/.*pip install oneccl", fails(command, sum_through_ccl))


def test_check_build_tells_whether_it_loads(tmp_path):
    is_found, detail = check_build(mpi.prefix("intel") / "bin")["oneCCL"]
    assert is_found
    assert re.fullmatch(rf"version 202\d\.\d+ \({ccl_library()}\)", detail)
    # Without its plug-in it cannot reduce host memory.
    (tmp_path / "libccl.so.2").write_bytes(ccl_library().read_bytes())
    is_found, detail = check_build(HVDCPP_CCL_LIBRARY=str(tmp_path / "libccl.so.2"))["oneCCL"]
    assert not is_found
    assert "libccl_legacy_cpu.so" in detail


def tell_if_ccl_is_built():
    say(hvd.ccl_built(), "libccl" in Path("/proc/self/maps").read_text())


@pytest.mark.parametrize("is_there", [True, False])
def test_ccl_is_built_if_it_loads_and_asking_loads_nothing(is_there):
    command = [*env(HVDCPP_CCL_LIBRARY=ccl_library() if is_there else "libm.so.6"), sys.executable]
    assert succeeds(command, tell_if_ccl_is_built) == [f"{is_there} False"]
