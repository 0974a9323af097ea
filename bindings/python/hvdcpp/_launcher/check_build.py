"""`hvdrun --check-build`: what this installation can use, and how to get the rest."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import json
from collections.abc import Sequence

from hvdcpp import __version__
from hvdcpp._as_horovod import HOROVOD_VERSION
from hvdcpp._launcher.base.errors import LaunchError
from hvdcpp._launcher.starters.mpi_flavors import find_mpirun

Row = tuple[str, bool, str]  # name, available, what was found or else why not

# The distributions that provide each. The first is also the name of hvdcpp's extra.
_FRAMEWORKS = {
    "PyTorch": ("torch",),
    "TensorFlow": ("tensorflow", "tensorflow-cpu", "tensorflow-aarch64", "tf-nightly"),
    "Keras": ("keras", "tf-keras"),
    "JAX": ("jax",),
    "MXNet": ("mxnet", "mxnet-cu112", "mxnet-cu117"),
}
_HOROVOD_SECTIONS = {
    "Frameworks": ("TensorFlow", "PyTorch", "MXNet"),
    "Controllers": ("MPI", "Gloo"),
    "Tensor Operations": ("NCCL", "DDL", "CCL", "MPI", "Gloo"),
}


def build_report() -> str:
    return f"hvdcpp {__version__}\n\n" + format_rows([*_frameworks(), *_backends(), _mpi_launcher()])


def horovod_report() -> str:
    """The same findings under the headings of `horovodrun --check-build`."""
    found = {
        name.removeprefix("one") for name, is_available, _ in (*_frameworks(), *_backends()) if is_available
    }
    lines = [f"Horovod v{HOROVOD_VERSION}:"]
    for heading, names in _HOROVOD_SECTIONS.items():
        lines += ["", f"Available {heading}:", *(f"    [{'X' if n in found else ' '}] {n}" for n in names)]
    return "\n".join([*lines, "", f"This is hvdcpp {__version__}; `hvdrun --check-build` shows more."])


def main() -> None:
    """The helper process behind `mpi_built` and its like: print the backends' rows as a line of JSON."""
    print(f"\n{json.dumps(_backends())}")


def format_rows(rows: Sequence[Row]) -> str:
    width = max(len(name) for name, _, _ in rows)
    lines = []
    for name, is_available, detail in rows:
        start = f"[{'X' if is_available else ' '}] {name:<{width}}  "
        lines.append(start + detail.replace("\n", "\n" + " " * len(start)))
    return "\n".join(lines)


def _frameworks() -> list[Row]:
    return [_framework(name, distributions) for name, distributions in _FRAMEWORKS.items()]


def _framework(name: str, distributions: Sequence[str]) -> Row:
    for distribution in distributions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return name, True, importlib.metadata.version(distribution)
    return name, False, f"not installed; run `pip install 'hvdcpp[{distributions[0]}]'`"


def _backends() -> list[Row]:
    try:
        native = importlib.import_module("hvdcpp._native")
    except ImportError as error:
        return [("runtime", False, f"cannot be loaded ({error}); reinstall hvdcpp")]
    return list(native.probe_backends())


def _mpi_launcher() -> Row:
    try:
        mpirun = find_mpirun()
    except LaunchError as error:
        return "MPI launcher", False, str(error)
    return "MPI launcher", True, f"{mpirun.description} ({mpirun.path})"
