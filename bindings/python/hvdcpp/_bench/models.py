"""The models that `hvdbench train` runs, on random data."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from hvdcpp._bench import sizes


@dataclass(frozen=True)
class Task:
    model: Callable[[int], nn.Module]
    layers: int
    # A batch, from which the model computes its own loss.
    batch: Callable[[], Tensor]
    optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer]


class _Denoiser(nn.Module):
    """A stack of residual layers that learns to take noise off a vector."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, batch: Tensor) -> Tensor:
        clean, noise = batch
        state = clean + noise
        for layer in self.layers:
            state = torch.add(state, layer(state).tanh(), alpha=1 / len(self.layers))
        return functional.mse_loss(state, clean)


class _DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.before_attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after_attention = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, state: Tensor) -> Tensor:
        projected = self.before_attention(state).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        state = state + self.after_attention(attended.transpose(1, 2).flatten(2))
        return torch.add(state, self.feed_forward(state))


class _LanguageModel(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(sizes.VOCABULARY, sizes.WIDTH)
        self.positions = nn.Parameter(torch.zeros(sizes.CONTEXT, sizes.WIDTH))
        self.blocks = nn.Sequential(*(_DecoderBlock(sizes.WIDTH, sizes.HEADS) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(sizes.WIDTH), nn.Linear(sizes.WIDTH, sizes.VOCABULARY))

    def forward(self, text: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.tokens(text[:, :-1]) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def _denoising(width: int, layers: int) -> Task:
    sgd = partial(torch.optim.SGD, lr=sizes.SGD_RATE, momentum=sizes.MOMENTUM)
    return Task(partial(_Denoiser, width), layers, lambda: torch.randn(2, sizes.VECTORS, width), sgd)


TASKS = {
    "wide": _denoising(*sizes.DENOISERS["wide"]),
    "deep": _denoising(*sizes.DENOISERS["deep"]),
    "transformer": Task(
        _LanguageModel,
        sizes.BLOCKS,
        lambda: torch.randint(sizes.VOCABULARY, (1, sizes.CONTEXT + 1)),
        partial(torch.optim.AdamW, lr=sizes.ADAMW_RATE, weight_decay=sizes.WEIGHT_DECAY),
    ),
}
