"""Trains a small convolutional network on scikit-learn's handwritten digits.

    hvdrun -np 8 examples/digits.py

The lines marked "hvd" are all that differs from a single-process script.
"""

from __future__ import annotations

import argparse
import sys

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hvdcpp.torch as hvd

GLOBAL_BATCH = 64


def load_data() -> tuple[TensorDataset, TensorDataset]:
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    labels = torch.tensor(digits)
    train, test = train_test_split(range(len(labels)), test_size=0.2, random_state=0, stratify=digits)
    return TensorDataset(images[train], labels[train]), TensorDataset(images[test], labels[test])


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


@torch.no_grad()
def accuracy(model: nn.Module, data: TensorDataset) -> float:
    correct = hvd.WeightedAverage()  # hvd
    for images, labels in DataLoader(data, batch_size=256, sampler=hvd.EvaluationSampler(data)):  # hvd
        correct.update(model(images).argmax(dim=1) == labels)
    return correct.compute()


@torch.no_grad()
def replicas_are_identical(model: nn.Module) -> bool:
    weights = nn.utils.parameters_to_vector(model.parameters())
    return bool((hvd.allgather(weights[None]) == weights).all())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on scikit-learn's handwritten digits.")
    parser.add_argument("--epochs", type=int, default=15)
    epochs = parser.parse_args().epochs

    hvd.init()  # hvd
    torch.manual_seed(hvd.rank())
    train, test = load_data()
    sampler = hvd.DistributedSampler(train)  # hvd
    batches = DataLoader(train, batch_size=max(1, GLOBAL_BATCH // hvd.size()), sampler=sampler)

    model = build_model()
    hvd.broadcast_parameters(model)  # hvd
    optimizer = hvd.DistributedOptimizer(
        torch.optim.AdamW(model.parameters()), model.named_parameters()
    )  # hvd
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=epochs * len(batches))

    for epoch in range(epochs):
        sampler.set_epoch(epoch)  # hvd
        total_loss = torch.zeros(())
        for images, labels in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            schedule.step()
            total_loss += loss.detach()
        mean_loss = hvd.allreduce(total_loss / len(batches))  # hvd
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1:2}/{epochs}  loss {mean_loss:.4f}")

    if not replicas_are_identical(model):
        sys.exit("the ranks ended with different weights")
    test_accuracy = accuracy(model, test)
    if hvd.rank() == 0:
        print(f"test accuracy {test_accuracy:.1%}, identical weights on {hvd.size()} ranks")


if __name__ == "__main__":
    main()
