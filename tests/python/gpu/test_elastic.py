"""Elastic state on CUDA tensors, with real kills."""

import os
from pathlib import Path

from elastic.conftest import workspace  # noqa: F401
from elastic.test_training import TRAINER, plan, result, starts


def test_a_restarted_job_ends_with_the_bits_of_an_undisturbed_one(workspace):  # noqa: F811
    """Weights, moments, shards and the GPU's generator, which dropout uses, all come back."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = {
        **os.environ,
        "DEVICE": "cuda",
        "KINDS": "plain shard",
        "SAMPLES": "18",
        "PYTHONPATH": path,
    }

    def train(*flags):
        return result(workspace, workspace.start("-np", "2", *flags, TRAINER, env=environment))

    expected = train()
    plan(
        workspace,
        None,
        {"kind": "plain", "step": 5, "rank": 1, "how": "kill the rank"},
        {"kind": "shard", "step": 5, "rank": 0, "how": "raise"},
    )
    assert train("--min-np", "2") == expected
    assert starts(workspace) == [2] * 4
