"""Sends and receives of tensors. tests/python/core has the tests of how they match."""

import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import MOVABLE, assert_equal, last_rank, mine, samples


def shift(tensor, buffer):
    """Every rank sends to the next one. Returns the sender."""
    handle = hvd.send_async(tensor, (hvd.rank() + 1) % hvd.size())
    sender = hvd.recv(buffer)
    hvd.synchronize(handle)
    assert sender == (hvd.rank() - 1) % hvd.size()
    return sender


@on_ranks
def test_every_dtype_and_size():
    for shape, dtypes in [
        ([], MOVABLE),
        ([5, 3], MOVABLE),
        ([0], [torch.int8]),
        ([300_001], [torch.float32]),
    ]:
        for dtype in dtypes:
            inputs = samples(shape, dtype)
            buffer = torch.empty(shape, dtype=dtype)
            assert_equal(buffer, inputs[shift(mine(inputs), buffer)])


@on_ranks
def test_either_end_may_have_any_layout():
    layouts = [
        torch.clone,
        lambda tensor: tensor.t().contiguous().t(),
        lambda tensor: tensor.repeat_interleave(2, dim=1)[:, ::2],
        lambda tensor: tensor.conj_physical().conj(),
    ]
    inputs = samples([5, 3], torch.complex64)
    for sent in layouts:
        for received in layouts:
            buffer = received(torch.zeros_like(inputs[0]))
            assert_equal(buffer, inputs[shift(sent(mine(inputs)), buffer)])


@on_ranks
def test_a_batch_goes_to_all_ranks_and_comes_from_all_with_its_tags():
    inputs = samples([hvd.size(), 2, 7])
    own, received = mine(inputs), torch.zeros_like(inputs[0])
    places = [(rank, tag) for rank in range(hvd.size()) for tag in (0, 1)]
    handles = [hvd.recv_async(received[rank, tag], rank, tag) for rank, tag in places]
    handles += [hvd.send_async(own[rank, tag], rank, tag) for rank, tag in reversed(places)]
    assert [*map(hvd.synchronize, handles)] == [rank for rank, _ in places] + [None] * len(places)
    assert_equal(received, torch.stack(inputs)[:, hvd.rank()])


@on_ranks
def test_a_pipeline_passes_activations_and_their_gradients():
    weight = torch.tensor([2.0 + hvd.rank()], requires_grad=True)
    inputs = torch.ones(1, requires_grad=True)
    if hvd.rank() != 0:
        hvd.recv(inputs, hvd.rank() - 1)
    outputs, gradient = inputs * weight, torch.ones(1)
    if hvd.rank() != last_rank():
        hvd.send(outputs, hvd.rank() + 1)
        hvd.recv(gradient, hvd.rank() + 1)
    outputs.backward(gradient)
    if hvd.rank() != 0:
        hvd.send(inputs.grad, hvd.rank() - 1)
    assert weight.grad * weight == (2.0 + torch.arange(hvd.size())).prod()


@on_ranks
def test_autograd_notices_a_receive_but_not_a_send():
    sent, saved = torch.ones(3), torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    shift(sent, saved)
    assert sent._version == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        buffer = torch.zeros(3)
        shift(sent, buffer)
    assert_equal(buffer, sent)


@on_ranks
def test_a_number_can_be_sent_and_what_cannot_is_refused():
    buffer = torch.zeros((), dtype=torch.int64, device="cpu")
    assert shift(hvd.rank(), buffer) == buffer
    sparse = torch.ones(2).to_sparse()
    for fragment, call in [
        ("dense tensors", lambda: hvd.send(sparse, 0)),
        ("dense tensors", lambda: hvd.recv(sparse)),
        ("into this int. Pass a tensor", lambda: hvd.recv(1)),
        ("expanded tensor", lambda: hvd.recv(torch.zeros(1).expand(2))),
        ("autograd has computed", lambda: hvd.recv_async(2 * torch.ones(1, requires_grad=True))),
    ]:
        with pytest.raises(ValueError, match=fragment):
            call()
