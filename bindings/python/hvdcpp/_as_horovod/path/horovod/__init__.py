"""hvdcpp under Horovod's name: each `horovod.x` is the very module `hvdcpp.x`."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from hvdcpp import common, runner
from hvdcpp._as_horovod import HOROVOD_VERSION
from hvdcpp.runner import run

__all__ = ["common", "run", "runner"]
__version__ = HOROVOD_VERSION


def _own_name(alias: str) -> str:
    return "hvdcpp" + alias.removeprefix("horovod")


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not fullname.startswith("horovod."):
            return None
        own = importlib.util.find_spec(_own_name(fullname))
        if own is None:
            return None
        return ModuleSpec(fullname, self, is_package=own.submodule_search_locations is not None)

    def exec_module(self, module: ModuleType) -> None:
        # An import yields what is in sys.modules afterwards. A second copy would have a runtime of its own.
        sys.modules[module.__name__] = importlib.import_module(_own_name(module.__name__))


sys.meta_path.insert(0, _Aliases())
