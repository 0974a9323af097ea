"""The models of the race on torch, as functions of their weights that TensorFlow and JAX can both trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hvdcpp._bench import sizes


@dataclass(frozen=True)
class Operations:
    """The functions that the models need of a framework."""

    einsum: Callable[..., Any]
    reshape: Callable[..., Any]
    unstack: Callable[..., Any]
    mean: Callable[..., Any]
    rsqrt: Callable[[Any], Any]
    tanh: Callable[[Any], Any]
    gelu: Callable[[Any], Any]
    softmax: Callable[[Any], Any]
    # Takes a table and the numbers of its rows.
    look_up: Callable[[Any, Any], Any]
    # Takes logits and labels, and gives each label's loss.
    cross_entropy: Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Task:
    # The first weights, which are the same on all ranks, and this rank's batch.
    weights: list[Any]
    batch: Any
    # Takes the operations, the weights and a batch.
    loss: Callable[[Operations, Sequence[Any], Any], Any]
    # Otherwise the optimizer is SGD with momentum.
    uses_adamw: bool


def _linear(state: Any, weights: Iterator[Any]) -> Any:
    return state @ next(weights) + next(weights)


def _layer_norm(ops: Operations, state: Any, weights: Iterator[Any]) -> Any:
    centered = state - ops.mean(state, axis=-1, keepdims=True)
    variance = ops.mean(centered * centered, axis=-1, keepdims=True)
    return centered * ops.rsqrt(variance + 1e-5) * next(weights) + next(weights)


def _denoiser_loss(ops: Operations, weights: Sequence[Any], batch: Any) -> Any:
    clean, noise = ops.unstack(batch)
    state, layers, remaining = clean + noise, len(weights) // 2, iter(weights)
    for _ in range(layers):
        state = state + ops.tanh(_linear(state, remaining)) / layers
    error = state - clean
    return ops.mean(error * error)


def _attention(ops: Operations, projected: Any) -> Any:
    depth = sizes.WIDTH // sizes.HEADS
    query, key, value = ops.unstack(ops.reshape(projected, (-1, 3, sizes.HEADS, depth)), axis=1)
    future = np.triu(np.full((sizes.CONTEXT, sizes.CONTEXT), -1e9, np.float32), 1)
    scores = ops.einsum("qhd,khd->hqk", query, key) / math.sqrt(depth) + future
    return ops.reshape(ops.einsum("hqk,khd->qhd", ops.softmax(scores), value), (-1, sizes.WIDTH))


def _language_loss(ops: Operations, weights: Sequence[Any], text: Any) -> Any:
    remaining = iter(weights)

    def norm_and_linear(state: Any) -> Any:
        return _linear(_layer_norm(ops, state, remaining), remaining)

    state = ops.look_up(next(remaining), text[:-1]) + next(remaining)
    # A block has 12 tensors, and the embeddings and the head have fewer between them.
    for _ in range(len(weights) // 12):
        state = state + _linear(_attention(ops, norm_and_linear(state)), remaining)
        state = state + _linear(ops.gelu(norm_and_linear(state)), remaining)
    return ops.mean(ops.cross_entropy(norm_and_linear(state), text[1:]))


def make_task(name: str, scale: float, rank: int) -> Task:
    shared, own = np.random.default_rng(0), np.random.default_rng(1 + rank)

    def linear(inputs: int, outputs: int) -> list[Any]:
        shapes = (inputs, outputs), (outputs,)
        return [(2 * shared.random(shape, np.float32) - 1) / math.sqrt(inputs) for shape in shapes]

    if name in sizes.DENOISERS:
        width, layers = sizes.DENOISERS[name]
        weights = [weight for _ in range(sizes.scaled(layers, scale)) for weight in linear(width, width)]
        batch = own.standard_normal((2, sizes.VECTORS, width), np.float32)
        return Task(weights, batch, _denoiser_loss, uses_adamw=False)

    width = sizes.WIDTH
    norm = [np.ones(width, np.float32), np.zeros(width, np.float32)]
    weights = [shared.standard_normal((sizes.VOCABULARY, width), np.float32)]
    weights.append(np.zeros((sizes.CONTEXT, width), np.float32))
    for _ in range(sizes.scaled(sizes.BLOCKS, scale)):
        weights += [*norm, *linear(width, 3 * width), *linear(width, width)]
        weights += [*norm, *linear(width, 4 * width), *linear(4 * width, width)]
    weights += [*norm, *linear(width, sizes.VOCABULARY)]
    text = own.integers(sizes.VOCABULARY, size=sizes.CONTEXT + 1, dtype=np.int32)
    return Task(weights, text, _language_loss, uses_adamw=True)
