"""Real training, with real kills."""

import json
import os
import random
from pathlib import Path

import pytest

from launcher.harness import Workspace, finish, wait_until
from support import mpi

pytestmark = pytest.mark.slow

TRAINER = str(Path(__file__).with_name("trainer.py"))
STEPS = 24  # Of trainer.py, on two ranks.


def plan(workspace, *events):
    (workspace.directory / "plan.json").write_text(json.dumps(events))


def result(workspace, process):
    _, errors = process.communicate(timeout=150)
    assert process.returncode == 0, errors.decode()
    return json.loads((workspace.directory / "result.json").read_text())


def starts(workspace):
    return [int(size) for size in (workspace.directory / "starts").read_text().split()]


def assert_each_sample_once_per_epoch(used, samples):
    assert sorted(used) == [[epoch, sample] for epoch in range(3) for sample in range(samples)]


def test_a_job_killed_five_times_ends_with_the_bits_of_an_undisturbed_one(workspace, tmp_path_factory):
    options = {"env": {**os.environ, "KINDS": "plain shard adasum"}}
    calm = Workspace(tmp_path_factory.mktemp("calm"))
    expected = result(calm, calm.start("-np", "2", TRAINER, **options))
    assert len(set(expected["digests"]["plain"])) == 2

    dice = random.Random(int(os.environ.get("HVDCPP_TEST_SEED", 0)))
    kinds = ["plain", "plain", "shard", "shard", "adasum"]
    steps = [step for count in (2, 2, 1) for step in sorted(dice.sample(range(5, STEPS), count))]
    ways = ["kill hvdrun", "kill the rank", "kill the rank", "kill hvdrun", "kill hvdrun"]
    plan(
        workspace,
        *({"kind": k, "step": s, "rank": dice.randrange(2), "how": w} for k, s, w in zip(kinds, steps, ways)),
    )

    def launch():
        process = workspace.start("-np", "2", "--state-dir", "state", TRAINER, **options)
        (workspace.directory / "hvdrun.pid").write_text(str(process.pid))
        return process

    for _ in range(5):
        done = finish(launch())
        assert done.returncode in (-9, 137), done.stderr
        wait_until(lambda: not workspace.processes())
    assert result(workspace, launch()) == expected


def test_each_sample_is_used_once_per_epoch_across_failures_and_resizes(workspace):
    """36 samples, in batches of 3, leave nothing to pad on these sizes."""
    (workspace.directory / "hosts").write_text("localhost:2")
    plan(
        workspace,
        {"step": 3, "rank": 0, "how": "echo localhost:3 >new; mv new hosts"},
        {"step": 7, "rank": 2, "how": "raise"},
    )
    flags = ["--min-np", "1", "--host-discovery-script", "cat hosts"]
    environment = {**os.environ, "SAMPLES": "36", "KINDS": "shard"}
    used = result(workspace, workspace.start(*flags, TRAINER, env=environment))["used"]
    assert starts(workspace) == [2, 3, 3]
    assert_each_sample_once_per_epoch(used, 36)


def test_a_job_on_two_hosts_survives_the_loss_of_one(workspace):
    plan(workspace, {"step": 9, "rank": 0, "how": "power-off host2"})
    environment = {**mpi.environment("openmpi"), "SAMPLES": "36", "KINDS": "shard"}
    flags = ["-H", "host2,host1", "--min-np", "1", "-x", "SAMPLES", "-x", "KINDS"]
    process = workspace.start(*flags, TRAINER, prefix=[mpi.WITH_HOSTS, "2", "--"], env=environment)
    used = result(workspace, process)["used"]
    assert starts(workspace) == [2, 1]
    assert_each_sample_once_per_epoch(used, 36)


def test_a_job_on_two_hosts_gets_its_int8_residuals_back(workspace, tmp_path_factory):
    options = {"prefix": [mpi.WITH_HOSTS, "2", "--"], "env": {**mpi.environment("openmpi"), "KINDS": "int8"}}
    flags = ["-H", "host1,host2", "-x", "KINDS", "--state-dir", "state", TRAINER]
    calm = Workspace(tmp_path_factory.mktemp("calm"))
    expected = result(calm, calm.start(*flags, **options))
    plan(workspace, {"step": 9, "rank": 1, "how": "kill the rank"})
    assert finish(workspace.start(*flags, **options)).returncode != 0
    assert result(workspace, workspace.start(*flags, **options)) == expected
    assert starts(workspace) == [2, 2]
