"""Finds out what the machine has: GPUs, tools and frameworks."""

from __future__ import annotations

import collections
import importlib.util
import json
import os
import platform
import shlex
import shutil
import sys
from dataclasses import dataclass

from gpu_tests import ROOT, probe
from gpu_tests.commands import Commands
from gpu_tests.report import CannotRunError

# These may probe outside addresses, so they are imported only in a network namespace with no way out.
OTHER_FRAMEWORKS = ("jax", "keras", "tensorflow", "mxnet")
OFFLINE = ROOT / "tests" / "hosts" / "offline"
# The first import from a cold disk is slow.
_PROBE_SECONDS = 120


@dataclass(frozen=True)
class Framework:
    version: str
    gpus: list[str]


def is_installed(module: str) -> bool:
    """Does not import it."""
    return importlib.util.find_spec(module) is not None


class Machine:
    def __init__(self, commands: Commands, emulated_gpus: int | None) -> None:
        self._commands = commands
        self._emulated_gpus = emulated_gpus
        self._frameworks: dict[str, Framework] = {}
        self.is_emulated = emulated_gpus is not None

    def has_program(self, name: str) -> bool:
        return shutil.which(name, path=self._commands.environment["PATH"]) is not None

    def has_header(self, name: str) -> bool:
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        command = [*compiler, "-std=c++20", "-E", "-x", "c++", "-include", name, os.devnull, "-o", os.devnull]
        return self.has_program(compiler[0]) and self._commands.run(command, 60).exit_code == 0

    def check(self) -> None:
        """Raises unless there is all that a run needs."""
        if not self.is_emulated and is_installed("torch") and not self.framework("torch").gpus:
            raise CannotRunError(f"There is no GPU that torch {self.framework('torch').version} can use.")
        modules = ["torch", "numpy", "cloudpickle", "pybind11", "pytest", "pytest_timeout"]
        missing = [name for name in modules if not is_installed(name)]
        missing += ["cmake"] * (not self.has_program("cmake"))
        missing += ["ninja"] * (not self.has_program("ninja") and not self.has_program("make"))
        if missing:
            raise CannotRunError(
                f"Packages are missing. Run: {sys.executable} -m pip install {' '.join(missing)}"
            )

    def variables(self) -> dict[str, str]:
        """What the build and the tests must know of the machine."""
        variables = {"HVDCPP_TEST_GPUS": ",".join(self.gpu_ids())}
        if self.is_emulated:
            variables["EMULATED_GPUS"] = str(self._emulated_gpus)
        if self.has_program("ninja"):
            # Unlike -G, this does not clash with the generator of a folder that is there already.
            variables["CMAKE_GENERATOR"] = "Ninja"
        return variables

    def gpu_ids(self) -> list[str]:
        """The GPUs as CUDA_VISIBLE_DEVICES names them."""
        count = self._emulated_gpus or len(self.framework("torch").gpus)
        visible = None if self.is_emulated else os.environ.get("CUDA_VISIBLE_DEVICES")
        return visible.split(",")[:count] if visible else list(map(str, range(count)))

    def describe(self) -> str:
        if self.is_emulated:
            gpus = f"none; the host emulates {self._emulated_gpus}, and the driver and NCCL too"
            torch = "on the emulation"
        else:
            names = collections.Counter(self.framework("torch").gpus)
            gpus = ", ".join([*(f"{count} x {name}" for name, count in names.items()), self._driver()])
            torch = self.framework("torch").version
        others = ", ".join(filter(is_installed, OTHER_FRAMEWORKS)) or "none"
        lines = [
            f"GPUs: {gpus}",
            f"Host: {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, torch {torch}",
            f"Other frameworks: {others}",
        ]
        if len(self.gpu_ids()) == 1:
            lines.append("Two ranks share one device, and NCCL connects them over loopback.")
        return "\n".join(lines)

    def _driver(self) -> str:
        if not self.has_program("nvidia-smi"):
            return "driver unknown without nvidia-smi"
        query = self._commands.run(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"], 20)
        return f"driver {query.tail(1) if query.exit_code == 0 else 'unknown'}"

    def check_namespaces(self) -> None:
        trial = self._commands.run([OFFLINE, "true"], 20)
        if trial.exit_code != 0:
            raise CannotRunError(f"it must stay offline, and tests/hosts/offline failed: {trial.tail(1)}")

    def framework(self, name: str) -> Framework:
        if name not in self._frameworks:
            prefix = [OFFLINE] * (name in OTHER_FRAMEWORKS)
            asked = self._commands.run([*prefix, sys.executable, "-m", probe.__name__, name], _PROBE_SECONDS)
            _, mark, answer = asked.output.partition(probe.MARK)
            if not mark:
                cause = f"no answer in {_PROBE_SECONDS} s" if asked.exit_code is None else asked.tail(1)
                raise CannotRunError(f"{name} does not start: {cause}")
            self._frameworks[name] = Framework(**json.loads(answer.splitlines()[0]))
        return self._frameworks[name]
