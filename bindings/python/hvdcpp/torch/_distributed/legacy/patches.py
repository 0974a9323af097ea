"""Wraps three functions of torch.distributed. For the groups of other backends they stay as they are."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hvdcpp.torch._distributed import NAME

_c10d: Any = dist.distributed_c10d


def install() -> None:
    wrappers: dict[str, Callable[..., Any]] = {
        "_new_process_group_helper": _create_group,
        "_shutdown_backend": _shut_down_group,
        "monitored_barrier": _monitored_barrier,
    }
    for name, wrapper in wrappers.items():
        if hasattr(_c10d, name):
            wrapped = _wrap(getattr(_c10d, name), wrapper)
            for module in (_c10d, dist):
                if hasattr(module, name):
                    setattr(module, name, wrapped)


def _wrap(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call


def _create_group(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gives our group the backends of other devices, as in "cpu:hvdcpp,cuda:nccl". torch would drop them."""
    call = inspect.signature(create).bind(*args, **kwargs)
    asked = call.arguments["backend"]
    if f":{NAME}" not in str(asked).lower():
        return create(*args, **kwargs)
    config = _c10d.BackendConfig(asked)
    others = {device: name for device, name in config.device_backend_map.items() if name != NAME}
    if others:
        call.arguments["backend"] = ",".join(f"{device}:{name}" for device, name in others.items())
        other_group, store = create(*call.args, **call.kwargs)
        if store is None or hasattr(other_group, "hvdcpp_devices"):  # No member, or found by its tag.
            return other_group, store
        _unregister(other_group)
        device_id, call.arguments["device_id"] = call.arguments.get("device_id"), None
    call.arguments["backend"] = NAME
    group, store = create(*call.args, **call.kwargs)
    if store is None:
        return group, store
    group.hvdcpp_devices = config.device_backend_map.keys() - others.keys()
    for device, name in others.items():
        kind = getattr(dist.ProcessGroup.BackendType, name.upper(), dist.ProcessGroup.BackendType.CUSTOM)
        group.bound_device_id = device_id
        group._register_backend(torch.device(device), kind, other_group._get_backend(torch.device(device)))
    _c10d._world.pg_map[group] = (asked, store)
    _c10d._world.pg_backend_config[group] = str(config)
    return group, store


def _unregister(group: dist.ProcessGroup) -> None:
    """Has torch forget a group that it has just made, without shutting its backends down."""
    world = _c10d._world
    _c10d._unregister_process_group(world.pg_names[group])
    for table in (world.pg_map, world.pg_names, world.pg_backend_config, world.pg_to_tag):
        del table[group]
    for groups in world.tags_to_pg.values():
        if group in groups:
            groups.remove(group)


def _shut_down_group(shut_down: Callable[[Any], None], group: Any) -> None:
    """The oldest torch tells only NCCL that a group is destroyed."""
    shut_down(group)
    if hasattr(group, "hvdcpp_devices"):
        group.collectives.shutdown()


def _monitored_barrier(
    barrier: Callable[..., None], group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> None:
    """torch's own refuses any backend that is not called "gloo"."""
    chosen: Any = dist.group.WORLD if group is None else group
    if "cpu" not in getattr(chosen, "hvdcpp_devices", ()):
        barrier(group, timeout, wait_all_ranks)
    else:
        chosen.monitored_barrier(
            timedelta(seconds=timeout) if isinstance(timeout, float) else timeout, wait_all_ranks
        )
