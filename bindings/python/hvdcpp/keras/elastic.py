"""Elastic training: a job that loses ranks or hosts goes on from its last commit."""

from __future__ import annotations

from hvdcpp._elastic.state import ObjectState, State
from hvdcpp.keras import _variables
from hvdcpp.keras._callback import Callback, Logs
from hvdcpp.keras._framework import backend
from hvdcpp.keras._state import KerasState

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "ObjectState",
    "State",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

run = backend.run
"""Decorate the training function `func(state, ...)`, so that it resumes from the last commit.

It is the `run` of the adapter for Keras's backend. See docs/elastic.md.
"""


class CommitStateCallback(Callback):
    """Commits `state` after every `batches_per_commit` batches, and at the end of each epoch.

    List it after the callbacks that update the state, so that a commit holds their counts.
    """

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        if batches_per_commit < 1:
            raise ValueError(f"batches_per_commit is {batches_per_commit}. Pass 1 or more.")
        self.state = state
        self.batches_per_commit = batches_per_commit
        self._batches = 0
        self._last_batch = -1

    def on_train_begin(self, logs: Logs = None) -> None:
        self._batches = 0

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._last_batch = -1

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        # With steps_per_execution, one call stands for several batches.
        self._batches += max(1, batch - self._last_batch)
        self._last_batch = batch
        if self._batches >= self.batches_per_commit:
            self._batches = 0
            self.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.commit()

    def commit(self) -> None:
        _variables.refresh(self.model)
        self.state.commit()


def _check_counter(state: ObjectState, name: str) -> None:
    if not hasattr(state, name):
        raise ValueError(f"the state has no {name!r} to update. Make it as in KerasState(model, {name}=0).")


class UpdateBatchStateCallback(Callback):
    """Keeps the number of the last finished batch in `state.batch`, which is 0 again after each epoch."""

    def __init__(self, state: ObjectState) -> None:
        super().__init__()
        _check_counter(state, "batch")
        self.state = state
        self._steps: int | None = None

    def on_train_begin(self, logs: Logs = None) -> None:
        self._steps = self.params.get("steps")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._steps:
            self.params["steps"] = max(1, self._steps - self.state.batch)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = batch

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(Callback):
    """Adds 1 to `state.epoch` for each finished epoch, so that it counts on across calls of `fit`."""

    def __init__(self, state: ObjectState) -> None:
        super().__init__()
        _check_counter(state, "epoch")
        self.state = state

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1
