"""How the checks read tensors that are on a GPU. Here CPU tensors stand in for those."""

from unittest import mock

import pytest
import torch

from hvdcpp.torch import _digests

CHUNK = 200
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.float8_e5m2]


@pytest.fixture(autouse=True)
def on_gpu_in_small_chunks():
    with mock.patch.object(torch.Tensor, "is_cuda", True), mock.patch.object(_digests, "_CHUNK", CHUNK):
        yield


def assorted():
    shapes = [(), (0,), (3,), (16, 32), (2, 0), (5, 4, 3, 2), (7,), (2, 3, 90), (CHUNK,), (1, 450)]
    return [torch.randn(shape).to(dtype) for shape in shapes for dtype in DTYPES]


def reversed_layout(tensor):
    dims = list(reversed(range(tensor.dim())))
    return tensor.permute(dims).contiguous().permute(dims)


def with_gaps(tensor):
    return tensor.new_empty((*tensor.shape, 2))[..., 0].copy_(tensor)


@pytest.mark.parametrize("layout", [torch.clone, reversed_layout, with_gaps])
def test_a_digest_has_the_sums_of_the_bits_whatever_the_layout_and_the_other_weights(layout):
    weights = assorted()
    expected = [
        [int(chunk.sum(dtype=torch.int64)) for chunk in _digests._bits(weight).flatten().split(CHUNK)]
        for weight in weights
    ]
    assert [digest.tolist() for digest in _digests.fingerprints(map(layout, weights))] == expected


def test_no_more_than_a_chunk_is_joined():
    batches = list(_digests._batches(assorted()))
    assert max(len(batch.joined()) for batch in batches) == CHUNK
    assert max(len(batch.chunks) for batch in batches) > 1


@pytest.mark.parametrize("edit", [torch.neg, lambda values: values / 2, torch.zeros_like])
@pytest.mark.parametrize("dtype", DTYPES[:4], ids=str)
def test_a_checksum_shows_an_edit_of_any_gradient(dtype, edit):
    half = torch.rand(2048).to(dtype)
    gradients = [half[:3], torch.cat([half, -2 * half]), half[:0], half[:8:2]]
    with mock.patch.object(_digests, "_CHUNK", 1 << 14):
        before = _digests.checksum(gradients)
        assert _digests.checksum([gradient.clone() for gradient in gradients]) == before
        for position in (0, 1, 3):
            edited = [edit(g) if i == position else g for i, g in enumerate(gradients)]
            assert _digests.checksum(edited) != before


def test_one_element_among_zeros_is_found():
    gradients = [-torch.zeros(size, dtype=dtype) for size in (3, 0, 450, 5) for dtype in DTYPES[:4]]
    assert not _digests.any_nonzero(gradients)
    for gradient in filter(len, gradients):
        gradient[-1] = 1
        assert _digests.any_nonzero(gradients)
        gradient.zero_()
