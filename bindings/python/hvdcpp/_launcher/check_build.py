"""`hvdrun --check-build`: what this installation can use, and how to get the rest."""

from __future__ import annotations

import importlib
import importlib.metadata
import json
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from packaging.version import InvalidVersion, Version

from hvdcpp import __version__
from hvdcpp._as_horovod import HOROVOD_VERSION
from hvdcpp._launcher.base.errors import LaunchError
from hvdcpp._launcher.starters.mpi_flavors import find_mpirun

Row = tuple[str, bool, str]  # name, available, what was found or else why not


@dataclass(frozen=True)
class Package:
    """A Python package that some part of hvdcpp uses. One of hvdcpp's extras requires the same versions."""

    name: str
    distribution: str
    oldest: str | None = None
    variants: tuple[str, ...] = ()  # Other distributions of the same code.
    also: tuple[str, ...] = ()  # What else pip must be given.

    @property
    def requirement(self) -> str:
        return f"{self.distribution}>={self.oldest}" if self.oldest else self.distribution


PACKAGES = (
    Package("PyTorch", "torch", "2.4"),
    Package("TensorFlow", "tensorflow", "2.16", ("tensorflow-cpu", "tensorflow-aarch64", "tf-nightly")),
    Package("Keras", "keras", "3.3", ("keras-nightly",)),
    Package("tf_keras", "tf-keras", "2.16"),
    Package("JAX", "jax", "0.7.2"),
    Package("optax", "optax", "0.2"),
    Package("MXNet", "mxnet", "1.9.1", ("mxnet-cu112", "mxnet-cu117"), also=("numpy<1.24",)),
    Package("NumPy", "numpy"),
    Package("Ray", "ray", "2.10"),
    Package("Spark", "pyspark", "3.5"),
    Package("mpi4py", "mpi4py"),
    Package("matplotlib", "matplotlib", "3.6"),
)
_HOROVOD_SECTIONS = {
    "Frameworks": ("TensorFlow", "PyTorch", "MXNet"),
    "Controllers": ("MPI", "Gloo"),
    "Tensor Operations": ("NCCL", "DDL", "CCL", "MPI", "Gloo"),
}


def build_report() -> str:
    return f"hvdcpp {__version__}\n\n" + format_rows([*_packages(), *_backends(), _mpi_launcher(), _ssh()])


def horovod_report() -> str:
    """The same findings under the headings of `horovodrun --check-build`."""
    found = {
        name.removeprefix("one") for name, is_available, _ in (*_packages(), *_backends()) if is_available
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


def _packages() -> list[Row]:
    return [_package(package) for package in PACKAGES]


def _package(package: Package) -> Row:
    """It reads only metadata, since importing every framework would take many seconds."""
    for distribution in (package.distribution, *package.variants):
        try:
            version = importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
        if _is_older(version, package.oldest):
            upgrade = _pip_install(replace(package, distribution=distribution))
            return package.name, False, f"{version} is too old; run `{upgrade}`"
        return package.name, True, version
    return package.name, False, f"not installed; run `{_pip_install(package)}`"


def _is_older(version: str, oldest: str | None) -> bool:
    try:
        return oldest is not None and Version(version) < Version(f"{oldest}.dev0")
    except InvalidVersion:  # Some vendors' builds have such versions.
        return False


def _pip_install(package: Package) -> str:
    return shlex.join(["pip", "install", package.requirement, *package.also])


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


def _ssh() -> Row:
    if path := shutil.which("ssh"):
        return "ssh", True, path
    return "ssh", False, "not on PATH; to start ranks on other hosts, run `apt install openssh-client`"
