"""Programs that were built against the released headers run on this library."""

import re
import shutil

import pytest

from cpp.building import ROOT, TEST_CXX, build, configure, may_build, package_folder, run
from support.setups import shared_memory

pytestmark = may_build

RELEASE = "a1b7ef0"
HEADERS = ["core/api/include", "bindings/torch/include"]
LIBRARY = "libhvdcpp.so.1"
LEFT_OUT = [
    # It expects an error for the allgather of a 0-d tensor, which works now.
    "TorchCollectives.TensorsThatCannotTravelAreRefused",
    # It has a race of its own: one rank may leave before another has submitted.
    "Lifecycle.HandlesResultsAndSetsMayOutliveTheRuntime",
]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release's public headers and the programs that tested them."""
    folder = tmp_path_factory.mktemp("release")
    run("git", "-C", ROOT, "archive", "--output", folder / "files.tar", RELEASE, *HEADERS, "tests/api")
    run("tar", "--extract", "--file", folder / "files.tar", "--directory", folder)
    return folder


def test_every_released_function_is_exported_with_its_version(release):
    header = (release / HEADERS[0] / "hvdcpp/detail/abi.h").read_text()
    released = {f"{name}@@HVDCPP_1" for name in re.findall(r"\b(hvdcpp_\w+)\(", header)}
    exported = run("nm", "--dynamic", "--defined-only", package_folder().with_name(LIBRARY)).split()
    assert "hvdcpp_add_reducer@@HVDCPP_1" in released
    assert released <= set(exported)


@pytest.mark.slow
def test_the_released_suites_pass_on_this_library(release):
    # A package that has this library and the released headers.
    package, programs = release / "hvdcpp", release / "programs"
    shutil.copytree(package_folder(), package / "cmake")
    for headers in HEADERS:
        shutil.copytree(release / headers, package / "include", dirs_exist_ok=True)
    for library in package_folder().parent.glob("libhvdcpp*"):
        (package / library.name).symlink_to(library)
    configure(release / "tests/api", programs, hvdcpp_DIR=package / "cmake", CMAKE_CXX_COMPILER=TEST_CXX)
    build(programs)

    setup, flags = shared_memory(3), ["--gtest_brief=1", f"--gtest_filter=-{':'.join(LEFT_OUT)}"]
    for program in ("plain_tests", "torch_tests"):
        output = run(*setup.launcher, programs / program, *flags, environment=setup.environment)
        assert len(re.findall(r"PASSED  \] [1-9]\d+ tests", output)) == 3
