"""`ElasticRayExecutor`, Horovod's older form of `RayExecutor(settings, min_workers=...)`."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from hvdcpp._settings import no_effect_notice
from hvdcpp.ray._callbacks import Callback
from hvdcpp.ray._discovery import RayHostDiscovery
from hvdcpp.ray.runner import MiniSettings, RayExecutor

__all__ = ["ElasticRayExecutor", "RayHostDiscovery"]

_Result = TypeVar("_Result")


@dataclasses.dataclass
class _ElasticSettings(MiniSettings):
    min_num_proc: int = 1
    max_num_proc: int | None = None
    reset_limit: int | None = None
    elastic_timeout: float = 600
    cooldown_range: Sequence[float] | None = None


class ElasticRayExecutor:
    """Horovod's older form of an elastic `RayExecutor`. A slot is one worker.

    The ranks get the variables in `env_vars`. The limits of the job are in `settings`.
    """

    @staticmethod
    def create_settings(
        min_num_proc: int = 1,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        elastic_timeout: float = 600,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        nics: Iterable[str] | None = None,
        min_np: int | None = None,
        max_np: int | None = None,
        **kwargs: Any,
    ) -> _ElasticSettings:
        """Return the `settings` for an `ElasticRayExecutor`. The arguments are as for `RayExecutor`.

        `kwargs` may have `cooldown_range`, `discovery` and the other fields of `MiniSettings`. `min_np` and
        `max_np` are deprecated names of `min_num_proc` and `max_num_proc`.
        """
        if min_np is not None or max_np is not None:
            advice = "min_np and max_np are deprecated. Pass min_num_proc and max_num_proc."
            warnings.warn(advice, DeprecationWarning, stacklevel=2)
        fields = {field.name for field in dataclasses.fields(_ElasticSettings)}
        if unused := sorted(kwargs.keys() - fields):
            warnings.warn(f"create_settings: {no_effect_notice(unused)}.", stacklevel=2)
        return _ElasticSettings(
            nics=nics,
            ssh_identity_file=ssh_identity_file,
            timeout_s=timeout_s,
            min_num_proc=min_num_proc if min_np is None else min_np,
            max_num_proc=max_num_proc if max_np is None else max_np,
            reset_limit=reset_limit,
            elastic_timeout=elastic_timeout,
            **{name: value for name, value in kwargs.items() if name in fields},
        )

    def __init__(
        self,
        settings: _ElasticSettings,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: float | None = None,
        env_vars: Mapping[str, object] | None = None,
        override_discovery: bool = True,
    ) -> None:
        if not isinstance(settings, _ElasticSettings):
            raise ValueError("settings must be the result of ElasticRayExecutor.create_settings().")
        self.settings = settings
        self.env_vars = dict(env_vars or {})
        self._executor = RayExecutor(
            settings,
            cpus_per_worker=cpus_per_slot,
            use_gpu=use_gpu,
            gpus_per_worker=gpus_per_slot,
            min_workers=settings.min_num_proc,
            max_workers=settings.max_num_proc,
            reset_limit=settings.reset_limit,
            cooldown_range=settings.cooldown_range,
            elastic_timeout=settings.elastic_timeout,
            override_discovery=override_discovery,
        )

    def start(self) -> None:
        """Wait until the cluster has `min_num_proc` slots. Raises TimeoutError."""
        self._executor.start(extra_env_vars=self.env_vars)

    def run(
        self, worker_fn: Callable[[], _Result], callbacks: Sequence[Callback] | None = None
    ) -> list[_Result]:
        """Call `worker_fn` on all ranks until it has returned on all. The results are in rank order."""
        return self._executor.run(worker_fn, callbacks=callbacks)
