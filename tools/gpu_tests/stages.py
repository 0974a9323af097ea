"""Which tests run. Those that say the most for their time come first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    """One run of pytest, with ranks of its own."""

    name: str
    # Under tests/python.
    tests: Sequence[str]
    keyword: str = ""
    # The framework that must see a GPU, if the stage does not use hvdcpp.torch. It then runs offline.
    framework: str | None = None
    other_modules: Sequence[str] = ()
    headers: Sequence[str] = ()
    # A run can pass though it had no time for this stage.
    is_optional: bool = False


def _files(folder: str, names: str) -> list[str]:
    return [f"{folder}/test_{name}.py" for name in names.split()]


def _keras(backend: str) -> Stage:
    tests = _files("frameworks/keras_adapter", "fit")
    return Stage(f"keras-{backend}", tests, f"{backend}-shm-2", backend, ["keras"])


_JAX, _TENSORFLOW = "frameworks/jax_adapter", "frameworks/tensorflow_adapter"

STAGES = [
    Stage(
        "basics",
        [
            *_files("gpu", "gpu"),
            *_files("emulated", "memory_on_cuda"),
            *_files("torch_adapter/collectives", "allreduce allgather alltoall broadcast reducescatter"),
        ],
    ),
    Stage(
        "training",
        [
            *_files("torch_adapter/optimizer", "training_loops"),
            *_files("torch_adapter", "sync_batch_norm"),
            *_files("gpu", "fused_batch_norm distributed"),
        ],
    ),
    Stage("race", _files("gpu", "race"), "not compiled"),
    Stage(
        "jax",
        [
            *_files(_JAX, "jax_on_gpu"),
            f"{_JAX}/test_jax_collectives.py::test_values_and_derivatives_are_those_of_one_process",
            f"{_JAX}/test_jax_collectives.py::test_pytrees_of_every_dtype_travel_as_one",
            f"{_JAX}/test_jax_collectives.py::test_control_flow",
            f"{_JAX}/test_jax_order.py::test_different_data_flow_on_each_rank",
            f"{_JAX}/test_jax_optimizer.py::test_the_weights_are_those_of_one_process_on_the_whole_batch",
        ],
        "shm-2 and not line-search and not polyak",
        "jax",
        ["optax"],
    ),
    Stage(
        "collectives",
        [
            *_files("torch_adapter/collectives", "send_recv rooted outputs join compression layouts"),
            *_files("torch_adapter/distributed", "beyond_gloo messages work groups"),
        ],
    ),
    Stage("elastic", _files("gpu", "elastic")),
    Stage(
        "tensorflow",
        [
            *_files(_TENSORFLOW, "tensorflow_on_gpu"),
            f"{_TENSORFLOW}/test_tensorflow_collectives.py::test_each_collective",
            f"{_TENSORFLOW}/test_tensorflow_collectives.py::test_gradients",
            # It counts the runtime's steps, so it comes before all other training.
            f"{_TENSORFLOW}/test_tensorflow_training.py"
            "::test_weights_that_differ_are_reported_from_the_second_step[shm-2-function]",
            f"{_TENSORFLOW}/test_tensorflow_training.py::test_the_tape_trains_as_one_process_does",
        ],
        "shm-2",
        "tensorflow",
    ),
    *map(_keras, ["jax", "tensorflow", "torch"]),
    Stage("mxnet", _files("frameworks/mxnet_adapter", "mxnet_on_gpu"), "shm-2", "mxnet"),
    Stage("compiled-race", _files("gpu", "race"), "compiled"),
    Stage("libtorch", _files("gpu", "libtorch"), headers=["gmock/gmock.h"], is_optional=True),
]
