"""tools/api.py reads the source without importing it. These compare its pages with the imported package."""

import importlib
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
PACKAGE = "bindings/python/hvdcpp"


def run_tool(root, *flags):
    command = [sys.executable, root / "tools/api.py", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("adapter", ["torch", "numpy"])
def test_each_public_name_is_there_with_its_parameters(adapter):
    own, shared = ((ROOT / "docs" / name).read_text() for name in (f"api-{adapter}.md", "api.md"))
    module = importlib.import_module(f"hvdcpp.{adapter}")
    for name in module.__all__:
        assert f"### `{name}`" in own or f"[`{name}`](api.md#" in own
        value = getattr(module, name)
        if inspect.isfunction(value):
            written = re.search(rf"(?s)\n### `{name}`\s+```python\n{name}\((.*?)\)\n```", own + shared)[1]
            parameters = re.findall(r"(?:^|,)[\s*]*([a-z]\w*)", written)
            assert parameters == list(inspect.signature(value).parameters), name


def test_a_new_name_needs_a_docstring_and_then_an_entry(tmp_path):
    shutil.copytree(ROOT / PACKAGE, tmp_path / PACKAGE, ignore=shutil.ignore_patterns("*.so*", "__pycache__"))
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    (tmp_path / "tools").mkdir()
    shutil.copy(ROOT / "tools/api.py", tmp_path / "tools")
    module = tmp_path / PACKAGE / "jax/rest.py"

    module.write_text('__all__ = ["nap"]\ndef nap(seconds=1): ...\n')
    assert "hvdcpp.jax.rest.nap is public, and has no docstring" in run_tool(tmp_path).stderr
    module.write_text('__all__ = ["nap"]\ndef nap(seconds=1): "Rest."\n')
    assert "Not as the docstrings say: api-jax.md." in run_tool(tmp_path, "--check").stderr
