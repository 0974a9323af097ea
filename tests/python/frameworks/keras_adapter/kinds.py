"""The kinds of Keras: Keras 3 on each of its backends, and tf_keras."""

from dataclasses import replace

from support.setups import FRAMEWORK_SETUPS

KERAS_3 = ("tensorflow", "jax", "torch")
ON_TENSORFLOW = ("tensorflow", "tf_keras")
ALL = (*KERAS_3, "tf_keras")


def variables(kind):
    """The words for `env` that choose it."""
    is_legacy = kind == "tf_keras"
    return [
        f"KERAS_BACKEND={'tensorflow' if is_legacy else kind}",
        f"TF_USE_LEGACY_KERAS={int(is_legacy)}",
        "TF_CPP_MIN_LOG_LEVEL=2",
        "OMP_NUM_THREADS=1",
    ]


def _setup(kind, plain):
    return replace(plain, name=f"{kind}-{plain}", prefix=[*plain.prefix, *variables(kind)])


_SHARED_MEMORY, _MPI = FRAMEWORK_SETUPS
SETUPS = [*(_setup(kind, _SHARED_MEMORY) for kind in ALL), _setup("jax", _MPI)]


def only(*kinds):
    def mark(test):
        test.kinds = kinds
        return test

    return mark


def also_on_oldest(test):
    """The oldest versions are tried on TensorFlow alone."""
    test.also_on_oldest = True
    return test
