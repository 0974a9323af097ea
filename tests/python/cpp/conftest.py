import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from cpp.building import PROGRAMS, ROOT, build, configure, package_folder


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """examples/cpp and tests/core/api, copied out of the tree and built against the installed package.

    Each has one file that takes most of its time, so the two are built side by side.
    """

    def build_copy(source, folder):
        shutil.copytree(source, folder / "source")
        configure(folder / "source", folder, hvdcpp_DIR=package_folder())
        build(folder)
        return folder

    with ThreadPoolExecutor() as pool:
        examples = pool.submit(build_copy, ROOT / "examples" / "cpp", tmp_path_factory.mktemp("the examples"))
        tests = pool.submit(build_copy, PROGRAMS, tmp_path_factory.mktemp("tests"))
    return SimpleNamespace(examples=examples.result(), tests=tests.result())
