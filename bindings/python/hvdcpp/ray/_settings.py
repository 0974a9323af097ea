"""What the user tells an executor."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from hvdcpp.runner.elastic.discovery import HostDiscovery


@dataclasses.dataclass
class MiniSettings:
    """The result of `RayExecutor.create_settings`. `verbose`, `key` and the fields for ssh have no effect."""

    nics: Iterable[str] | None = None
    verbose: int = 1
    key: str | None = None
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    timeout_s: float = 300  # How long the ranks may take to meet in `init()`.
    placement_group_timeout_s: float = 100
    elastic: bool = False
    discovery: HostDiscovery | None = None  # For an elastic executor with `override_discovery=False`.


class Resources(NamedTuple):
    """What each actor takes."""

    cpus: float
    gpus: float

    @classmethod
    def checked(cls, cpus: float, use_gpu: bool, gpus: float | None) -> Resources:
        """Raises ValueError."""
        if gpus and not use_gpu:
            raise ValueError(f"{gpus!r} GPUs for each worker were asked for. Pass use_gpu=True too.")
        gpus = 1 if gpus is None else gpus
        for kind, amount in [("CPUs", cpus), ("GPUs", gpus if use_gpu else 1)]:
            if not isinstance(amount, numbers.Real) or not 0 < float(amount) < math.inf:
                raise ValueError(f"{amount!r} {kind} for each worker were asked for. Pass a positive number.")
        return cls(cpus, gpus if use_gpu else 0)

    def bundle(self, workers: int) -> dict[str, float]:
        return {"CPU": self.cpus * workers, **({"GPU": self.gpus * workers} if self.gpus else {})}


class Startup(NamedTuple):
    """What each new actor gets before its first call."""

    executable: tuple[Callable[..., Any] | None, Iterable[Any] | None, Mapping[str, Any] | None]
    variables: Mapping[str, str]
    interfaces: list[str]
    stands_in: bool  # Whether `import horovod` is to give hvdcpp.
