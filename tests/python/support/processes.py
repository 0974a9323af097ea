"""Starts and ends the commands of a test, and packs functions for them to run."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import marshal
import os
import signal
import subprocess
import sys
import types
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import cloudpickle

_IMPORT_ROOT = Path(__file__).resolve().parents[1]


def start(command: Sequence[str], log: Path, environment: Mapping[str, str]) -> subprocess.Popen:
    """Start `command` in a process group of its own, with `support` importable and all output in `log`."""
    variables = {**os.environ, **environment}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_IMPORT_ROOT), variables.get("PYTHONPATH")]))
    with log.open("wb") as output:
        return subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def end(process: subprocess.Popen) -> None:
    """End a process from `start`. A launcher first gets the chance to end its ranks."""
    for request in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, request)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=5)


class _Pickler(cloudpickle.Pickler):
    # cloudpickle drops the file name of code, without which a traceback shows no source lines.
    dispatch_table: ClassVar[ChainMap] = ChainMap(
        {types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))},
        cloudpickle.Pickler.dispatch_table,
    )


def pack(function: Callable[..., object], *args: object, **kwargs: object) -> bytes:
    """Pickle a call. Test modules travel by value, which keeps the messages of pytest's asserts."""
    for part in (function, *args, *kwargs.values()):
        if inspect.isfunction(part) and part.__module__.rpartition(".")[2].startswith("test_"):
            cloudpickle.register_pickle_by_value(sys.modules[part.__module__])
    packed = io.BytesIO()
    _Pickler(packed).dump(functools.partial(function, *args, **kwargs))
    return packed.getvalue()
