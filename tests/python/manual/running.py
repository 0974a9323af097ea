"""Runs the examples of a page on test hosts, in the Python environment that they need."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from manual.pages import Examples
from support import mpi, processes

ROOT = Path(__file__).resolve().parents[3]
TIME_LIMIT = 420

_DEFAULT_ENVIRONMENT = ROOT / ".venv"
_ENVIRONMENTS = {
    "mxnet": ROOT / "build/oldest-frameworks",
    "tensorflow|keras|jax": ROOT / "build/frameworks",
    "ray|spark|pyspark": ROOT / "build/clusters",
}


def run(
    examples: Examples, scratch: Path, time_limit: float = TIME_LIMIT, emulates_gpus: bool = False
) -> None:
    """Fail the test unless all commands succeed in time. Their output becomes the test's."""
    folder, script, log = scratch / "page", scratch / "commands.sh", scratch / "log"
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name, code in examples.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(code)
        (folder / name).chmod(0o755 if code.startswith("#!") else 0o644)
    script.write_text(examples.commands)

    scripts = [(ROOT / name).read_text() for name in _shipped_scripts(examples.commands)]
    code = "\n".join([examples.commands, *examples.files.values(), *scripts])
    hosts = 2 if re.search(r"\bhost2\b", code) else 1
    path = _programs_of(_environment_for(code), scratch / "bin")
    if hosts == 2 or re.search(r"(?i)(?<![a-z])mpi|(\b|one)ccl\b", examples.commands):
        path.append(
            mpi.prefix("intel" if re.search(r"(\b|one)ccl\b", examples.commands) else "mpich") / "bin"
        )

    emulation = [ROOT / "tests/cuda/with-emulation"] if emulates_gpus else []
    command = [mpi.WITH_HOSTS, hosts, "--", "env", "-C", folder, *emulation, "bash", "-ex", script]
    variables = {"PATH": os.pathsep.join(map(str, [*path, os.environ["PATH"]]))}
    # The pages set no time limits, and on a loaded machine the check of the hosts can outlast its default.
    variables["HOROVOD_START_TIMEOUT"] = str(TIME_LIMIT)
    process = processes.start(list(map(str, command)), log, variables)
    try:
        failure = process.wait(time_limit) and f"a command failed with exit code {process.returncode}"
    except subprocess.TimeoutExpired:
        failure = f"the commands still ran after {time_limit} s"
    finally:
        processes.end(process)
    print(log.read_text(errors="replace"))
    if failure:
        pytest.fail(f"{failure}; the files are in {folder}", pytrace=False)


def _shipped_scripts(commands: str) -> list[str]:
    return [name for name in re.findall(r"examples/\w+\.py", commands) if (ROOT / name).exists()]


def _environment_for(code: str) -> Path:
    for packages, environment in _ENVIRONMENTS.items():
        if re.search(rf"(?m)^\s*(import|from) (hvdcpp\.|horovod\.)?({packages})\b", code):
            return environment
    return _DEFAULT_ENVIRONMENT


def _programs_of(environment: Path, launchers: Path) -> list[Path]:
    """The folders for PATH. Most environments borrow .venv's packages, but not their programs."""
    python = environment / "bin/python"
    if not python.exists():
        pytest.fail(f"{environment} is missing; run `make test-manual`", pytrace=False)
    launchers.mkdir()
    for name in ("hvdrun", "hvdbench", "torchrun"):
        _, program = (_DEFAULT_ENVIRONMENT / "bin" / name).read_text().split("\n", 1)
        (launchers / name).write_text(f"#!{python}\n{program}")
        (launchers / name).chmod(0o755)
    return [python.parent, launchers, _DEFAULT_ENVIRONMENT / "bin"]
