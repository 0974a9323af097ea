"""Builds the native module and the C++ library with CMake. The package's metadata is in pyproject.toml."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def tbb_prefixes() -> list[str]:
    """Where the tbb-devel wheel put its headers: the root of pip's build environment."""
    try:
        files = metadata.files("tbb-devel") or []
    except metadata.PackageNotFoundError:
        return []
    headers = (file for file in files if file.match("include/oneapi/tbb.h"))
    return [str(Path(header.locate()).resolve().parents[2]) for header in headers]


def cmake(*arguments: str) -> None:
    subprocess.run(["cmake", *arguments], check=True)


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        build = Path(self.build_temp).resolve()
        # A cache left by an earlier install names tools in a build environment that is gone.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        settings = [
            "-DHVDCPP_PYTHON=ON",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DCMAKE_PREFIX_PATH={';'.join(tbb_prefixes())}",
            # conda's compilers and cross-compiling tools pass their settings in this variable.
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        cmake("-S", str(Path(__file__).resolve().parent), "-B", str(build), "-G", "Ninja", *settings)
        cmake("--build", str(build), "--parallel", jobs)
        self._install(ext)

    def copy_extensions_to_source(self) -> None:
        """For an editable install, where setuptools would copy the module and leave the rest behind."""
        self._install(self.extensions[0])

    def _install(self, ext: Extension) -> None:
        package_parent = Path(self.get_ext_fullpath(ext.name)).resolve().parent.parent
        cmake("--install", str(Path(self.build_temp).resolve()), "--prefix", str(package_parent), "--strip")


if sys.platform != "linux":
    sys.exit("hvdcpp runs on Linux only. On Windows use WSL; on macOS, a Linux container.")

setup(ext_modules=[Extension("hvdcpp._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
