"""Horovod's tests and some scripts import this name."""

import tensorflow as tf

_executing_eagerly = tf.executing_eagerly
