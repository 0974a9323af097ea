"""Trains a small network on scikit-learn's handwritten digits, with a TensorFlow training loop.

    hvdrun -np 4 examples/tensorflow_digits.py

The lines marked "hvd" are all that differs from a single-process script.
"""

from __future__ import annotations

import argparse
from typing import Any

import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import hvdcpp.tensorflow as hvd

GLOBAL_BATCH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on scikit-learn's handwritten digits.")
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs

    hvd.init()  # hvd
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")  # hvd
    tf.keras.utils.set_random_seed(0)
    own = slice(hvd.rank(), None, hvd.size())  # hvd
    pixels, digits = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        (pixels / 16).astype("float32"), digits, test_size=0.2, random_state=0, stratify=digits
    )

    layers = tf.keras.layers
    model = tf.keras.Sequential([layers.Input([64]), layers.Dense(128, activation="relu"), layers.Dense(10)])
    optimizer = tf.keras.optimizers.Adam(0.01)
    hvd.broadcast_variables(model.variables, root_rank=0)  # hvd

    def step(images: Any, labels: Any) -> None:
        with tf.GradientTape() as tape:
            logits = model(images, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        tape = hvd.DistributedGradientTape(tape)  # hvd
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))

    traced_step = tf.function(step)
    # All ranks draw the same batches, and each takes its part.
    rows = tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(len(labels), seed=0)
    batches = rows.batch(GLOBAL_BATCH, drop_remainder=True)
    for epoch in range(1, epochs + 1):
        for batch_images, batch_labels in batches:
            traced_step(batch_images[own], batch_labels[own])
        is_right = tf.argmax(model(test_images[own]), axis=1) == test_labels[own]
        correct = hvd.allreduce(tf.math.count_nonzero(is_right), op=hvd.Sum)  # hvd
        if hvd.rank() == 0:  # hvd
            print(f"epoch {epoch}: accuracy {int(correct) / len(test_labels):.3f}")


if __name__ == "__main__":
    main()
