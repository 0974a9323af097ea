"""The base class of hvdcpp's callbacks."""

from __future__ import annotations

from typing import Any, Optional

from hvdcpp.keras._framework import keras

Logs = Optional[dict[str, Any]]

_Base: Any = keras.callbacks.Callback


class Callback(_Base):  # type: ignore[misc]
    """tf_keras asks a callback these questions. With the answers, one of Keras 3 serves its models too."""

    def _implements_train_batch_hooks(self) -> bool:
        return self._overrides("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")

    def _implements_test_batch_hooks(self) -> bool:
        return self._overrides("on_test_batch_begin", "on_test_batch_end")

    def _implements_predict_batch_hooks(self) -> bool:
        return self._overrides("on_predict_batch_begin", "on_predict_batch_end")

    def _overrides(self, *names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(_Base, name) for name in names)
