"""The handler without the adapter: with no tokens, and asynchronous, as any client of XLA may call it."""

import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import hvdcpp.jax as hvd
from hvdcpp import _native
from support.job import on_ranks


def custom_call(arrays, **attributes):
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    return jax.ffi.ffi_call("hvdcpp_collective", results, has_side_effect=True)(*arrays, **attributes)


def test_the_declarations_fit_xlas_header():
    here = Path(__file__).parent
    includes = ["-I", here.parents[3], "-isystem", jax.ffi.include_dir()]
    command = ["c++", "-std=c++20", "-fsyntax-only", *includes, here / "declarations.cpp"]
    compiled = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert compiled.returncode == 0, compiled.stderr


@on_ranks
def test_a_group_completes_a_future_and_xla_goes_on_flushing_denormals():
    @jax.jit
    def run(x, tiny):
        first, second = custom_call([x, -x], kind=np.int64(_native.ALLTOALL), name="group")
        return first, second * tiny * np.float32(1e-3)

    rank = hvd.rank()
    first, second = run(np.array([1, 2], np.float32) + 2 * rank, np.float32(1e-37))
    assert (first.tolist(), second.tolist()) == ([1 + rank, 3 + rank], [0, 0])


@on_ranks
def test_errors_reach_xla():
    x = np.ones(2, np.float32)
    for arrays, attributes, words in [
        ([x], {}, "'kind'"),
        ([x], {"kind": np.int64(9)}, "'kind'"),
        ([x], {"kind": np.int64(_native.ALLREDUCE), "prescale": "2"}, "'prescale'"),
        ([x] * (1 + hvd.rank()), {"kind": np.int64(_native.ALLTOALL)}, "disagree on the number of tensors"),
    ]:
        with pytest.raises(jax.errors.JaxRuntimeError, match=words):
            jax.block_until_ready(custom_call(arrays, name="bad", **attributes))
    assert hvd.allreduce(float(hvd.rank())) == 0.5
