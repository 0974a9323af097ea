"""Results that go into the caller's tensors, by `out=`."""

import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import assert_equal, assert_runtime_works, mine, samples

OPTIONS = {
    "allreduce": {"op": hvd.Sum},
    "broadcast": {"root_rank": 1},
    "allgather": {},
    "reducescatter": {"op": hvd.Sum},
    "alltoall": {},
    "reduce": {"root_rank": 1, "op": hvd.Sum},
    "gather": {"root_rank": 1},
    "scatter": {"root_rank": 1},
}


def forms():
    for kind, options in OPTIONS.items():
        for name in (kind, f"{kind}_async", f"grouped_{kind}", f"grouped_{kind}_async"):
            if hasattr(hvd, name):
                yield name, options


def result_of(name, tensor, out=None, **options):
    is_grouped = name.startswith("grouped")
    if is_grouped:
        tensor, out = [tensor], None if out is None else [out]
    result = getattr(hvd, name)(tensor, out=out, **options)
    result = hvd.synchronize(result) if name.endswith("async") else result
    return result[0] if is_grouped or name == "alltoall_async" else result


def check(name, tensor, make_output, **options):
    """With `out`, the call must give what it gives without."""
    expected = result_of(name, tensor, **options)
    is_ignored = expected is None or len(expected) == 0
    out = make_output(torch.zeros_like(tensor if is_ignored else expected))
    version = out._version
    assert (result_of(name, tensor, out, **options) is out) != is_ignored, name
    assert (out._version > version) != is_ignored, name
    assert_equal(out, torch.zeros_like(out) if is_ignored else expected, name)


@on_ranks
def test_every_form_writes_into_any_layout_and_raises_its_version():
    tensor = mine(samples([12, 3], torch.complex64))
    for make_output in [
        torch.clone,
        torch.nn.Parameter,
        torch.conj,
        lambda zeros: zeros.t().contiguous().t(),
        lambda zeros: zeros.repeat(1, 2)[:, ::2],
    ]:
        for name, options in forms():
            check(name, tensor, make_output, **options)
    assert tensor._version == 0


@on_ranks
def test_out_gets_the_decompressed_result():
    tensor = mine(samples([6])) + 2**-13
    for name, options in forms():
        if "reduce" in name and "async" not in name:
            check(name, tensor, torch.nn.Parameter, compression=hvd.Compression.fp16, **options)
    out = torch.zeros((), dtype=torch.float64, device="cpu")
    assert hvd.allreduce(0.1, op=hvd.Max, compression=hvd.Compression.fp16, out=out).item() == 0.1


@on_ranks
def test_a_shard_is_gathered_and_scattered_within_its_whole():
    inputs = samples([hvd.size(), 50_000])
    whole = mine(inputs)
    shard = whole[hvd.rank()][None]
    hvd.reducescatter(whole, op=hvd.Sum, out=shard)
    hvd.allgather(shard, out=whole)
    assert_equal(whole, sum(inputs))


@on_ranks
def test_a_gradient_is_never_lost_in_silence():
    weight = torch.ones(hvd.size(), requires_grad=True)
    for name, options in forms():
        if "async" not in name:
            with pytest.raises(ValueError, match="out= has no gradient"):
                result_of(name, weight, torch.zeros(hvd.size()), **options)
        with torch.no_grad():
            check(name, weight, torch.clone, **options)
    computed = 2 * weight
    for start in (hvd.allreduce, hvd.allreduce_async):
        with pytest.raises(ValueError, match="autograd has computed"):
            start(torch.ones(hvd.size()), out=computed)


@on_ranks
def test_an_output_that_does_not_fit_is_refused_and_never_resized():
    ones, float8 = torch.ones(2), torch.ones(2).to(torch.float8_e5m2)
    for fragment, tensor, out in [
        ("into this list", ones, [ones]),
        ("dense tensors", ones, ones.to_sparse()),
        ("expanded tensor", ones, torch.zeros(1).expand(2)),
        ("out is torch.float64, but the result is torch.float32", ones, ones.double()),
        ("out is torch.uint8", float8, float8.view(torch.uint8)),
        ("shape", ones, torch.zeros(0)),
    ]:
        with pytest.raises(ValueError, match=fragment):
            hvd.broadcast(tensor, 0, out=out)
    out = torch.zeros(1)
    with pytest.raises(ValueError, match=f"the result has {2 * hvd.size()} rows"):
        hvd.allgather(ones, out=out)
    assert (out.tolist(), out._version) == ([0], 0)
    assert_runtime_works()
