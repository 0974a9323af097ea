"""The extras, the adapters and `hvdrun --check-build` must agree on the versions that hvdcpp works with."""

import importlib.metadata
import re

import pytest
from packaging.requirements import Requirement

from cpp.building import ROOT
from hvdcpp._launcher.check_build import PACKAGES, _packages, format_rows

OLDEST = {package.distribution: package.oldest for package in PACKAGES}
# The runtime reports these by loading their libraries.
LIBRARIES = {"mpich", "openmpi", "oneccl"}


def test_check_build_lists_what_the_extras_install_with_the_same_bounds():
    bounds = {}
    for requirement in map(Requirement, importlib.metadata.requires("hvdcpp")):
        if "extra" in str(requirement.marker) and requirement.name not in LIBRARIES:
            lower = (each.version for each in requirement.specifier if each.operator in (">=", "=="))
            bounds[requirement.name] = next(lower, None)
    assert bounds == OLDEST


def test_the_adapters_ask_for_those_versions_too():
    source = "\n".join(path.read_text() for path in (ROOT / "bindings" / "python" / "hvdcpp").rglob("*.py"))
    asked = re.findall(r'require\([^,()]+, "(\w+)", "([\d.]+)"', source)
    asked += [("torch", version) for version in re.findall(r"needs PyTorch ([\d.]+) or later", source)]
    assert {module for module, _ in asked} == {
        "jax",
        "keras",
        "mxnet",
        "optax",
        "tensorflow",
        "tf_keras",
        "torch",
    }
    for module, version in asked:
        assert OLDEST[module.replace("_", "-")] == version


def test_cibuildwheel_builds_every_python_of_the_classifiers():
    metadata = importlib.metadata.metadata("hvdcpp")
    minors = re.findall(r"Python :: 3\.(\d+)", "\n".join(metadata.get_all("Classifier")))
    assert metadata["Requires-Python"] == f">=3.{minors[0]}"
    assert f'build = "cp3{{{",".join(minors)}}}-manylinux_*"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("distribution", "version", "row"),
    [
        ("torch", "2.3.1+cpu", "[ ] PyTorch 2.3.1+cpu is too old; run `pip install 'torch>=2.4'`"),
        ("torch", "2.4.0a0+git1", "[X] PyTorch 2.4.0a0+git1"),
        ("torch", "a vendor's", "[X] PyTorch a vendor's"),
        ("tensorflow_cpu", "2.9", "[ ] TensorFlow 2.9 is too old; run `pip install 'tensorflow-cpu>=2.16'`"),
        ("mxnet", "1.8", "[ ] MXNet 1.8 is too old; run `pip install 'mxnet>=1.9.1' 'numpy<1.24'`"),
    ],
)
def test_check_build_judges_the_installed_version(tmp_path, monkeypatch, distribution, version, row):
    metadata = tmp_path / f"{distribution}-0.dist-info" / "METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Name: {distribution}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert row in re.sub("  +", " ", format_rows(_packages())).splitlines()
