"""Trains a small Keras network on scikit-learn's handwritten digits, on any backend of Keras 3.

    KERAS_BACKEND=jax hvdrun -np 4 examples/keras_digits.py

The lines marked "hvd" are all that differs from a single-process script.
"""

from __future__ import annotations

import argparse

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import hvdcpp.keras as hvd

GLOBAL_BATCH = 64
LEARNING_RATE = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on scikit-learn's handwritten digits.")
    parser.add_argument("--epochs", type=int, default=15)
    epochs = parser.parse_args().epochs

    hvd.init()  # hvd
    keras.utils.set_random_seed(hvd.rank())
    pixels, digits = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        (pixels / 16).astype("float32"), digits, test_size=0.2, random_state=0, stratify=digits
    )
    # All ranks must take equally many steps, so the rows that do not divide evenly are left out.
    share = slice(hvd.rank(), len(labels) - len(labels) % hvd.size(), hvd.size())  # hvd

    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
    )
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(LEARNING_RATE))  # hvd
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(
        images[share],
        labels[share],
        batch_size=max(1, GLOBAL_BATCH // hvd.size()),  # hvd
        epochs=epochs,
        callbacks=[
            hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),  # hvd
            hvd.callbacks.MetricAverageCallback(),  # hvd
            hvd.callbacks.LearningRateWarmupCallback(LEARNING_RATE, warmup_epochs=2),  # hvd
        ],
        verbose=2 if hvd.rank() == 0 else 0,  # hvd
    )

    if hvd.rank() == 0:  # hvd
        _, accuracy = model.evaluate(test_images, test_labels, verbose=0)
        print(f"test accuracy {accuracy:.1%} on {hvd.size()} ranks")


if __name__ == "__main__":
    main()
