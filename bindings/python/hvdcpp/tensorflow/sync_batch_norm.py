"""Batch normalization over the batches of all ranks."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from hvdcpp._core import ProcessSet, Sum, global_process_set, is_initialized
from hvdcpp.tensorflow._collectives import allreduce

__all__ = ["SyncBatchNormalization"]

_IS_KERAS_3 = hasattr(tf.keras, "ops")


@tf.keras.utils.register_keras_serializable("hvdcpp")
class SyncBatchNormalization(tf.keras.layers.BatchNormalization):
    """While training, it normalizes with the mean and the variance of the ranks' joined batch.

    It is a layer of whichever Keras `tf.keras` is. Ranks count by the size of their batch.
    """

    def __init__(
        self, fused: bool | None = False, *, process_set: ProcessSet = global_process_set, **kwargs: Any
    ) -> None:
        if fused is None or fused:
            raise ValueError("SyncBatchNormalization has no fused form. Pass fused=False, or leave it out.")
        super().__init__(**kwargs, **({} if _IS_KERAS_3 else {"fused": False}))
        self._process_set = process_set

    def _moments(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras 3 passes the mask next. Keras 2 passes the axes, whether to keep them, and the mask."""
        if not is_initialized() or self._process_set.size() == 1:
            return super()._moments(inputs, *args, **kwargs)
        given = dict(
            zip(["mask"] if _IS_KERAS_3 else ["reduction_axes", "keep_dims", "mask"], args), **kwargs
        )
        axes = list(self._reduction_axes if _IS_KERAS_3 else given["reduction_axes"])
        mean, variance = self._joined_moments(inputs, axes, given.get("mask"))
        if given.get("keep_dims"):
            return mean, variance
        return tf.squeeze(mean, axes), tf.squeeze(variance, axes)

    def _joined_moments(self, inputs: Any, axes: list[int], mask: Any) -> tuple[Any, Any]:
        def total(values: Any) -> Any:
            return tf.reduce_sum(values if mask is None else values * weights, axes, keepdims=True)

        if mask is None:
            count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(inputs), axes)), inputs.dtype)
        else:
            weights = tf.expand_dims(tf.cast(mask, inputs.dtype), self.axis if _IS_KERAS_3 else -1)
            count = total(tf.ones_like(inputs))
        # The squares are taken about this rank's own mean, since float32 loses a small variance otherwise.
        center = tf.stop_gradient(tf.math.divide_no_nan(total(inputs), count))
        offsets = inputs - center
        count, center, first, second = (
            tf.cast(value, tf.float64) for value in (count, center, total(offsets), total(tf.square(offsets)))
        )
        own = [
            count + tf.zeros_like(center),
            first + count * center,
            second + (2 * first + count * center) * center,
        ]
        sums = allreduce(tf.stack(own), op=Sum, name="moments", process_set=self._process_set)
        mean = tf.math.divide_no_nan(sums[1], sums[0])
        variance = tf.nn.relu(tf.math.divide_no_nan(sums[2], sums[0]) - tf.square(mean))
        return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
