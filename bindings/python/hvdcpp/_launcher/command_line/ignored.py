"""Horovod's flags and variables that are accepted, and have no effect here."""

from __future__ import annotations

from typing import Callable

from hvdcpp._launcher.command_line import values
from hvdcpp._launcher.command_line.flag import Flag
from hvdcpp._settings import ignored_variables, no_effect_notice

_NO_CYCLE = "negotiation runs on news, not on a timer"
_TWO_LEVELS = "hosts always reduce in shared memory first"
_NO_TUNER = "there is no autotuner"
_NO_GLOO = "shared memory and MPI carry CPU tensors"
_COUNT = values.whole_number(0)


def _switch(name: str, reason: str, key: str) -> Flag:
    variable = "HOROVOD_" + name.upper().replace("-", "_")
    return Flag((f"--{name}",), reason, negations=(f"--no-{name}",), variable=variable, key=key)


def _value(name: str, reason: str, parse: Callable[[str], object], key: str, variable: str = "") -> Flag:
    variable = variable or "HOROVOD_" + name.upper().replace("-", "_")
    return Flag((f"--{name}",), reason, "VALUE", parse, variable=variable, key=key)


GLOO = Flag(("--gloo",), _NO_GLOO, field="wants_gloo")

# fmt: off
IGNORED_FLAGS = (
    _value("cycle-time-ms", _NO_CYCLE, values.parse_milliseconds, "params.cycle_time_ms",
           "HOROVOD_CYCLE_TIME"),
    _switch("hierarchical-allreduce", _TWO_LEVELS, "params.hierarchical_allreduce"),
    _switch("hierarchical-allgather", "the hosts' layout decides the route", "params.hierarchical_allgather"),
    _switch("torus-allreduce", _TWO_LEVELS, "params.torus_allreduce"),
    _switch("autotune", _NO_TUNER, "autotune.enabled"),
    _value("autotune-log-file", _NO_TUNER, values.parse_path, "autotune.log_file", "HOROVOD_AUTOTUNE_LOG"),
    _value("autotune-warmup-samples", _NO_TUNER, _COUNT, "autotune.warmup_samples"),
    _value("autotune-steps-per-sample", _NO_TUNER, _COUNT, "autotune.steps_per_sample"),
    _value("autotune-bayes-opt-max-samples", _NO_TUNER, _COUNT, "autotune.bayes_opt_max_samples"),
    _value("autotune-gaussian-process-noise", _NO_TUNER, values.parse_fraction,
           "autotune.gaussian_process_noise"),
    GLOO,
    _value("gloo-timeout-seconds", "the stall check limits a wait", values.parse_seconds,
           "library_options.gloo_timeout_seconds"),
    _switch("mpi-threads-disable", "MPI always starts with threads", "library_options.mpi_threads_disable"),
    _value("num-nccl-streams", "NCCL has one stream", _COUNT, "library_options.num_nccl_streams"),
    _value("thread-affinity", "no thread is pinned", _COUNT, "library_options.thread_affinity"),
    Flag(("--disable-cache",), "hosts are checked at every start"),
)
# fmt: on

__all__ = ["GLOO", "IGNORED_FLAGS", "ignored_variables", "no_effect_notice"]
