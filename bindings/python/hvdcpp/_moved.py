"""Lets pickles that earlier releases wrote find the classes and functions that have moved since.

A pickle names a class or a function by the module that defined it, even if that module is private.
Importing this file makes those old modules importable. Only the standard library is used.
"""

from __future__ import annotations

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A module of a release, and where its names are today. Add a row whenever a name that can be pickled moves.
_MODULES = {
    "hvdcpp._capabilities": "hvdcpp._core",
    "hvdcpp._elastic.carrier": "hvdcpp._elastic.restorable",
    "hvdcpp._process_sets": "hvdcpp.common.process_sets",
    "hvdcpp._runtime": "hvdcpp._core",
    "hvdcpp._timeline": "hvdcpp._core",
    "hvdcpp.torch._adasum_optimizer": "hvdcpp.torch._optimizer.adasum",
    "hvdcpp.torch._allreduce": "hvdcpp.torch",
    "hvdcpp.torch._alltoall": "hvdcpp.torch",
    "hvdcpp.torch._broadcast": "hvdcpp.torch",
    "hvdcpp.torch._compression": "hvdcpp.torch.compression",
    "hvdcpp.torch._gather_scatter": "hvdcpp.torch",
    "hvdcpp.torch._objects": "hvdcpp.torch",
    "hvdcpp.torch._requests": "hvdcpp.torch",
    "hvdcpp.torch._sharded_optimizer": "hvdcpp.torch._sharding.optimizer",
    "hvdcpp.torch._sparse": "hvdcpp.torch",
    "hvdcpp.torch._wrapped": "hvdcpp.torch._optimizer.wrapped",
}

# Names in those modules that have another name today.
_NAMES = {
    "Carrier": "Restorable",
    "_CastingCompressor": "FP16Compressor",  # A pickle names this base class only to reach `decompress`.
}

# Classes that hold only data, and that a checkpoint may contain beside its tensors.
_DATA_CLASSES = {
    "hvdcpp._process_sets": ["ProcessSet"],
    "hvdcpp.torch._compression": ["BF16Compressor", "Compression", "FP16Compressor", "NoneCompressor"],
}


def data_classes() -> list[tuple[Any, str]]:
    """Each of them with its old name, for `torch.load(weights_only=True)`.

    That imports nothing. It compares the names in a file with those of the classes that have been allowed,
    so a script that allows `hvd.ProcessSet` allows only today's name of it.
    """
    return [(_look_up(old, name), f"{old}.{name}") for old, names in _DATA_CLASSES.items() for name in names]


def _look_up(old_module: str, name: str) -> object:
    if name.startswith("__"):  # With the new module's `__path__`, the old one would pass for that package.
        raise AttributeError(f"module {old_module!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[old_module]), _NAMES.get(name, name))


class _Importer:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # It has no base class, because importing importlib.abc would slow the start of every agent.
        return ModuleSpec(fullname, self) if fullname in _MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an ordinary empty module."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_look_up, module.__name__)


sys.meta_path.append(_Importer())
