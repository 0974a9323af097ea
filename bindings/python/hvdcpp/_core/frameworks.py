"""Imports the framework that an adapter is for."""

from __future__ import annotations

import importlib
from types import ModuleType

from packaging.version import Version

from hvdcpp._core.call_sites import skip_package


def require(adapter: str, module: str, oldest: str, package: str) -> ModuleType:
    """`module`, or an ImportError that says what to install. `package` is what pip should be given."""
    need = f"{adapter} needs {module} {oldest} or later"
    try:
        framework = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(f"{need}. Install it with: pip install {package}", name=module) from None
    if Version(framework.__version__) < Version(f"{oldest}.dev0"):
        raise ImportError(f"{need}, not {framework.__version__}. Run: pip install --upgrade {package}")
    skip_package(framework)
    return framework
