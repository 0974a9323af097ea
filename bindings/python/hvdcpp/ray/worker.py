"""The class of the actors that are the ranks."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import ray

from hvdcpp.ray import ray_logger

__all__ = ["BaseHorovodWorker"]

_Result = TypeVar("_Result")


class BaseHorovodWorker:
    """The base class of the actors. It runs functions, and keeps an instance of your class between them."""

    executable: Any = None

    def __init__(self, world_rank: int = 0, world_size: int = 1) -> None:
        self.update_env_vars(
            {"HOROVOD_HOSTNAME": self.node_id(), "HOROVOD_RANK": world_rank, "HOROVOD_SIZE": world_size}
        )

    def node_id(self) -> str:
        """Ray's id of this actor's node."""
        return str(ray.get_runtime_context().get_node_id())

    def hostname(self) -> str:
        """The name of this actor's host."""
        return socket.gethostname()

    def get_gpu_ids(self) -> list[int | str]:
        """The GPUs that Ray has assigned to this actor."""
        return list(ray.get_gpu_ids())

    def update_env_vars(self, env_vars: Mapping[str, object]) -> None:
        """Set environment variables in this actor."""
        os.environ.update({name: str(value) for name, value in env_vars.items()})

    def env_vars(self) -> dict[str, str]:
        """A copy of this actor's environment."""
        return dict(os.environ)

    def start_executable(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Iterable[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Make the instance that `execute` passes to its function."""
        if executable_cls is not None:
            self.executable = executable_cls(*(executable_args or ()), **(executable_kwargs or {}))

    def execute(self, func: Callable[[Any], _Result]) -> _Result:
        """Call `func` with the instance that `start_executable` has made, or with None."""
        return func(self.executable)

    def set_queue(self, queue: Any) -> None:
        """Choose where `ray_logger.log` puts its values."""
        ray_logger.configure(queue)
