"""Trains a small convolutional network on scikit-learn's handwritten digits, with MXNet's Gluon.

    hvdrun -np 2 examples/mxnet_digits.py

The lines marked "hvd" are all that differs from a single-process script.
"""

from __future__ import annotations

import argparse

import mxnet as mx
import numpy as np
from mxnet.gluon import nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import hvdcpp.mxnet as hvd

GLOBAL_BATCH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on scikit-learn's handwritten digits.")
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs

    hvd.init()  # hvd
    mx.random.seed(hvd.rank())
    pixels, digits = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        pixels.reshape(-1, 1, 8, 8) / 16, digits, test_size=0.2, random_state=0, stratify=digits
    )

    net = nn.HybridSequential()
    net.add(nn.Conv2D(16, 3, padding=1, activation="relu"), nn.MaxPool2D(), nn.Dense(10))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    hvd.broadcast_parameters(net.collect_params())  # hvd
    trainer = hvd.DistributedTrainer(net.collect_params(), "adam", {"learning_rate": 0.02})  # hvd
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()

    batch_size = max(1, GLOBAL_BATCH // hvd.size())
    steps = len(labels) // (batch_size * hvd.size())
    for epoch in range(epochs):
        # All ranks shuffle alike, and each takes its own part.
        order = np.random.default_rng(epoch).permutation(len(labels))[hvd.rank() :: hvd.size()]  # hvd
        total_loss = mx.nd.zeros(1)
        for rows in order[: steps * batch_size].reshape(steps, batch_size):
            with mx.autograd.record():
                losses = cross_entropy(net(mx.nd.array(images[rows])), mx.nd.array(labels[rows]))
            losses.backward()
            trainer.step(batch_size)
            total_loss += losses.mean()
        mean_loss = hvd.allreduce(total_loss / steps).asscalar()  # hvd
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1:2}/{epochs}  loss {mean_loss:.4f}")

    if hvd.rank() == 0:
        guesses = net(mx.nd.array(test_images)).argmax(axis=1).asnumpy()
        print(f"test accuracy {np.mean(guesses == test_labels):.1%} on {hvd.size()} ranks")


if __name__ == "__main__":
    main()
