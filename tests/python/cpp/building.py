"""Builds and runs C++ programs that use hvdcpp."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import processes

ROOT = Path(__file__).resolve().parents[3]
PROGRAMS = ROOT / "tests" / "core" / "api"
TIME_LIMIT = 900
# For the long builds whose subject is not the compiler. The Makefile describes the variable.
TEST_CXX = os.environ.get("TEST_CXX", "c++")

# A test's time includes that of the builds which it is the first to need.
may_build = pytest.mark.timeout(2 * TIME_LIMIT)


def run(*command, environment=None, fails=False):
    """The output of a command that must succeed, or with `fails` must not."""
    with tempfile.TemporaryDirectory(prefix="hvdcpp-") as folder:
        log = Path(folder, "log")
        process = processes.start([str(word) for word in command], log, environment or {})
        try:
            process.wait(timeout=TIME_LIMIT)
        finally:
            processes.end(process)
            output = log.read_text(errors="replace")
            sys.stdout.write(output)  # pytest shows this when the test fails.
    assert (process.returncode != 0) == fails
    return output


def package_folder():
    command = [sys.executable, "-m", "hvdcpp", "--cmake-dir"]
    return Path(subprocess.check_output(command, text=True).rstrip("\n"))


def configure(source, folder, *, fails=False, **settings):
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    return run("cmake", "-S", source, "-B", folder, "-G", "Ninja", *definitions, fails=fails)


def build(folder):
    run("cmake", "--build", folder, "--parallel", len(os.sched_getaffinity(0)))


def compile_by_hand(source, program, *flags):
    """Without CMake, as docs/cpp.md shows it."""
    package = package_folder().parent
    linking = [package / "libhvdcpp.so.1", f"-Wl,-rpath,{package}"]
    compiler = os.environ.get("CXX", "c++")
    run(compiler, "-std=c++20", "-I", package / "include", source, "-o", program, *linking, *flags)


def lines_with(text, output):
    """Sorted, and each from `text` on, which leaves out what a launcher puts before it."""
    return sorted(line[line.index(text) :] for line in output.splitlines() if text in line)


def pi_on(ranks):
    """What examples/cpp/allreduce.cpp prints."""
    return [f"rank {rank} of {ranks}: pi is 3.141592654" for rank in range(ranks)]
