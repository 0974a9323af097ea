"""Trains a small network on scikit-learn's handwritten digits, with JAX and optax.

    hvdrun -np 4 examples/jax_digits.py

The lines marked "hvd" are all that differs from a single-process script.
"""

from __future__ import annotations

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import hvdcpp.jax as hvd

GLOBAL_BATCH = 64


def new_layer(key: Any, inputs: int, outputs: int) -> dict[str, Any]:
    return {"weight": jax.nn.initializers.he_normal()(key, (inputs, outputs)), "bias": jnp.zeros(outputs)}


def predict(params: Any, images: Any) -> Any:
    hidden = jax.nn.relu(images @ params[0]["weight"] + params[0]["bias"])
    return hidden @ params[1]["weight"] + params[1]["bias"]


def loss(params: Any, images: Any, labels: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, images), labels).mean()


def count_correct(params: Any, images: Any, labels: Any) -> Any:
    return hvd.allreduce((predict(params, images).argmax(axis=1) == labels).sum(), op=hvd.Sum)  # hvd


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on scikit-learn's handwritten digits.")
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs

    hvd.init()  # hvd
    own = slice(hvd.rank(), None, hvd.size())  # hvd
    pixels, digits = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        pixels / 16, digits, test_size=0.2, random_state=0, stratify=digits
    )

    keys = jax.random.split(jax.random.key(hvd.rank()))
    params = hvd.broadcast([new_layer(keys[0], 64, 128), new_layer(keys[1], 128, 10)], root_rank=0)  # hvd
    optimizer = hvd.DistributedOptimizer(optax.adam(0.01))  # hvd
    state = optimizer.init(params)

    def step(params: Any, state: Any, images: Any, labels: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params, images, labels), state, params)
        return optax.apply_updates(params, updates), state

    compiled_step, compiled_count = jax.jit(step, donate_argnums=(0, 1)), jax.jit(count_correct)
    generator = np.random.default_rng(0)  # All ranks draw the same batches, and each takes its part.
    for epoch in range(1, epochs + 1):
        order = generator.permutation(len(labels))
        for end in range(GLOBAL_BATCH, len(order) + 1, GLOBAL_BATCH):
            batch = order[end - GLOBAL_BATCH : end][own]
            params, state = compiled_step(params, state, images[batch], labels[batch])
        correct = compiled_count(params, test_images[own], test_labels[own])
        if hvd.rank() == 0:  # hvd
            print(f"epoch {epoch}: accuracy {int(correct) / len(test_labels):.3f}")


if __name__ == "__main__":
    main()
