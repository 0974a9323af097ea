"""Makes `import horovod` give hvdcpp.

The stand-in package lies in a folder that is on no search path until it is asked for. So a real Horovod
can be installed beside it, and child processes need nothing but PYTHONPATH. The same goes for the command
`horovodrun` and PATH.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Mapping

# The release whose behaviour is matched. Scripts compare it to decide which calls they may use.
HOROVOD_VERSION = "0.28.1"

_HERE = os.path.dirname(os.path.abspath(__file__))
_FOLDER = os.path.join(_HERE, "path")
_PROGRAMS = os.path.join(_HERE, "bin")


def stand_in_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environment`, so that a process that starts with it finds the stand-in."""
    return {
        "PYTHONPATH": put_first(_FOLDER, environment.get("PYTHONPATH")),
        "PATH": put_first(_PROGRAMS, environment.get("PATH", os.defpath)),
        "HVDCPP_PYTHON": sys.executable,  # For horovodrun, since the python on PATH may be another.
        # Horovod lets replicas differ, and a script that ran there must not start to fail.
        "HVDCPP_CHECK_REPLICAS": environment.get("HVDCPP_CHECK_REPLICAS") or "warn",
    }


def put_first(folder: str, search_path: str | None) -> str:
    others = [entry for entry in search_path.split(os.pathsep) if entry != folder] if search_path else []
    return os.pathsep.join([folder, *others])


def as_horovod() -> None:
    """Make `import horovod.torch` and its like give hvdcpp's modules, here and in child processes.

    Call it before anything imports Horovod. If the ranks' weights differ, you then get a warning instead of
    an error, unless `HVDCPP_CHECK_REPLICAS` is set. See docs/from-horovod.md.
    """
    imported = sys.modules.get("horovod")
    origin = getattr(imported, "__file__", None) or "elsewhere"
    if imported is not None and not os.path.realpath(origin).startswith(os.path.realpath(_FOLDER)):
        raise RuntimeError(
            f"as_horovod: horovod has already been imported from {origin}. Call as_horovod() before that "
            "import, or start the script with `hvdrun --as-horovod`."
        )
    os.environ.update(stand_in_variables(os.environ))
    # It stays on the path, because multiprocessing gives its children this list in place of their own.
    sys.path[:] = [_FOLDER, *(entry for entry in sys.path if entry != _FOLDER)]
    importlib.import_module("horovod")


def is_standing_in() -> bool:
    """Whether `import horovod` gives hvdcpp in this process."""
    return os.path.realpath(_FOLDER) in map(os.path.realpath, sys.path)
