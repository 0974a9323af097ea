"""Horovod's variables that have no effect here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

_PREFIXES = ("HOROVOD_GLOO_", "HOROVOD_AUTOTUNE_")
_VARIABLES = {
    "HOROVOD_CYCLE_TIME",
    "HOROVOD_HIERARCHICAL_ALLREDUCE",
    "HOROVOD_HIERARCHICAL_ALLGATHER",
    "HOROVOD_TORUS_ALLREDUCE",
    "HOROVOD_AUTOTUNE",
    "HOROVOD_AUTOTUNE_LOG",
    "HOROVOD_AUTOTUNE_WARMUP_SAMPLES",
    "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE",
    "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES",
    "HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE",
    "HOROVOD_GLOO_TIMEOUT_SECONDS",
    "HOROVOD_MPI_THREADS_DISABLE",
    "HOROVOD_NUM_NCCL_STREAMS",
    "HOROVOD_THREAD_AFFINITY",
    "HOROVOD_ADASUM_MPI_CHUNK_SIZE",
    "HOROVOD_BATCH_D2D_MEMCOPIES",
    "HOROVOD_CCL_CACHE",
    "HOROVOD_CONTROLLER",
    "HOROVOD_CPU_OPERATIONS",
    "HOROVOD_DISABLE_GROUP_FUSION",
    "HOROVOD_DISABLE_NVTX_RANGES",
    "HOROVOD_ENABLE_ASYNC_COMPLETION",
    "HOROVOD_ENABLE_XLA_OPS",
}


def ignored_variables(environment: Mapping[str, str]) -> list[str]:
    """Those that are set. The variables of Horovod's build linger in images, and are passed over."""
    return sorted(
        name
        for name, value in environment.items()
        if value and (name in _VARIABLES or name.startswith(_PREFIXES))
    )


def no_effect_notice(names: Sequence[str]) -> str:
    *others, last = dict.fromkeys(names)
    subject = f"{', '.join(others)} and {last} have" if others else f"{last} has"
    return f"{subject} no effect here"
