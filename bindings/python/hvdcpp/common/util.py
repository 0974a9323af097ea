"""Horovod's helper functions, which need no framework.

Horovod compiles an extension for each framework. Here an extension is an adapter, such as `hvdcpp.torch`.
With `verbose=True`, a function also prints its answer.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from hvdcpp import _core
from hvdcpp._core.ops import op_from
from hvdcpp.common.exceptions import HorovodVersionMismatchError, get_version_mismatch_message

__all__ = [
    "EXTENSIONS",
    "HorovodVersionMismatchError",
    "ccl_built",
    "check_extension",
    "check_installed_version",
    "ddl_built",
    "env",
    "extension_available",
    "get_average_backwards_compatibility_fun",
    "get_ext_suffix",
    "get_extension_full_path",
    "get_version_mismatch_message",
    "gloo_built",
    "gpu_available",
    "is_iterable",
    "is_version_greater_equal_than",
    "mpi_built",
    "nccl_built",
    "num_rank_is_power_2",
    "split_list",
]

_T = TypeVar("_T")

# The frameworks that Horovod knows. `extension_available` tells which of them work here.
EXTENSIONS = ["tensorflow", "torch", "mxnet"]
"""The names of Horovod's extensions, for `extension_available`."""
_BUILT_WITH_CUDA: dict[str, Callable[[Any], object]] = {
    "tensorflow": lambda tf: tf.test.is_built_with_cuda(),
    "torch": lambda torch: torch.backends.cuda.is_built(),
    "mxnet": lambda mx: mx.runtime.Features().is_enabled("CUDA"),
}


def _told(subject: str, answer: _T, verbose: bool) -> _T:
    if verbose:
        print(f"{subject} is {'' if answer else 'not '}available.")
    return answer


def mpi_built(verbose: bool = False) -> bool:
    """Whether an MPI library can be loaded on this host."""
    return _told("MPI", _core.mpi_built(), verbose)


def nccl_built(verbose: bool = False) -> int:
    """The version code of the NCCL that would be loaded; 0 if there is none."""
    return _told("NCCL", _core.nccl_built(), verbose)


def gloo_built(verbose: bool = False) -> bool:
    """False: shared memory and MPI do Gloo's work."""
    return _told("Gloo", _core.gloo_built(), verbose)


def ddl_built(verbose: bool = False) -> bool:
    """False: IBM's DDL is not supported."""
    return _told("DDL", _core.ddl_built(), verbose)


def ccl_built(verbose: bool = False) -> bool:
    """Whether oneCCL can be loaded on this host."""
    return _told("oneCCL", _core.ccl_built(), verbose)


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether hvdcpp has an adapter for this framework, and the framework is installed."""
    modules = (f"hvdcpp.{ext_base_name}", ext_base_name)
    is_there = ext_base_name.isidentifier() and all(map(importlib.util.find_spec, modules))
    return _told(f"The adapter for {ext_base_name}", is_there, verbose)


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether this framework's adapter can use a GPU on this host. Asking does not start CUDA."""
    has_gpu = ext_base_name in _BUILT_WITH_CUDA and extension_available(ext_base_name) and _core.cuda_built()
    has_gpu = has_gpu and bool(_BUILT_WITH_CUDA[ext_base_name](importlib.import_module(ext_base_name)))
    return _told(f"A GPU for {ext_base_name}", has_gpu, verbose)


def get_ext_suffix() -> str:
    """How the file name of a compiled module ends in this Python."""
    return importlib.machinery.EXTENSION_SUFFIXES[0]


def get_extension_full_path(pkg_path: str, *args: str) -> str:
    """The path of a compiled module. `args` are its folders and its name, from the folder of `pkg_path`."""
    if not args:
        raise ValueError("get_extension_full_path: pass the name of the module after pkg_path.")
    return os.path.join(os.path.dirname(pkg_path), *args) + get_ext_suffix()


def check_extension(ext_name: str, ext_env_var: str, pkg_path: str, *args: str) -> None:
    """Raise ImportError unless `ext_name` is an available adapter, or the compiled module exists."""
    package, _, framework = ext_name.partition(".")
    if package in ("horovod", "hvdcpp") and extension_available(framework):
        return
    path = get_extension_full_path(pkg_path, *args)
    if not os.path.exists(path):
        raise ImportError(
            f"Extension {ext_name} has not been built: there is no {path}, and it is not an adapter of "
            f"hvdcpp whose framework is installed. {ext_env_var} has no effect on hvdcpp."
        )


def check_installed_version(name: str, version: str, exception: BaseException | None = None) -> None:
    """Does nothing: hvdcpp is compiled against no framework, so no version can be the wrong one."""


@contextlib.contextmanager
def env(**variables: str | None) -> Iterator[None]:
    """Set environment variables for a `with` block, such as one around `init()`. None leaves one alone."""
    with contextlib.ExitStack() as undo:
        for name, value in variables.items():
            if value is not None:
                undo.callback(_restore, name, os.environ.get(name))
                os.environ[name] = value
        yield


def _restore(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def get_average_backwards_compatibility_fun(reduce_ops: Any) -> Callable[[Any, bool | None], Any]:
    """A function of `(op, average)` that gives the op they ask for: `op`, or one of `reduce_ops`."""

    def choose(op: Any, average: bool | None) -> Any:
        if op is not None and average is None:
            return op
        return reduce_ops.Average if op_from(average, op, depth=1) == _core.Average else reduce_ops.Sum

    return choose


def num_rank_is_power_2(num_rank: int) -> bool:
    """Whether `num_rank` is a power of two, as Adasum needs."""
    return num_rank > 0 and bin(num_rank).count("1") == 1


def split_list(l: Sequence[_T], n: int) -> list[Sequence[_T]]:  # noqa: E741  Horovod's name.
    """Cut `l` into `n` slices. Where it does not divide, the first ones get one item more."""
    length, longer = divmod(len(l), n)
    parts, start = [], 0
    for index in range(n):
        end = start + length + (index < longer)
        parts.append(l[start:end])
        start = end
    return parts


def is_iterable(x: Any) -> bool:
    """Whether a `for` loop accepts `x`."""
    with contextlib.suppress(TypeError):
        iter(x)
        return True
    return False


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """Whether the version `ver` is `target`, such as "2.4.0", or a later one."""
    from packaging.version import Version  # Imported here to spare every other program the time.

    if not (isinstance(ver, str) and isinstance(target, str) and target.count(".") == 2):
        raise ValueError(
            f"is_version_greater_equal_than got {ver!r} and {target!r}. Pass two strings, the second in the "
            "form major.minor.patch."
        )
    return Version(ver) >= Version(target)
