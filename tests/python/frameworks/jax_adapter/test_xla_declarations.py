import subprocess
from pathlib import Path

import jax


def test_the_handlers_declare_xlas_interface_as_its_header_does():
    here = Path(__file__).parent
    includes = ["-I", here.parents[3], "-isystem", jax.ffi.include_dir()]
    command = ["c++", "-std=c++20", "-fsyntax-only", *includes, here / "declarations.cpp"]
    compiled = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert compiled.returncode == 0, compiled.stderr
