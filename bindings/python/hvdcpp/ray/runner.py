"""`RayExecutor`, and the classes that Horovod keeps beside it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from hvdcpp._as_horovod import is_standing_in
from hvdcpp._launcher.call.meeting import interface_names, interface_variables, without_foreign_variables
from hvdcpp._launcher.command_line.values import parse_cooldown_range
from hvdcpp._launcher.elastic.settings import Settings, check_count, check_seconds
from hvdcpp._settings import SETTINGS
from hvdcpp.ray._callbacks import Callback
from hvdcpp.ray._discovery import RayHostDiscovery
from hvdcpp.ray._elastic_job import ElasticJob
from hvdcpp.ray._fixed_job import FixedJob
from hvdcpp.ray._ranks import Coordinator
from hvdcpp.ray._settings import MiniSettings, Resources, Startup
from hvdcpp.ray.strategy import Strategy

__all__ = ["Coordinator", "MiniSettings", "RayExecutor"]

_Result = TypeVar("_Result")


class RayExecutor:
    """Runs functions on a job whose ranks are Ray actors.

    `settings` is the result of `create_settings`. Pass exactly one of these for the size of the job:

    - `num_workers` is a fixed number of actors, which keep their state between calls.
    - `num_hosts` is the same, with `num_workers_per_host` actors on each of that many nodes.
    - `min_workers` makes an elastic job of up to `max_workers` actors. After a failure or a change of nodes,
      it calls the function again in new actors.

    Each actor takes `cpus_per_worker` CPUs. With `use_gpu` it also takes `gpus_per_worker` GPUs, by default
    one. With `use_current_placement_group`, a job of `num_workers` or of `num_hosts` uses the placement group
    that the caller runs in, if there is one.

    These arguments are for elastic jobs:

    - `reset_limit` is the most restarts.
    - `cooldown_range` has the least and the most seconds that a failed node stays blacklisted. By default it
      stays so for good.
    - `elastic_timeout` is the seconds to wait for `min_workers` slots, after which `start` or `run` raises
      `TimeoutError`.
    - `override_discovery=False` takes the nodes from `settings.discovery`, a `HostDiscovery`, instead of
      using all of the cluster.
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
    ) -> MiniSettings:
        """Return the `settings` for a `RayExecutor`.

        - `timeout_s` is the seconds that the ranks get to meet in `hvd.init()`.
        - `placement_group_timeout_s` is the seconds that `start` waits for room in the cluster, after which
          it raises `TimeoutError`.
        - `nics` names the network interfaces between ranks. The ranks meet on the first that rank 0's host
          has, and NCCL gets them as `NCCL_SOCKET_IFNAME`.
        - `ssh_identity_file` and `ssh_str` have no effect, since no ssh is used.
        """
        return MiniSettings(
            nics=nics,
            ssh_identity_file=ssh_identity_file,
            timeout_s=timeout_s,
            placement_group_timeout_s=placement_group_timeout_s,
        )

    def __init__(
        self,
        settings: MiniSettings,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int | None = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[float] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
    ) -> None:
        if not isinstance(settings, MiniSettings):
            raise ValueError(f"settings is {settings!r:.80}. Pass the result of create_settings() first.")
        if max_workers is not None and min_workers is None:
            raise ValueError("max_workers is for an elastic job. Pass min_workers too.")
        if [num_workers, num_hosts, min_workers].count(None) != 2:
            raise ValueError(
                "Pass exactly one of num_workers, num_hosts and, for an elastic job, min_workers."
            )
        check_seconds("timeout_s", settings.timeout_s)
        check_seconds("placement_group_timeout_s", settings.placement_group_timeout_s)
        resources = Resources.checked(cpus_per_worker, use_gpu, gpus_per_worker)
        self.settings = settings
        self.adapter: FixedJob | ElasticJob
        self._is_started = False
        settings.elastic = min_workers is not None
        if min_workers is None:
            strategy = _strategy(num_workers, num_hosts, num_workers_per_host, use_current_placement_group)
            self.adapter = FixedJob(settings, resources, strategy)
            return
        discovery = RayHostDiscovery(use_gpu, *resources) if override_discovery else settings.discovery
        if discovery is None:
            raise ValueError("override_discovery is False, so set settings.discovery to a HostDiscovery.")
        limits = _limits(min_workers, max_workers, reset_limit, cooldown_range, elastic_timeout)
        self.adapter = ElasticJob(limits, resources, discovery, settings.timeout_s)

    def start(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Iterable[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Make the actors, each with an instance of `executable_cls` and with `extra_env_vars` set.

        It raises `TimeoutError` if they do not fit into the cluster. An elastic job only waits for its slots
        here, and makes the actors at each start of its ranks.
        """
        self.shutdown()
        variables = {SETTINGS["start_timeout"].variable: f"{self.settings.timeout_s:f}"}
        variables |= interface_variables(interfaces := interface_names(self.settings.nics))
        variables |= without_foreign_variables({k: str(v) for k, v in (extra_env_vars or {}).items()})
        executable = executable_cls, executable_args, executable_kwargs
        try:
            self.adapter.start(Startup(executable, variables, interfaces, is_standing_in()))
        except BaseException:
            self.shutdown()
            raise
        self._is_started = True

    def execute(
        self, fn: Callable[[Any], _Result], callbacks: Sequence[Callback] | None = None
    ) -> list[_Result]:
        """Call `fn(instance)` on each rank, and return the results in rank order.

        `instance` is that rank's instance of `executable_cls`, or None. The `callbacks` run on a thread of
        the driver, and get what the ranks pass to `ray_logger.log`. If one raises, this call raises that
        error when it ends.
        """
        self._check_call("execute", fn)
        return self.adapter.execute(fn, callbacks)

    def run(
        self,
        fn: Callable[..., _Result],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Sequence[Callback] | None = None,
    ) -> list[_Result]:
        """Like `execute`, but it calls `fn(*args, **kwargs)`."""
        self._check_call("run", fn)
        return self.adapter.execute(_bound(fn, args, kwargs), callbacks)

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Like `run`, but it returns an object reference for each rank at once. Not for elastic jobs."""
        return self._fixed_job("run_remote", fn).submit(_bound(fn, args, kwargs))

    def execute_single(self, fn: Callable[[Any], _Result]) -> _Result:
        """Like `execute`, but on rank 0 alone. Not for elastic jobs."""
        result: _Result = self._fixed_job("execute_single", fn).execute(fn, None, count=1)[0]
        return result

    def shutdown(self) -> None:
        """End the actors, and give their resources back. `start` may follow."""
        self._is_started = False
        self.adapter.shutdown()

    def _check_call(self, method: str, fn: object) -> None:
        if not self._is_started:
            raise RuntimeError(f"{method}: the executor has no workers. Call start() first.")
        if not callable(fn):
            raise ValueError(f"{method}: fn is {fn!r:.80}. Pass the function itself.")

    def _fixed_job(self, method: str, fn: object) -> FixedJob:
        if not isinstance(self.adapter, FixedJob):
            raise NotImplementedError(
                f"{method}: the workers of an elastic job last only for one call. Use run or execute."
            )
        self._check_call(method, fn)
        return self.adapter


def _bound(
    fn: Callable[..., _Result], args: Iterable[Any] | None, kwargs: Mapping[str, Any] | None
) -> Callable[[Any], _Result]:
    positional, keywords = () if args is None else tuple(args), dict(kwargs or {})
    return lambda _executable: fn(*positional, **keywords)


def _strategy(workers: int | None, hosts: int | None, per_host: int | None, reuses_group: bool) -> Strategy:
    if workers is not None:
        return Strategy(check_count("num_workers", workers), 1, "PACK", reuses_group)
    per_host = check_count("num_workers_per_host", per_host)
    return Strategy(check_count("num_hosts", hosts), per_host, "STRICT_SPREAD", reuses_group)


def _limits(
    least: int, most: int | None, reset_limit: int | None, cooldown: Sequence[float] | None, timeout: float
) -> Settings:
    least = check_count("min_workers", least)
    try:
        cooldown_range = None if cooldown is None else parse_cooldown_range(" ".join(map(str, cooldown)))
    except (TypeError, ValueError) as error:
        raise ValueError(f"cooldown_range: {error}") from None
    return Settings(
        is_elastic=True,
        hosts=(),
        start_size=least,
        min_size=least,
        timeout_seconds=check_seconds("elastic_timeout", timeout),
        notices=(),
        max_size=None if most is None else check_count("max_workers", most, least),
        reset_limit=None if reset_limit is None else check_count("reset_limit", reset_limit, least=0),
        cooldown_range=cooldown_range,
    )
