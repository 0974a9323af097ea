"""The ways in which a CMake project gets hvdcpp."""

import json
import sys

import pytest

from cpp.building import (
    PROGRAMS,
    ROOT,
    TEST_CXX,
    build,
    configure,
    lines_with,
    may_build,
    package_folder,
    pi_on,
    run,
)
from support.setups import shared_memory

pytestmark = may_build

PARENT = PROGRAMS / "parent"
# No optimisation, which takes most of a build's time.
QUICK = {"CMAKE_BUILD_TYPE": "None", "CMAKE_CXX_COMPILER": TEST_CXX}


def expect_pi(folder):
    assert lines_with("rank ", run(*shared_memory(2).launcher, folder / "allreduce")) == pi_on(2)


@pytest.fixture(scope="module")
def parent_build(tmp_path_factory):
    """One build of the library, without Python, serves every test that needs it from source."""
    folder = tmp_path_factory.mktemp("parent")
    build_in_parent(folder, "add_subdirectory")
    return folder


def build_in_parent(folder, how):
    # Both ways put hvdcpp into one folder, so it is compiled once.
    for made in ("CMakeCache.txt", "allreduce"):
        (folder / made).unlink(missing_ok=True)
    without_python = {"CMAKE_DISABLE_FIND_PACKAGE_Python": "ON"}
    configure(PARENT, folder, SOURCE=ROOT, HOW=how, HVDCPP_INSTALL="ON", **without_python, **QUICK)
    build(folder)


@pytest.mark.parametrize("how", ["add_subdirectory", "FetchContent"])
@pytest.mark.slow
def test_a_parent_project_builds_it_and_keeps_its_own_settings(parent_build, how):
    build_in_parent(parent_build, how)
    expect_pi(parent_build)


@pytest.mark.slow
def test_cmake_installs_a_package_that_can_be_moved(parent_build, tmp_path):
    run("cmake", "--install", parent_build, "--prefix", tmp_path / "installed")
    prefix = (tmp_path / "installed").rename(tmp_path / "moved here")
    hidden = parent_build.rename(tmp_path / "gone")
    try:
        configure(PARENT, tmp_path / "app", SOURCE=ROOT, CMAKE_PREFIX_PATH=prefix)
        build(tmp_path / "app")
        expect_pi(tmp_path / "app")
    finally:
        hidden.rename(parent_build)
    (library,) = prefix.rglob("libhvdcpp.so.1")
    assert library.with_name("libhvdcpp_tbb.so").exists()
    assert [folder.name for folder in (prefix / "include").iterdir()] == ["hvdcpp"]


@pytest.mark.parametrize("how", ["find_package", "add_subdirectory"])
@pytest.mark.parametrize("own_torch", ["before", "after", "never"])
def test_the_adapter_takes_the_applications_own_libtorch_if_it_has_one(how, own_torch, tmp_path):
    settings = {"HOW": how, "OWN_TORCH": own_torch, "hvdcpp_DIR": package_folder()}
    configure(PARENT, tmp_path, SOURCE=ROOT, CMAKE_EXPORT_COMPILE_COMMANDS="ON", **settings)
    entries = json.loads((tmp_path / "compile_commands.json").read_text())
    (command,) = [entry["command"] for entry in entries if entry["file"].endswith("digits.cpp")]
    assert ("THE_APPLICATIONS_OWN_TORCH" in command) == (own_torch != "never")
    assert ("torch/csrc/api/include" in command) == (own_torch == "never")


def test_a_libtorch_that_is_asked_for_and_broken_is_an_error(tmp_path):
    (tmp_path / "TorchConfig.cmake").touch()
    output = configure(PROGRAMS, tmp_path, hvdcpp_DIR=package_folder(), Torch_DIR=tmp_path, fails=True)
    assert "LibTorch was not found" in output


def test_the_library_exports_only_its_c_interface_and_needs_no_cpp_runtime():
    library = package_folder().with_name("libhvdcpp.so.1")
    symbols = [line.split()[-1] for line in run("nm", "--dynamic", "--defined-only", library).splitlines()]
    assert "hvdcpp_start@@HVDCPP_1" in symbols
    assert [name for name in symbols if not name.startswith("hvdcpp_")] == ["HVDCPP_1"]
    assert "libstdc++" not in run("readelf", "--dynamic", library)


def test_python_m_hvdcpp_says_how_to_use_it():
    assert "--cmake-dir" in run(sys.executable, "-m", "hvdcpp", fails=True)
