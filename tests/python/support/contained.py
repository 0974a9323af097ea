"""Runs a job with processes, /dev/shm and temporary files of its own, so that all it leaves can be seen."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from support.setups import Setup

_SUPPORT = Path(__file__).resolve().parent
_ONE_HOST = [
    *("unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c"),
    'mount -t tmpfs tmpfs /dev/shm && exec "$@"',
    "sh",
]
_SECONDS_FOR_THE_WARDEN = 30


@dataclass(frozen=True)
class Outcome:
    # None if the launcher still ran at the time limit.
    exit_code: int | None
    ended_at: float
    leftovers: list[str]
    stdout: str
    stderr: str

    def seconds_since_fault(self) -> float | None:
        """From the first `support.faults.note_fault()` to the launcher's end."""
        moments = re.findall(r"fault at ([\d.]+)", self.stdout)
        return self.ended_at - min(map(float, moments)) if moments else None

    def __str__(self) -> str:
        return f"exit code {self.exit_code}\n--- stdout ---\n{self.stdout}--- stderr ---\n{self.stderr}"


def run_contained(
    setup: Setup,
    words: Sequence[object],
    variables: Mapping[str, str] | None = None,
    time_limit: float = 60,
    wrapper: Sequence[str] = (),
) -> Outcome:
    """Runs the set-up's hvdrun with `words`, as the last arguments of `wrapper` if there is one.

    `tests/python` is importable in the ranks.
    """
    with tempfile.TemporaryDirectory(prefix="hvdcpp-") as root:
        folder, scratch = Path(root, "cwd"), Path(root, "tmp")
        folder.mkdir()
        scratch.mkdir()
        environment = {**os.environ, **setup.environment, **(variables or {}), "TMPDIR": str(scratch)}
        paths = [str(_SUPPORT.parent), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        warden = [
            sys.executable,
            "-S",
            _SUPPORT / "warden.py",
            "run",
            time_limit,
            "host2" * bool(setup.prefix),
        ]
        command = [
            *(setup.prefix or _ONE_HOST),
            *warden,
            *wrapper,
            *setup.launcher[len(setup.prefix) :],
            *words,
        ]
        report = subprocess.check_output(
            list(map(str, command)),
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            timeout=time_limit + _SECONDS_FOR_THE_WARDEN,
        )
    return Outcome(**json.loads(report))
