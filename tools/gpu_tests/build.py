"""Builds hvdcpp with CMake, and installs it in a folder of its own."""

from __future__ import annotations

import importlib.metadata
import os
import shutil
import sys
import time
from pathlib import Path

from gpu_tests.commands import Commands
from gpu_tests.machine import Machine
from gpu_tests.report import CannotRunError


def _steps(source: Path, folder: Path, *settings: str) -> list[list[object]]:
    return [
        ["cmake", "-S", source, "-B", folder, "--log-level=WARNING", *settings],
        ["cmake", "--build", folder, "--parallel", len(os.sched_getaffinity(0))],
    ]


def _steps_for_emulation(root: Path) -> list[list[object]]:
    wheels = f"-DHVDCPP_NVIDIA_WHEELS={importlib.metadata.distribution('torch').locate_file('nvidia')}"
    return _steps(root / "tests/cuda/emulator", root / "build/emulator", "-DCMAKE_CXX_FLAGS=-O1", wheels)


def build(root: Path, machine: Machine, commands: Commands, limit: float) -> Path:
    """Returns the folder for PYTHONPATH."""
    folder = root / "build" / "gpu"
    site = folder / "site"
    shutil.rmtree(site, ignore_errors=True)
    shutil.copytree(root / "bindings/python/hvdcpp", site / "hvdcpp")
    steps = _steps(root, folder, "-DHVDCPP_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}")
    steps.append(["cmake", "--install", folder, "--prefix", site])
    if machine.is_emulated:
        steps += _steps_for_emulation(root)
    deadline = time.monotonic() + limit
    for step in steps:
        finished = commands.run(step, deadline - time.monotonic())
        if finished.exit_code is None:
            raise CannotRunError(
                f"The build was stopped at its limit of {limit:g} s, which --build-limit sets. "
                "The next run goes on with it."
            )
        if finished.exit_code != 0:
            raise CannotRunError(f"{finished.tail(30)}\nThe build failed, as the lines above say.")
    return site
