"""Registers the native handlers with XLA, and makes the primitives that call them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from hvdcpp import _native
from hvdcpp._core.lifecycle import on_init
from hvdcpp._core.session import rank, size
from hvdcpp.jax._compat import COMMUNICATION

_native.expect_graphs()
for _target, _platform, _handler in _native.xla_handlers():
    jax.ffi.register_ffi_target(_target, _handler, platform="cpu" if _platform == "Host" else _platform)

_rank_and_size: tuple[int, int] | None = None


def _forget_stale_programs() -> None:
    """Traces hold the rank and the size as constants, and another `init` can change both."""
    global _rank_and_size
    if _rank_and_size not in (None, (rank(), size())):
        jax.clear_caches()
    _rank_and_size = rank(), size()


on_init(_forget_stale_programs)


def ordered_primitive(name: str, results: Callable[..., Sequence[Any]], lower: Callable[..., Any]) -> Any:
    """A primitive that runs in program order, and is never pruned or merged with its twin.

    It has one parameter, `call`, which is hashable. `results` gives the abstract values of its results.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(lambda *avals, call: (results(*avals, call=call), {COMMUNICATION}))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, lower, platform=platform)

    @functools.lru_cache(maxsize=1024)
    def compiled(call: Any) -> Any:
        return jax.jit(functools.partial(primitive.bind, call=call))

    def run_eagerly(*arrays: Any, call: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(call)(*arrays)

    primitive.def_impl(run_eagerly)
    return primitive
