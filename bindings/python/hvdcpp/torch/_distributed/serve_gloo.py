"""Serves the process groups that ask for Gloo, by name or as the CPU's default. They keep Gloo's name."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch.distributed import Backend, distributed_c10d

from hvdcpp.torch._distributed import register
from hvdcpp.torch._distributed.creator import create_backend
from hvdcpp.torch._distributed.start import SeveralHostsError


@functools.cache
def serve_gloo() -> None:
    """From now on hvdcpp stands in for Gloo in this process, wherever it can connect the ranks."""
    register()
    if hasattr(distributed_c10d, "_register_builtin_gloo_backend"):
        _replace_plugin()
    else:
        _wrap_group_creation()


def _replace_plugin() -> None:
    """For a torch in which Gloo is registered like any other backend."""
    Backend._ensure_backend_registered("gloo")
    gloo = Backend._plugins["GLOO"]

    def create(options: Any, gloo_options: object) -> Any:
        try:
            return create_backend(options, None)
        except SeveralHostsError:
            _warn_of_real_gloo(options.group_rank)
        return gloo.creator_fn(options, gloo_options)

    # This also changes the backend's type to CUSTOM. With Gloo's type, DDP would cast it to Gloo's C++ class.
    Backend.register_backend("gloo", create, extended_api=True, devices=Backend.backend_capability["gloo"])


def _wrap_group_creation() -> None:
    """For a torch that builds Gloo's groups itself, whatever is registered."""
    create_group: Callable[..., Any] = distributed_c10d._new_process_group_helper

    @functools.wraps(create_group)
    def create(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(create_group).bind(*args, **kwargs)
        asked = call.arguments["backend"]
        config = distributed_c10d.BackendConfig(asked)
        if "gloo" not in config.device_backend_map.values():
            return create_group(*args, **kwargs)
        call.arguments["backend"] = _without_gloo(config.device_backend_map)
        try:
            group, store = create_group(*call.args, **call.kwargs)
        except SeveralHostsError:
            _warn_of_real_gloo(call.arguments["group_rank"])
            return create_group(*args, **kwargs)
        if store is not None:  # Otherwise this rank is no member.
            distributed_c10d._world.pg_map[group] = (asked, store)
            distributed_c10d._world.pg_backend_config[group] = str(config)
        return group, store

    distributed_c10d._new_process_group_helper = create


def _without_gloo(backends: dict[str, str]) -> str:
    """torch's text for these backends of each device, with hvdcpp in Gloo's place."""
    if set(backends.values()) == {"gloo"}:
        return "hvdcpp"
    return ",".join(f"{device}:{'hvdcpp' if name == 'gloo' else name}" for device, name in backends.items())


def _warn_of_real_gloo(group_rank: int) -> None:
    if group_rank == 0:
        warnings.warn(
            "hvdcpp leaves this process group to Gloo: it spans hosts, and MPI cannot connect its ranks.",
            stacklevel=1,
        )
