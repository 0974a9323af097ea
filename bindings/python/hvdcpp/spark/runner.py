"""`run` and `run_elastic`: they check their arguments, and fill in the defaults."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TextIO, TypeVar

import cloudpickle
import pyspark

from hvdcpp._as_horovod import is_standing_in
from hvdcpp._launcher.call.meeting import interface_names, interface_variables
from hvdcpp._launcher.call.task_supervisor import Request
from hvdcpp._launcher.elastic.settings import check_count, check_seconds
from hvdcpp._settings import SETTINGS
from hvdcpp.spark._job import call_in_tasks

__all__ = ["run", "run_elastic"]

_Result = TypeVar("_Result")
_START_TIMEOUT_VARIABLE = "HOROVOD_SPARK_START_TIMEOUT"
_DEFAULT_START_SECONDS = 600


def run(
    fn: Callable[..., _Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, str] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | os.PathLike[str] | None = None,
) -> list[_Result]:
    """Call `fn(*args, **kwargs)` in `num_proc` Spark tasks at once, and return the results in rank order.

    `fn` runs in a new process, and calls `hvd.init()` itself. If a rank fails, it raises `RuntimeError`,
    which names the rank and has its traceback. It needs an active `SparkContext`, which a session of Spark
    Connect lacks.

    - `num_proc` defaults to the context's `defaultParallelism`.
    - `start_timeout` is the seconds to wait for the tasks, and again for the ranks to meet. It defaults to
      `HOROVOD_SPARK_START_TIMEOUT`, or 600.
    - `env` has variables that the ranks get in addition to their task's, such as hvdcpp's settings.
    - `stdout` and `stderr` are text files for the ranks' output, by default the driver's.
      `prefix_output_with_timestamp` starts each line with the time.
    - `nics` names the network interfaces between ranks. The ranks meet on the first that rank 0's host has,
      and NCCL gets them as `NCCL_SOCKET_IFNAME`.
    - `executable` is the Python that the ranks run, by default the task's.
    - `use_mpi` makes the job use MPI on one host too.
    - `use_gloo`, `extra_mpi_args` and `verbose` have no effect.
    """
    if use_gloo and use_mpi:
        raise ValueError("run: pass either use_gloo or use_mpi, not both.")
    if extra_mpi_args:
        warnings.warn("run: extra_mpi_args has no effect, since no mpirun starts the ranks.", stacklevel=2)
    call, context = _pickle_call(fn, args, kwargs), _active_context()
    env = {SETTINGS["backend"].variable: "mpi", **(env or {})} if use_mpi else env
    request = _request(context, num_proc, start_timeout, nics, prefix_output_with_timestamp)
    request = request._replace(python=os.fspath(executable) if executable else None)
    return call_in_tasks(
        context, call, request, _variables(request, env), stdout or sys.stdout, stderr or sys.stderr
    )


def run_elastic(
    fn: Callable[..., _Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    start_timeout: float | None = None,
    elastic_timeout: float | None = None,
    reset_limit: int | None = None,
    env: Mapping[str, str] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[_Result]:
    """Like `run`, but after a failure or a change of tasks all ranks call `fn` again, in new processes.

    A function that is decorated with `hvd.elastic.run` then resumes from its last commit. The results are
    those of the job's last ranks.

    - The job starts with `num_proc` ranks, and keeps between `min_num_proc` and `max_num_proc`. Both default
      to `num_proc`. `min_np` and `max_np` are their deprecated names.
    - `elastic_timeout` is the seconds to wait for `min_num_proc` slots before a restart. It defaults to the
      setting `HOROVOD_ELASTIC_TIMEOUT`.
    - `reset_limit` is the most restarts. By default there is no limit.
    """
    if min_np is not None or max_np is not None:
        advice = "min_np and max_np are deprecated. Pass min_num_proc and max_num_proc."
        warnings.warn(advice, DeprecationWarning, stacklevel=2)
    call, context = _pickle_call(fn, args, kwargs), _active_context()
    request = _request(context, num_proc, start_timeout, nics, prefix_output_with_timestamp)
    size = request.start_size
    least = check_count("min_num_proc", _first_given(min_np, min_num_proc, size))
    most = check_count("max_num_proc", _first_given(max_np, max_num_proc, max(size, least)))
    if num_proc is None:
        size = min(max(size, least), most)
    if not least <= size <= most:
        raise ValueError(
            f"run_elastic: min_num_proc, num_proc and max_num_proc are {least}, {size} and {most}. "
            "None may be greater than the next."
        )
    if elastic_timeout is None:
        elastic_timeout = SETTINGS["elastic_timeout"].read(os.environ)
    request = request._replace(
        is_elastic=True,
        start_size=size,
        min_size=least,
        max_size=most,
        reset_limit=None if reset_limit is None else check_count("reset_limit", reset_limit, least=0),
        elastic_seconds=check_seconds("elastic_timeout", elastic_timeout),
    )
    return call_in_tasks(
        context, call, request, _variables(request, env), stdout or sys.stdout, stderr or sys.stderr
    )


def _first_given(*values: object) -> object:
    return next(value for value in values if value is not None)


def _pickle_call(fn: object, args: Iterable[Any], kwargs: Mapping[str, Any] | None) -> bytes:
    if not callable(fn):
        raise ValueError(f"run: fn is {fn!r:.80}. Pass the function itself, and its arguments in args=.")
    call: bytes = cloudpickle.dumps((fn, tuple(args), dict(kwargs or {})))
    return call


def _active_context() -> pyspark.SparkContext:
    # `getOrCreate` would start a local context in silence, and PySpark has no other public way to ask.
    context = pyspark.SparkContext._active_spark_context
    if context is None:
        raise RuntimeError(
            "run: could not find an active SparkContext. Start one first, as with "
            "SparkSession.builder.getOrCreate(). A session of Spark Connect has none."
        )
    return context


def _request(
    context: pyspark.SparkContext,
    num_proc: int | None,
    start_timeout: float | None,
    nics: Iterable[str] | None,
    shows_time: bool,
) -> Request:
    """The request for a job of a fixed size."""
    size = check_count("num_proc", context.defaultParallelism if num_proc is None else num_proc)
    return Request(
        secret="",
        is_elastic=False,
        start_size=size,
        min_size=size,
        max_size=size,
        reset_limit=None,
        start_seconds=_start_seconds(start_timeout),
        elastic_seconds=0,
        interfaces=interface_names(nics),
        python=None,
        as_horovod=is_standing_in(),
        shows_time=bool(shows_time),
    )


def _variables(request: Request, env: Mapping[str, str] | None) -> dict[str, str]:
    """What the ranks get on top of their tasks' environment."""
    given = {str(name): str(value) for name, value in (env or {}).items()}
    for name, value in given.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env: cannot set {name!r}. Pass a name without '=', and no null characters.")
    return {
        SETTINGS["start_timeout"].variable: f"{request.start_seconds:f}",
        **interface_variables(request.interfaces),
        **given,
    }


def _start_seconds(start_timeout: float | None) -> float:
    if start_timeout is not None:
        return check_seconds("start_timeout", start_timeout)
    value: object = os.environ.get(_START_TIMEOUT_VARIABLE) or _DEFAULT_START_SECONDS
    with contextlib.suppress(ValueError):
        value = float(str(value))
    return check_seconds(_START_TIMEOUT_VARIABLE, value)
