import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import assert_all_equal, assert_equal, mine, my_rows, reduced, samples
from support.training import with_both_bucket_sizes

with_both_16_bit_forms = pytest.mark.parametrize(
    ("form", "wire_dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)], ids=["fp16", "bf16"]
)


class Quarters:
    """Sends whole quarters as integers. Its context is the dtype to restore."""

    def compress(self, tensor):
        return (tensor * 4).round().to(torch.int32), tensor.dtype

    def decompress(self, tensor, dtype):
        return tensor.to(dtype) / 4


def slightly_off(inputs):
    """Values that every compressor here rounds back to the whole numbers in `inputs`."""
    return mine(inputs) * (1 + 2**-13)


def test_no_compression_passes_the_tensor_through():
    tensor = torch.ones(2)
    compressed, context = hvd.Compression.none.compress(tensor)
    assert compressed is tensor
    assert hvd.Compression.none.decompress(compressed, context) is tensor


@with_both_16_bit_forms
def test_floats_are_cast_and_restored_and_integers_left_alone(form, wire_dtype):
    compression = getattr(hvd.Compression, form)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8, torch.int64):
        tensor = torch.tensor([1, 2, 100], dtype=dtype)
        compressed, context = compression.compress(tensor)
        assert compressed.dtype == (wire_dtype if dtype.is_floating_point else dtype)
        assert_equal(compression.decompress(compressed, context), tensor)


@pytest.mark.parametrize(
    "compression", [hvd.Compression.fp16, hvd.Compression.bf16, Quarters()], ids=["fp16", "bf16", "custom"]
)
@on_ranks
def test_collectives_send_the_compressed_values(compression):
    options = {"compression": compression, "op": hvd.Sum}
    for dtype in (torch.float32, torch.float64):
        inputs = samples([7, 3], dtype)
        tensor, total = slightly_off(inputs), reduced(inputs, hvd.Sum)
        assert_equal(hvd.allreduce(tensor, **options), total, "allreduce")
        assert_all_equal(hvd.grouped_allreduce([tensor, tensor], **options), [total] * 2, "group")
        assert_equal(hvd.reducescatter(tensor, **options), my_rows(total), "reducescatter")
        assert_all_equal(hvd.grouped_reducescatter([tensor], **options), [my_rows(total)], "group")
        assert_equal(tensor, slightly_off(inputs), "input")


@on_ranks
def test_bf16_keeps_the_range_of_float32():
    huge = torch.tensor([2.0**100])
    assert_equal(hvd.allreduce(huge, compression=hvd.Compression.bf16), huge)
    assert hvd.allreduce(huge, compression=hvd.Compression.fp16).isinf().all()


@with_both_bucket_sizes
@pytest.mark.parametrize(
    "compression", [hvd.Compression.fp16, hvd.Compression.bf16, Quarters()], ids=["fp16", "bf16", "custom"]
)
@on_ranks
def test_the_optimizer_sends_compressed_gradients(compression):
    dtypes = [torch.float32, torch.float64, torch.float32]
    weights = [torch.zeros(20, dtype=dtype, requires_grad=True) for dtype in dtypes]
    unused = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([*weights, unused], lr=1.0)
    optimizer = hvd.DistributedOptimizer(optimizer, compression=compression, op=hvd.Sum)
    for step in range(3):
        slopes = [samples([20], dtype, seed=3 * step + index) for index, dtype in enumerate(dtypes)]
        optimizer.zero_grad()
        sum((weight * slightly_off(inputs)).sum() for weight, inputs in zip(weights, slopes)).backward()
        assert_all_equal([weight.grad for weight in weights], [reduced(inputs, hvd.Sum) for inputs in slopes])
        assert unused.grad is None
        optimizer.step()
