"""The conda recipe and the Spack package repeat facts of pyproject.toml, and must agree with it."""

from __future__ import annotations

import ast
import re
import sys
from pathlib import Path

import yaml
from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # It comes with pytest.

ROOT = Path(__file__).resolve().parents[3]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
VERSION = re.search(r'__version__ = "(.+)"', (ROOT / "bindings/python/hvdcpp/__init__.py").read_text())[1]
CONDA = yaml.safe_load((ROOT / "packaging/conda/recipe.yaml").read_text())
SPACK = (ROOT / "packaging/spack/spack_repo/hvdcpp/packages/py_hvdcpp/package.py").read_text()


def bounds(requirements: list[str]) -> dict[str, str]:
    return {each.name.lower(): str(each.specifier) for each in map(Requirement, requirements)}


BUILD = bounds(PYPROJECT["build-system"]["requires"])
RUN = bounds(PROJECT["dependencies"])
# The wheel builds against an old oneTBB, to run with any. conda and Spack link to the one that they install.
del BUILD["tbb-devel"]
TBB = RUN.pop("tbb")


def spack_dependencies(kind: str) -> dict[str, str]:
    """Those of one type, with PyPI's names and notation."""
    found = {}
    for node in ast.walk(ast.parse(SPACK)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "depends_on":
            options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}
            name, lowest = re.fullmatch(r"(?:py-)?([\w-]+)(?:@([\d.]+):)?", node.args[0].value).groups()
            if kind in options.get("type", ("build", "link")):
                found[name] = f">={lowest}" if lowest else ""
    return found


def test_the_conda_recipe_describes_this_release() -> None:
    assert CONDA["package"] == {"name": PROJECT["name"], "version": VERSION}
    assert CONDA["about"]["summary"] == PROJECT["description"]
    assert CONDA["about"]["license"] == PROJECT["license"]
    assert dict(line.split(" = ") for line in CONDA["build"]["python"]["entry_points"]) == PROJECT["scripts"]


def test_the_conda_recipe_has_the_same_dependencies() -> None:
    listed = CONDA["requirements"]
    to_build = bounds([line for line in listed["build"] + listed["host"] if not line.startswith("$")])
    assert to_build == {**BUILD, "python": "", "pip": "", "tbb-devel": TBB}
    assert bounds(listed["run"]) == {**RUN, "python": ""}


def test_the_spack_package_describes_this_release() -> None:
    assert set(re.findall(r"\d+\.\d+\.\d+", SPACK)) == {VERSION}
    assert f'version("{VERSION}")' in SPACK
    assert f'license("{PROJECT["license"]}")' in SPACK


def test_the_spack_package_has_the_same_dependencies() -> None:
    python = {"python": PROJECT["requires-python"]}
    extras = bounds(PROJECT["optional-dependencies"]["numpy"] + PROJECT["optional-dependencies"]["torch"])
    assert spack_dependencies("build") == {**BUILD, **RUN, **python, "cxx": "", "intel-tbb": TBB}
    assert spack_dependencies("run") == {**RUN, **python, **extras, "mpi": ""}


def test_the_files_that_their_tests_run_exist() -> None:
    paths = [path for test in CONDA["tests"] for path in test.get("files", {}).get("source", [])]
    paths.append(re.search(r'training_script = "(.+)"', SPACK)[1])
    assert [path for path in paths if not (ROOT / path).exists()] == []
