"""Finds the Keras in use, which is Keras 3 or, as for `tf.keras`, tf_keras if TF_USE_LEGACY_KERAS says so."""

from __future__ import annotations

import importlib
import os
from typing import Any

from hvdcpp._core.frameworks import require

_BACKENDS = ("tensorflow", "jax", "torch")


def _import_keras() -> tuple[Any, str]:
    """The module and the name of its backend."""
    try:
        if os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"):
            adapter = "With TF_USE_LEGACY_KERAS set, hvdcpp.keras"
            return require(adapter, "tf_keras", "2.16", "tf-keras"), "tensorflow"
        module = require("hvdcpp.keras", "keras", "3.3", "keras")
    except ModuleNotFoundError as error:
        if (missing := str(error.name).partition(".")[0]) not in _BACKENDS:
            raise
        raise ModuleNotFoundError(
            f"Keras needs its backend. Install it with: pip install {missing}, or choose another backend "
            "with KERAS_BACKEND.",
            name=missing,
        ) from None
    if (name := module.backend.backend()) not in _BACKENDS:
        raise ImportError(f"Keras cannot train on {name}. Set KERAS_BACKEND to tensorflow, jax or torch.")
    return module, name


keras, _backend_name = _import_keras()
backend: Any = importlib.import_module(f"hvdcpp.keras._backends.{_backend_name}")


def has_base(value: object, *names: str) -> bool:
    """`isinstance` by the name of a class, which is the same in Keras 3 and tf_keras and imports neither."""
    return any(base.__name__ in names for base in type(value).__mro__)


def is_tf_keras(value: object) -> bool:
    """Whether a model or an optimizer is tf_keras's. A script may import that by name, whatever is set."""
    return any(base.__module__.startswith("tf_keras.") for base in type(value).__mro__)


def backend_of(value: object) -> Any:
    """The module of `_backends` for a model or an optimizer."""
    return importlib.import_module("hvdcpp.keras._backends.tensorflow") if is_tf_keras(value) else backend
