"""Starts a module of the launcher as a helper process: `python -I _helpers.py MODULE ARGUMENT...`.

This file is also the script that such a process runs. It is run by its path and in isolated mode, so that a
`random.py` in the user's project cannot break it.
"""

from __future__ import annotations

import importlib
import os
import sys

SCRIPT = os.path.abspath(__file__)
PACKAGE_DIRECTORY = os.path.dirname(SCRIPT)


def helper_command(module: str, *arguments: str) -> list[str]:
    """The command that calls `main(*arguments)` in a module of the launcher."""
    return [sys.executable, "-I", SCRIPT, module, *arguments]


def _run_helper(module: str, *arguments: str) -> None:
    # This very copy of the package must win, without its neighbours hiding the standard library.
    sys.path.insert(0, os.path.dirname(PACKAGE_DIRECTORY))
    importlib.import_module("hvdcpp")
    del sys.path[0]
    importlib.import_module(f"hvdcpp._launcher.{module}").main(*arguments)


if __name__ == "__main__":
    _run_helper(*sys.argv[1:])
