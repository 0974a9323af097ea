"""hvdbench's branches for CUDA, beside torch's own backend "nccl", on the host emulation."""

import os
import re
from unittest import mock

import pytest
import torch

import hvdcpp.torch as hvd
from bench.test_runs import bench
from gpu import test_race
from hvdcpp._bench import flags
from support.job import on_ranks

QUICK = ["-e", "1K", "-n", 1, "--rounds", 1, "--compare"]


@pytest.mark.every_backend
@on_ranks
def test_each_collective_is_right_beside_nccl():
    for collective in flags.COLLECTIVES:
        with torch.device("cpu"):
            code, rows, comments, errors = bench(collective, *QUICK, "--torch-distributed")
        assert (code, [row[13] for row in rows]) == (0, ["hvdcpp", "hvdcpp-dist", "NCCL"]), comments + errors
        assert "# No Gloo: it is compared on CPU tensors only" in comments
        assert "share a GPU" not in comments


@on_ranks
def test_training_reaches_the_weights_of_ddp_on_nccl():
    with torch.device("cpu"):
        code, rows, comments, errors = bench("train", "deep", "-n", 1, "--scale", 0.01)
    checked = {" ".join(row[3:-3]) for row in rows if row[-1] == "OK"}
    assert (code, checked) == (0, {"hvdcpp", "hvdcpp sharded", "DDP bucket views", "DDP batched copy"}), (
        errors
    )
    assert "turns of 5 steps" in comments


@on_ranks
def test_ranks_on_one_gpu_meet_nccl_only_as_different_hosts():
    with torch.device("cpu"), mock.patch.object(torch.cuda, "device_count", return_value=1):
        with mock.patch.dict(os.environ, NCCL_HOSTID="one host"):
            assert re.search("DDP needs NCCL, but .*it needs a GPU for each rank", bench("train")[3])
        with mock.patch.dict(os.environ, NCCL_HOSTID=f"host {hvd.rank()}"):
            code, rows, comments, _ = bench("allreduce", *QUICK)
    assert (code, [row[13] for row in rows]) == (0, ["hvdcpp", "NCCL"])
    assert "# Ranks share a GPU" in comments


def test_the_race_holds_its_target_only_with_a_gpu_for_each_rank(monkeypatch):
    def race(speedup, shared_gpus):
        ours = {"engine": "hvdcpp", "time_ms": 6, "speedup": speedup, "same_weights": True}
        saved = {"shared_gpus": shared_gpus, "results": [ours, {"engine": "DDP bucket views"}]}
        figures = {}
        test_race.race(lambda *_words: saved, figures.__setitem__, "deep")
        return figures["figure"]

    assert race(0.5, shared_gpus=False).endswith("2.00 times the quickest DDP's (no GPU)")
    monkeypatch.setattr(test_race, "IS_EMULATED", False)
    assert race(0.5, shared_gpus=True).endswith("2.00 times the quickest DDP's (shared GPU)")
    assert race(1.0, shared_gpus=False).endswith("1.00 times the quickest DDP's")
    with pytest.raises(AssertionError):
        race(0.9, shared_gpus=False)
