"""A rank that can import no framework but the backend of its Keras."""

import os
import sys
from importlib.machinery import PathFinder

from support import gpus


def hide(*names):
    """Makes these packages look as if they were not installed."""

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name, *arguments):
            return None if name in names else super().find_spec(name, *arguments)

    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder


def hide_other_frameworks():
    hide(*{"tensorflow", "jax", "torch"} - {os.environ["KERAS_BACKEND"]})


if __name__ == "__main__":
    hide_other_frameworks()
    gpus.hide_other_gpus()

    from frameworks.keras_adapter import training
    from support import worker

    training.keras()
    if training.kind() == "tf_keras":
        from tensorflow.python.autograph.core import config

        # TensorFlow 2.16 lacks this rule, and would spend half a minute on rewriting tf_keras.
        config.CONVERSION_RULES = (config.DoNotConvert("tf_keras"), *config.CONVERSION_RULES)
    worker.main()
