"""Calls `serve_gloo()` as soon as torch has been imported, and runs the `sitecustomize` that this file hides.

Every Python that a rank starts runs this file, even one without hvdcpp, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # `typing` is slow to import.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# serve_gloo() needs both whole, and either may be what imports the other.
_AWAITED = ("torch", "hvdcpp.torch")


class _Finder:
    """Finds the awaited modules as the other finders would, and notices when they have run."""

    def __init__(self) -> None:
        self._imports_in_progress = 0
        self._is_done = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._is_done or name not in _AWAITED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                loader: Any = spec.loader and _Loader(spec.loader, self)
                spec.loader = loader
                return spec
        return None

    def execute(self, loader: Any, module: ModuleType) -> None:
        self._imports_in_progress += 1
        try:
            loader.exec_module(module)
        finally:
            self._imports_in_progress -= 1
        if not self._imports_in_progress and not self._is_done:
            self._is_done = True
            _serve_gloo()


class _Loader:
    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader = loader
        self._finder = finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__spec__.loader = module.__loader__ = self._loader
        self._finder.execute(self._loader, module)


def _serve_gloo() -> None:
    try:
        from hvdcpp._as_torchrun.store import keep_store_open
        from hvdcpp.torch._distributed.serve_gloo import serve_gloo
    except ImportError as error:
        print(
            f"hvdrun: {sys.executable} cannot import hvdcpp ({error}), so it uses torch's own Gloo; "
            "install hvdcpp there, or add --real-gloo",
            file=sys.stderr,
        )
    else:
        keep_store_open()
        serve_gloo()


def _report_to_agent() -> None:
    """As `hvdcpp._ipc.report` does. Without this, hvdrun says that the ranks have lost the hook."""
    import _socket

    sender = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    try:
        text = f"hooked {os.environ['HOROVOD_RANK']}"
        sender.sendto(text.encode(), _socket.MSG_DONTWAIT, f"\0{os.environ['HVDCPP_REPORT_SOCKET']}")
    except (KeyError, OSError):
        pass
    finally:
        sender.close()


def _run_hidden_sitecustomize() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this_module


sys.meta_path.insert(0, _Finder())
_report_to_agent()
_run_hidden_sitecustomize()
