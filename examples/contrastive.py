"""Trains two encoders with CLIP's contrastive loss, over the pairs of all ranks.

    hvdrun -np 4 examples/contrastive.py

The pairs are the upper and lower halves of scikit-learn's handwritten digits. Any number of ranks that
divides the batch size gives the same model. The lines marked "hvd" are all that differs from a
single-process script.
"""

from __future__ import annotations

import argparse
import math

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import DataLoader, TensorDataset

import hvdcpp.torch as hvd

GLOBAL_BATCH = 192


def load_pairs() -> TensorDataset:
    pixels = torch.tensor(load_digits().data / 16, dtype=torch.get_default_dtype())
    return TensorDataset(pixels[:, :32], pixels[:, 32:])


class TwoEncoders(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.upper = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
        self.lower = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
        self.log_scale = nn.Parameter(torch.tensor(math.log(10)))

    def forward(self, upper: Tensor, lower: Tensor) -> tuple[Tensor, Tensor]:
        return normalize(self.upper(upper)), normalize(self.lower(lower))


def contrastive_loss(upper: Tensor, lower: Tensor, scale: Tensor) -> Tensor:
    """Each of this rank's halves must pick its partner among those of all ranks."""
    # Without gradient_op=hvd.Sum, what flows back through these two would be divided by the number of ranks.
    all_upper, all_lower = hvd.grouped_allgather([upper, lower], gradient_op=hvd.Sum)  # hvd
    partners = torch.arange(len(upper)) + hvd.rank() * len(upper)  # hvd
    downwards = cross_entropy(scale * upper @ all_lower.T, partners)
    upwards = cross_entropy(scale * lower @ all_upper.T, partners)
    return (downwards + upwards) / 2


def train(epochs: int) -> TwoEncoders:
    pairs = load_pairs()
    sampler = hvd.DistributedSampler(pairs, drop_last=True)  # hvd
    batches = DataLoader(pairs, batch_size=GLOBAL_BATCH // hvd.size(), sampler=sampler, drop_last=True)

    torch.manual_seed(0)
    model = TwoEncoders()
    hvd.broadcast_parameters(model)  # hvd
    sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(sgd, model.named_parameters())  # hvd

    for epoch in range(epochs):
        sampler.set_epoch(epoch)  # hvd
        mean_loss = hvd.WeightedAverage()  # hvd
        for upper, lower in batches:
            optimizer.zero_grad()
            upper_features, lower_features = model(upper, lower)
            loss = contrastive_loss(upper_features, lower_features, model.log_scale.exp())
            loss.backward()
            optimizer.step()
            mean_loss.update(loss)
        report = f"epoch {epoch + 1:2}/{epochs}  loss {mean_loss.compute():.4f}"
        if hvd.rank() == 0:
            print(report)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Match the halves of scikit-learn's handwritten digits.")
    parser.add_argument("--epochs", type=int, default=20)
    epochs = parser.parse_args().epochs
    hvd.init()  # hvd
    train(epochs)


if __name__ == "__main__":
    main()
