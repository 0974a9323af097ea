"""The batch scripts of docs/slurm.md and the manifest of docs/kubernetes.md, as they are written."""

import os
import re
import shlex

import pytest
import yaml

from manual import pages, running
from support import mpi, processes

pytestmark = pytest.mark.timeout(running.TIME_LIMIT + 30)

_INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


def save_files(page, folder):
    for name, code in pages.examples_of((running.ROOT / "docs" / page).read_text()).files.items():
        (folder / name).write_text(code)


def search_path():
    return os.pathsep.join(
        map(str, [running.ROOT / ".venv/bin", mpi.prefix("mpich") / "bin", os.environ["PATH"]])
    )


def run_under(wrapper, script, folder):
    """Returns the output of a shell script, which must succeed."""
    command = [*wrapper, "env", "-C", folder, "bash", "-ec", script]
    process = processes.start(list(map(str, command)), folder / "log", {"PATH": search_path()})
    try:
        code = process.wait(running.TIME_LIMIT)
    finally:
        processes.end(process)
        print(output := (folder / "log").read_text())
    assert code == 0
    return output


def results_in(output):
    return sorted(re.findall(r"rank \d of \d.*?: the mean of the ranks is [\d.]+", output))


@pytest.mark.root
@pytest.mark.parametrize("name", ["srun.sbatch", "hvdrun.sbatch"])
def test_a_batch_script_runs_on_slurm(name, tmp_path):
    save_files("slurm.md", tmp_path)
    # `sbatch --wait` may look only every half minute.
    script = f"""
        job=$(sbatch --parsable {name})
        while [[ $(squeue --noheader) ]]; do sleep 0.5; done
        cat train.log
        scontrol show job "$job"
    """
    output = run_under([running.ROOT / "tests/slurm/with-slurm"], script, tmp_path)
    assert "JobState=COMPLETED" in output
    assert len(results_in(output)) == 4
    assert results_in(output) == results_in((running.ROOT / "docs/slurm.md").read_text())


@pytest.fixture
def manifest(tmp_path):
    save_files("kubernetes.md", tmp_path)
    return list(yaml.safe_load_all((tmp_path / "train.yaml").read_text()))


def test_the_manifest_fits_the_schemas_of_kubernetes(manifest):
    import kubernetes_validate

    for resource in manifest:
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)


def variables_of(container, index):
    """What the kubelet gives the container in the pod of that index."""

    def value_of(entry):
        if "value" in entry:
            return entry["value"]
        if "secretKeyRef" in entry["valueFrom"]:
            return "a secret"
        return {_INDEX_FIELD: str(index)}[entry["valueFrom"]["fieldRef"]["fieldPath"]]

    return {entry["name"]: value_of(entry) for entry in container["env"]}


@pytest.mark.root
def test_the_pods_of_the_manifest_form_a_job(manifest, tmp_path):
    service, job = manifest
    pod = job["spec"]["template"]
    # Only on these conditions does the pod of an index get the DNS name JOB-INDEX.SERVICE.
    assert job["spec"]["completionMode"] == "Indexed"
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert service["metadata"]["name"] == pod["spec"]["subdomain"]
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == 2
    name = f"{job['metadata']['name']}-0.{service['metadata']['name']}"

    (container,) = pod["spec"]["containers"]
    starts = []
    for index in range(2):
        variables = {"PATH": search_path(), **variables_of(container, index)}
        command = ["env", "-C", str(tmp_path), *map("=".join, variables.items()), *container["command"]]
        starts.append(shlex.join(["ssh", "-n", f"host{index + 1}", shlex.join(command)]))
    # The test hosts share an /etc/hosts of their own.
    script = f"echo 10.77.0.1 {name} >>/etc/hosts; {starts[1]} & {starts[0]}; wait $!"
    output = run_under([mpi.WITH_HOSTS, 2, "--"], script, tmp_path)
    assert results_in(output) == [f"rank {rank} of 2: the mean of the ranks is 0.5" for rank in range(2)]
