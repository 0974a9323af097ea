"""`hvdbench train` on TensorFlow and JAX, with tiny models. A process can start each peer only once."""

import json
import sys
from unittest import mock

import numpy as np
import pytest

from hvdcpp._bench import flags
from hvdcpp._bench.cli import main
from hvdcpp._bench.graphs.models import make_task
from support import script

PEERS = {
    "tensorflow": ["MWMS", "MWMS 1 MiB packs"],
    "jax": ["Gloo sharded jit", "Gloo shard_map", "Gloo one vector"],
}


def race_without_torch(framework, path):
    from hvdcpp._bench import sizes
    from hvdcpp._bench.graphs import engines
    from hvdcpp._bench.race import ALONE

    sys.modules["torch"] = None
    sizes.VOCABULARY, sizes.CONTEXT, sizes.WIDTH = 32, 8, 16
    sizes.DENOISERS["wide"] = sizes.DENOISERS["deep"]
    race = engines.race

    def cheat_on_deep(name, options, peers, make_engine):
        def make(engine, task):
            return make_engine(ALONE if (name, engine) == ("deep", "hvdcpp") else engine, task)

        return race(name, options, peers, make)

    with mock.patch.object(engines, "race", cheat_on_deep):
        sys.exit(
            main(["train", "--framework", framework, "--scale", "0.004", "-n", "1", "--json", str(path)])
        )


@pytest.mark.parametrize("framework", PEERS)
def test_a_race_times_all_engines_and_fails_one_that_does_not_communicate(framework, tmp_path):
    path = tmp_path / "results.json"
    finished = script.run_script(script.hvdrun(2), race_without_torch, framework, path, time_limit=170)
    assert finished.exit_code == 1
    assert "hvdbench: hvdcpp trained other weights than" in finished.output
    saved, peers = json.loads(path.read_text()), PEERS[framework]
    assert framework in saved["versions"]
    assert [rank["threads"] for rank in saved["ranks"]] == [1, 1]
    for model in flags.MODELS:
        rows = {row["engine"]: row for row in saved["results"] if row["model"] == model}
        verdicts = {
            "hvdcpp": model != "deep",
            **dict.fromkeys(peers, True),
            peers[0]: None,
            "no communication": None,
        }
        assert {engine: row["same_weights"] for engine, row in rows.items()} == verdicts
        quickest = min(rows[peer]["time_ms"] for peer in peers)
        assert rows["hvdcpp"]["speedup"] == pytest.approx(quickest / rows["hvdcpp"]["time_ms"])


def compare_with_torchs_models():
    import torch
    from torch.nn import functional

    from hvdcpp._bench.graphs.models import Operations
    from hvdcpp._bench.models import TASKS

    operations = Operations(
        einsum=torch.einsum,
        reshape=torch.reshape,
        unstack=torch.unbind,
        mean=torch.mean,
        rsqrt=torch.rsqrt,
        tanh=torch.tanh,
        gelu=functional.gelu,
        softmax=lambda scores: scores.softmax(-1),
        look_up=lambda table, rows: table[rows],
        cross_entropy=functional.cross_entropy,
    )
    for name in ("deep", "transformer"):
        task, model = make_task(name, 2 / TASKS[name].layers, rank=0), TASKS[name].model(2)
        weights, batch = [*map(torch.from_numpy, task.weights)], torch.from_numpy(task.batch)
        # torch stores a linear layer's matrix transposed, and lists a module's own parameters first.
        theirs = [*map(torch.t, weights)]
        if name == "transformer":
            theirs[:2], batch = (weights[1], weights[0]), batch.long()
        model.load_state_dict(dict(zip(model.state_dict(), theirs)))
        expected = model(batch[None] if name == "transformer" else batch).item()
        np.testing.assert_allclose(task.loss(operations, weights, batch), expected, rtol=1e-5)


def test_the_models_compute_the_loss_of_torchs():
    assert script.run_script(script.alone(), compare_with_torchs_models).exit_code == 0


@pytest.mark.parametrize("flag", ["--compile", "--compression", "--torch-distributed", "--device cuda"])
def test_the_flags_of_torch_are_refused(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--framework", "jax", *flag.split()])
    assert f"{flag} is only for torch" in capsys.readouterr().err


def race_without(framework):
    sys.modules[framework] = None
    sys.exit(main(["train", "--framework", framework]))


@pytest.mark.parametrize("framework", PEERS)
def test_a_missing_framework_gets_one_line(framework):
    finished = script.run_script(script.alone(), race_without, framework)
    (line,) = finished.output.splitlines()
    assert finished.exit_code == 1
    assert "pip install" in line
