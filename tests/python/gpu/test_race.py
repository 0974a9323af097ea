"""hvdbench on CUDA tensors: training steps against DDP's, and collectives against torch's on NCCL."""

import contextlib
import io
import json

import pytest
import torch

from hvdcpp._bench import cli, flags, training
from support import gpus
from support.devices import KIND
from support.setups import Setup

RANKS = max(2, len(gpus.IDS))
# The target is 1. The rest allows for the noise between two medians.
HIGHEST_RATIO = 1.1
TIME_LIMIT = 400
IS_EMULATED = KIND == "emulated"

pytestmark = [
    pytest.mark.parametrize("job", [Setup(f"{KIND}-{RANKS}", RANKS)], ids=str, indirect=True),
    pytest.mark.timeout(TIME_LIMIT + 60),
]


def run_hvdbench(words):
    # A default device is a function mode, which would send each access to a tensor's attributes through
    # Python. That costs hvdcpp's optimizer time, and DDP's reducer none.
    torch.set_default_device(None)
    assert torch._C._len_torch_function_stack() == 0
    with contextlib.redirect_stdout(io.StringIO()) as table, contextlib.redirect_stderr(table):
        return cli.main(words), table.getvalue()


@pytest.fixture
def hvdbench(job, tmp_path, record_property):
    """Runs hvdbench, which fails on wrong results or weights, and returns what it has saved."""

    def run(*words, time_limit=90):
        path = tmp_path / "results.json"
        words = [*map(str, words), "--device", "cuda", "--json", str(path)]
        exit_code, table = job.run(run_hvdbench, {"words": words}, time_limit=time_limit)[0]
        record_property("table", table)
        assert exit_code == 0, table
        return json.loads(path.read_text())

    return run


def caveat(saved):
    """Why the times are not those of a real job."""
    return " (no GPU)" if IS_EMULATED else " (shared GPU)" if saved["shared_gpus"] else ""


def race(hvdbench, record_property, label, *words, **options):
    size = ["--scale", 0.1, "-n", 1] if IS_EMULATED else ["-n", 7 if len(gpus.IDS) < RANKS else 21]
    saved = hvdbench("train", *words, *size, **options)
    rows = {row["engine"]: row for row in saved["results"]}
    assert rows["hvdcpp"]["same_weights"]
    assert training.DDP_WITH_VIEWS in rows
    ours, ratio = rows["hvdcpp"]["time_ms"], 1 / rows["hvdcpp"]["speedup"]
    record_property(
        "figure", f"{label}: {ours:.2f} ms a step, {ratio:.2f} times the quickest DDP's{caveat(saved)}"
    )
    if not caveat(saved):
        assert ratio <= HIGHEST_RATIO


@pytest.mark.parametrize("model", flags.MODELS)
def test_an_eager_step_gives_ddps_weights_and_is_no_slower(hvdbench, record_property, model):
    race(hvdbench, record_property, f"eager {model}", model)


def test_a_compiled_step_gives_ddps_weights_and_is_no_slower(hvdbench, record_property):
    # Inductor's kernels need a GPU.
    words = ["transformer", "--compile-backend", "aot_eager" if IS_EMULATED else "inductor"]
    race(hvdbench, record_property, "compiled transformer", *words, time_limit=TIME_LIMIT)


@pytest.mark.parametrize("collective", flags.COLLECTIVES)
def test_a_sweep_is_right_beside_nccl(hvdbench, record_property, collective):
    sizes = ["-b", 64, "-e", "64K" if IS_EMULATED else "64M", "-f", 32 if collective == "allreduce" else 1024]
    turns = ["-n", 1, "--rounds", 1] if IS_EMULATED else ["-n", 10, "--rounds", 3]
    saved = hvdbench(collective, *sizes, *turns, "--compare", "--torch-distributed")
    assert (saved["missing"].get("NCCL"), saved["gaps"]) == (None, [])
    # In place, torch's call needs no copy before it.
    times = {
        row["size"]: row["in_place"] or row["out_of_place"]
        for row in saved["results"]
        if row["library"] == "NCCL"
    }
    ratios = ", ".join(f"{1 / nccl['ratio']:.2f} at {size} B" for size, nccl in times.items())
    record_property("figure", f"{collective}, time over NCCL's: {ratios}{caveat(saved)}")
