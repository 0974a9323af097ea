"""What `make dist` leaves in dist/. `make test-dist` builds it, and the conda environments used here."""

import platform
import re
import shutil
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

from cpp.building import PROGRAMS, ROOT, TEST_CXX, build, configure, lines_with, may_build, pi_on, run

pytestmark = may_build

CONDA = ROOT / "build" / "conda"
TARGET = f"{platform.machine()}-conda-linux-gnu"
UV = [Path(sys.executable).with_name("uv"), "--quiet", "--system-certs"]
FIT = Path(__file__).with_name("fit.py")
TRAINED = ["trained: [2.0, 3.0]"] * 2


def only(pattern):
    (path,) = (ROOT / "dist").glob(pattern)
    return path


class OldSystem:
    """A file system with glibc 2.28, Python and the wheel. It has no compiler, and not even a shell."""

    def __init__(self, folder):
        self.folder = folder
        self.base = CONDA / f"python-{sysconfig.get_python_version()}"
        self.bin = folder / "venv" / "bin"
        run(*UV, "venv", "--python", self.base, folder / "venv")
        target = ["--python", folder / "venv", "--python-platform", f"{platform.machine()}-manylinux_2_28"]
        run(*UV, "pip", "install", *target, "--only-binary", ":all:", f"{only('*.whl')}[numpy]")
        shutil.copy(FIT, folder)

    def run(self, *command):
        sandbox = [CONDA / "bubblewrap" / "bin" / "bwrap", "--die-with-parent", "--clearenv"]
        sandbox += ["--setenv", "PATH", self.bin, "--setenv", "LD_LIBRARY_PATH", "/usr/lib64"]
        sandbox += ["--ro-bind", CONDA / "compiler" / TARGET / "sysroot" / "lib64", "/lib64"]
        # Every Linux has these two, but the compiler's copy of glibc comes without them.
        for library in ("libgcc_s.so.1", "libstdc++.so.6"):
            sandbox += ["--ro-bind", CONDA / "compiler" / "lib" / library, f"/usr/lib64/{library}"]
        sandbox += [
            "--symlink",
            "lib64",
            "/lib",
            "--bind",
            "/proc",
            "/proc",
            "--dev",
            "/dev",
            "--dir",
            "/tmp",
        ]
        sandbox += ["--ro-bind", self.base, self.base, "--bind", self.folder, self.folder]
        return run(*sandbox, "--chdir", self.folder, *command)


@pytest.fixture(scope="module")
def old_system(tmp_path_factory):
    system = OldSystem(tmp_path_factory.mktemp("old-system"))
    assert system.run("python", "-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))") == "glibc 2.28\n"
    return system


def test_the_wheel_is_tagged_for_glibc_2_28():
    assert only("*.whl").stem.endswith(f"-manylinux_2_28_{platform.machine()}")


def test_the_wheel_trains_on_glibc_2_28_with_no_compiler(old_system):
    output = old_system.run("hvdrun", "-np", "2", "python", FIT.name)
    assert lines_with("trained", output) == TRAINED


def test_the_wheel_finds_onetbb_there(old_system):
    assert "[X] oneTBB" in old_system.run("hvdrun", "--check-build")


def test_no_binary_looks_for_libraries_in_the_folders_of_the_build(old_system):
    (package,) = old_system.folder.glob("venv/lib/python3*/site-packages/hvdcpp")
    search_paths = re.findall(
        r"Library r\w*path: \[(.*)\]", run("readelf", "--dynamic", *package.glob("*.so*"))
    )
    assert search_paths == ["$ORIGIN/../../.."]


def test_a_cpp_program_that_asks_for_the_last_release_links_and_runs_there(old_system):
    package = old_system.run("python", "-m", "hvdcpp", "--cmake-dir").strip()
    compiler = CONDA / "compiler" / "bin" / f"{TARGET}-g++"
    folder = old_system.folder / "program"
    configure(PROGRAMS / "parent", folder, SOURCE=ROOT, hvdcpp_DIR=package, CMAKE_CXX_COMPILER=compiler)
    build(folder)
    assert lines_with("rank ", old_system.run("hvdrun", "-np", "2", folder / "allreduce")) == pi_on(2)


def test_the_sdist_has_what_the_makefile_needs_and_no_binary():
    with tarfile.open(only("*.tar.gz")) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"Makefile", "tools/build-dist", ".clang-tidy", f"tests/python/packages/{FIT.name}"} <= names
    assert [name for name in names if re.search(r"\.(so[.0-9]*|o|pyc)$", name)] == []


def test_the_sdist_builds_with_a_compiler_of_the_system_and_trains_on_the_oldest_python(tmp_path):
    run(*UV, "venv", "--python", CONDA / "python-3.9", tmp_path)
    # Optimisation takes most of a build's time. A copy is new to uv, which would reuse an earlier build.
    unoptimised = {"CMAKE_ARGS": "-DCMAKE_BUILD_TYPE=None", "CXX": TEST_CXX}
    sdist = shutil.copy(only("*.tar.gz"), tmp_path)
    run(*UV, "pip", "install", "--python", tmp_path, f"{sdist}[numpy]", environment=unoptimised)
    python = tmp_path / "bin" / "python"
    assert lines_with("trained", run(python.with_name("hvdrun"), "-np", "2", python, FIT)) == TRAINED
    # Newer syntax in a module that this job does not import would go unseen.
    run(python, "-m", "compileall", "-q", tmp_path / "lib" / "python3.9" / "site-packages" / "hvdcpp")


def test_without_micromamba_the_error_says_so(tmp_path):
    script = ROOT / "tools" / "conda-environment"
    output = run(shutil.which("bash"), script, tmp_path / "new", "zlib", environment={"PATH": ""}, fails=True)
    assert "needs micromamba on PATH" in output
    assert not (tmp_path / "new").exists()
