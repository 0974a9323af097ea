"""hvdbench on real ranks. To save imports of torch, most jobs call its `main` several times."""

import contextlib
import io
import itertools
import json
import logging
import mmap
import os
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
import torch

import hvdcpp.torch as hvd
from hvdcpp._as_torchrun import HOOK_FOLDER
from hvdcpp._bench import flags
from hvdcpp._bench.cli import main
from mpi.commands import hvdrun, mpirun, on_hosts, succeeds
from support import processes, script
from support.job import on_ranks
from support.setups import shared_memory

QUICK = ["-n", "1", "-w", "0", "--rounds", "1", "--device", "cpu"]
EVERYONE = ["--compare", "--torch-distributed"]
BUS_FACTORS_OF_3 = {
    "allreduce": 4 / 3,
    "broadcast": 1,
    "allgather": 2 / 3,
    "reducescatter": 2 / 3,
    "alltoall": 2 / 3,
    "sendrecv": 1,
}

on_three_ranks = pytest.mark.parametrize("job", [shared_memory(3)], ids=str, indirect=True)


def bench(*words):
    """Rank 0's exit code, rows (as lists of words), comments and errors, on every rank."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        code = main(list(map(str, words)))
    lines = out.getvalue().splitlines()
    assert hvd.rank() == 0 or (code, lines, err.getvalue()) == (0, [], "")
    rows = [line.split() for line in lines if not line.startswith("#")]
    comments = "\n".join(line for line in lines if line.startswith("#"))
    return hvd.broadcast_object((code, rows, comments, err.getvalue()))


@on_three_ranks
@on_ranks
def test_every_collective_has_the_columns_and_formulas_of_nccl_tests(tmp_path):
    path = tmp_path / "results.json"
    for collective, factor in BUS_FACTORS_OF_3.items():
        code, rows, comments, _ = bench(collective, "-b", 0, "-e", "256K", "-f", 512, "--json", path, *QUICK)
        assert code == 0
        assert "# Out of bounds values : 0 OK" in comments
        in_place = collective in ("allreduce", "broadcast")
        whole = in_place or collective == "sendrecv"
        sizes = [["512", "128"], ["262144", "65536"]] if whole else [["504", "42"], ["262140", "21845"]]
        op, root = "sum" if "reduce" in collective else "none", "0" if collective == "broadcast" else "-1"
        assert [row[:5] for row in rows] == [[*size, "float", op, root] for size in sizes]
        assert [(row[8], row[12]) for row in rows] == [("0", "0" if in_place else "N/A")] * 2
        for row, result in zip(rows, json.loads(path.read_text())["results"]):
            timed = result["out_of_place"]
            assert row[5:8] == [f"{timed[key]:.2f}" for key in ("time_us", "algbw", "busbw")]
            assert timed["algbw"] == pytest.approx(result["size"] / timed["time_us"] / 1e3)
            assert timed["busbw"] == pytest.approx(factor * timed["algbw"])


@on_three_ranks
@on_ranks
def test_all_types_ops_and_roots_are_right():
    for collective, count in [("allreduce", 8 * 5), ("reducescatter", 8 * 2), ("broadcast", 8 * 3)]:
        code, rows, _, _ = bench(collective, "-e", "1K", "-d", "all", "-o", "all", "-r", "all", *QUICK)
        assert (code, len({tuple(row[2:5]) for row in rows})) == (0, count)


@on_three_ranks
@on_ranks
def test_tensors_start_at_the_offsets_that_are_asked_for():
    with mock.patch.object(hvd, "allreduce_", wraps=hvd.allreduce_) as allreduce:
        code, rows, comments, _ = bench("allreduce", "-e", "100K", "--offset", "0,4,-16", "-c", 0, *QUICK)
    assert (code, [row[13:] for row in rows]) == (0, [["0"], ["4"], ["-16"]])
    assert "#wrong  offset" in comments
    starts = [call.args[0].data_ptr() % mmap.PAGESIZE for call in allreduce.call_args_list]
    assert starts == [0, 4, mmap.PAGESIZE - 16]
    for collective in BUS_FACTORS_OF_3:
        code, rows, _, _ = bench(collective, "-e", "100K", "--offset", 4, "--torch-distributed", *QUICK)
        assert (code, [(row[8], row[16]) for row in rows]) == (0, [("0", "4")] * 2)


@on_three_ranks
@on_ranks
def test_the_torch_distributed_backend_races_on_request():
    for collective in BUS_FACTORS_OF_3:
        code, rows, _, _ = bench(collective, "-e", "1K", "--torch-distributed", *QUICK)
        assert (code, [(row[13], row[8]) for row in rows]) == (0, [("hvdcpp", "0"), ("hvdcpp-dist", "0")])


@on_three_ranks
@on_ranks
def test_a_wrong_element_on_any_rank_fails_the_run():
    allreduce = hvd.allreduce_

    def faulty(tensor, **arguments):
        allreduce(tensor, **arguments)[-1] += hvd.rank() == 2
        return tensor

    with mock.patch.object(hvd, "allreduce_", faulty):
        code, (row,), comments, errors = bench("allreduce", "-e", "1K", "-c", 2, *QUICK)
    assert (code, row[8], row[12]) == (1, "0", "2")
    assert "2 FAILED" in comments
    assert "wrong results from hvdcpp" in errors


@on_three_ranks
@on_ranks
def test_what_would_fail_is_refused_before_any_measuring(tmp_path):
    def refusal(*words):
        code, rows, comments, errors = bench(*words)
        assert (code, rows, comments, errors.count("\n")) == (1, [], "", 1)
        return errors

    assert "last rank is 2" in refusal("broadcast", "-r", 3)
    assert "has no op max" in refusal("reducescatter", "-o", "max")
    assert "has 12 bytes. Raise" in refusal("allgather", "-e", 8)
    assert "MiB. Lower -e" in refusal("allreduce", "-e", "100000G")
    assert "there is no folder" in refusal("train", "--json", tmp_path / "absent" / "out.json")
    assert "Give multiples of 8" in refusal("allreduce", "-d", "double", "--offset", "0,4")
    assert "has no backend quick" in refusal("train", "--compile-backend", "quick")
    assert "is a folder" in refusal("allreduce", "--json", tmp_path)
    with mock.patch.dict(os.environ, PYTHONPATH=HOOK_FOLDER):
        assert "DDP needs Gloo, but hvdcpp stands in for it" in refusal("train", "--device", "cpu")
    with mock.patch.object(hvd, "size", return_value=1):
        assert "needs two ranks" in refusal("sendrecv")
    with mock.patch.object(torch.cuda, "is_available", return_value=False):
        assert "torch sees no GPU" in refusal("allreduce", "--device", "cuda")
    with mock.patch.dict(sys.modules, {"matplotlib.backend_bases": None}):
        assert "pip install matplotlib" in refusal("allreduce", "--plot", tmp_path / "out.png")
    assert "must end in a format" in refusal("allreduce", "--plot", tmp_path / "out.txt")
    assert list(tmp_path.iterdir()) == []


def compare_with_all(folder):
    hvd.init()
    for collective in BUS_FACTORS_OF_3:
        code, rows, comments, _ = bench(collective, "-e", "100K", "-r", 1, *EVERYONE, *QUICK)
        assert (code, [row[13] for row in rows]) == (0, ["hvdcpp", "hvdcpp-dist", "MPI", "Gloo"]), comments
        assert "# No NCCL: it moves only CUDA tensors" in comments
    words = ["-e", 64, "-d", "half", "--compare", "--plot", folder / "sweep.svg"]
    code, rows, comments, _ = bench("allreduce", *words, *QUICK)
    assert (code, [row[13] for row in rows]) == (0, ["hvdcpp", "Gloo"])
    assert "MPI leaves out rows: it does not reduce 16-bit floats" in comments

    logging.disable(logging.WARNING)  # Dynamo logs a warning on every rank that compiles DDP.
    words = ["wide", "-n", 1, "--scale", 0.1, "--compression", "--compile-backend", "aot_eager"]
    code, rows, comments, _ = bench("train", *words, "--device", "cpu")
    # No engine runs a graph that was compiled for another.
    assert (code, torch._dynamo.utils.counters["stats"]["unique_graphs"]) == (0, len(rows)), comments
    assert {"hvdcpp int8", "DDP fp16 hook"} <= {" ".join(row[3:-3]) for row in rows if row[-1] == "OK"}


@pytest.mark.root
def test_peers_run_in_the_same_job_across_hosts(tmp_path):
    launcher = hvdrun("mpich", "-H", "host1:1,host2:1", "-x", "GLOO_SOCKET_IFNAME=eth0")
    succeeds([*on_hosts(2), *launcher], compare_with_all, tmp_path)
    assert "Gloo" in (tmp_path / "sweep.svg").read_text()


def compare_with_oneccl():
    hvd.init()
    for collective in BUS_FACTORS_OF_3:
        code, rows, comments, _ = bench(collective, "-e", "100K", "-r", 1, "--compare", *QUICK)
        peers = ["MPI", "Gloo"] if collective == "sendrecv" else ["MPI", "oneCCL", "Gloo"]
        assert (code, [row[13] for row in rows]) == (0, ["hvdcpp", *peers]), comments
    for flag in ("-d", "-o"):
        code, rows, comments, _ = bench("allreduce", "-e", 64, flag, "all", "--compare", *QUICK)
        assert code == 0, rows
    assert "oneCCL leaves out rows: it has no average" in comments


@pytest.mark.root
def test_oneccl_is_a_peer_where_it_is_installed():
    succeeds([*on_hosts(1), *hvdrun("intel", "-np", "2", "--backend", "ccl")], compare_with_oneccl)


@pytest.mark.slow
def test_the_installed_command_finds_the_mpi_of_its_launcher(tmp_path):
    program = Path(sysconfig.get_path("scripts"), "hvdbench")
    words = ["allreduce", "-e", "4K", "--compare", "--json", tmp_path / "out.json", *QUICK]
    process = processes.start([*mpirun("openmpi", 2), program, *words], tmp_path / "log", {})
    try:
        assert process.wait(timeout=120) == 0, (tmp_path / "log").read_text()
    finally:
        processes.end(process)
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["version"], list(saved["missing"])) == (1, ["oneCCL", "NCCL"])
    assert saved["versions"]["MPI"].startswith("Open MPI 5")
    ours, mpi, _gloo = (row["in_place"] for row in saved["results"])
    assert mpi["ratio"] == pytest.approx(mpi["time_us"] / ours["time_us"])


def race_and_cheat(folder):
    os.chdir(folder)
    hvd.init()
    _, rows, comments, _ = bench("allreduce", "-e", 64, "--compare", *QUICK)
    assert [row[13] for row in rows] == ["hvdcpp", "Gloo"]
    assert "# No MPI: no MPI launcher started this job" in comments

    quick = ["-n", 1, "--scale", 0.05, "--device", "cpu"]
    assert (
        bench("train", *quick, "--torch-distributed", "--json", "train.json", "--plot", "train.png")[0] == 0
    )
    with mock.patch.object(hvd, "DistributedOptimizer"):
        code, rows, _, errors = bench("train", "deep", *quick)
    assert (code, rows[0][-1]) == (1, "WRONG")
    assert "trained other weights than DDP" in errors


@pytest.mark.slow
def test_training_races_ddp_and_must_reach_its_weights(tmp_path):
    assert script.run_script(script.hvdrun(2), race_and_cheat, tmp_path, time_limit=150).exit_code == 0
    rows = json.loads((tmp_path / "train.json").read_text())["results"]
    checked = {(row["model"], row["engine"]) for row in rows if row["same_weights"]}
    engines = ["hvdcpp", "hvdcpp sharded", "DDP on hvdcpp", "DDP bucket views"]
    assert checked == set(itertools.product(flags.MODELS, engines))
    assert (tmp_path / "train.png").read_bytes().startswith(b"\x89PNG")
