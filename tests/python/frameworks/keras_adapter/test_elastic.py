import os
import signal
import sys

import numpy as np
import pytest

from frameworks.keras_adapter import kinds
from frameworks.keras_adapter.training import (
    adapter,
    are_alike,
    assert_same_training,
    fit,
    flat,
    keras,
    make_data,
    make_model,
    randomized,
    share_of,
)
from frameworks.keras_adapter.worker import hide_other_frameworks
from hvdcpp._elastic.packing import pack
from support.job import on_ranks
from support.script import run_script
from support.setups import shared_memory


def callbacks_for(state, batches_per_commit=1):
    elastic = adapter().elastic
    return [
        elastic.UpdateBatchStateCallback(state),
        elastic.UpdateEpochStateCallback(state),
        elastic.CommitStateCallback(state, batches_per_commit),
    ]


@kinds.also_on_oldest
@on_ranks
def test_sync_commit_and_restore():
    hvd, data = adapter(), share_of(make_data(3))
    model = make_model(hvd.rank())
    inner = hvd.DistributedOptimizer(keras().optimizers.Adam(0.1), backward_passes_per_step=2)
    model.compile(keras().mixed_precision.LossScaleOptimizer(inner), "mse")
    state = hvd.elastic.KerasState(model, inner, batch=0, epoch=10 + hvd.rank())
    state.sync()
    assert (flat(model).tolist(), state.epoch) == (flat(make_model()).tolist(), 10)

    # The commit falls between two passes of one update, so each rank's partial sums belong to it.
    fit(model, data, callbacks=callbacks_for(state))
    fit(model, data)
    later = flat(model)
    inner.learning_rate = 5.0
    state.epoch = 99
    state.restore()
    assert (state.epoch, state.batch) == (11, 0)
    assert not np.allclose(flat(model), later)
    fit(model, data)
    assert flat(model).tolist() == later.tolist()
    assert are_alike(later)


@kinds.only("torch")
@on_ranks
def test_momentum_of_a_local_weight_stays_with_its_rank():
    hvd, model = adapter(), make_model()
    optimizer = hvd.PartialDistributedOptimizer(
        keras().optimizers.SGD(0.1, 0.9), local_layers=model.layers[0]
    )
    model.compile(optimizer, "mse")
    state, data = hvd.elastic.KerasState(model), share_of(make_data(1))
    fit(model, data)
    momentums = [momentum.numpy().tolist() for momentum in optimizer.momentums]
    state.commit()
    fit(model, data)
    state.restore()
    state.sync()
    assert [momentum.numpy().tolist() for momentum in optimizer.momentums] == momentums
    assert list(map(are_alike, momentums)) == [False, False, True, True]


@kinds.only("jax")
@on_ranks
def test_pace_of_commits_and_the_steps_left():
    hvd, model, commits = adapter(), make_model(), []
    model.compile("sgd", "mse")

    class Recording(hvd.elastic.KerasState):
        def commit(self):
            commits.append((self.epoch, self.batch, callbacks[0].params["steps"]))
            super().commit()

    callbacks = callbacks_for(state := Recording(model, epoch=3, batch=1), batches_per_commit=2)
    fit(model, share_of(make_data(3)), initial_epoch=3, epochs=5, callbacks=callbacks)
    assert commits == [(3, 1, 2), (4, 0, 2), (4, 0, 3), (4, 2, 3), (5, 0, 3)]
    assert state.epoch == 5


@kinds.only("torch")
@on_ranks
def test_stored_state_has_a_version_and_must_fit():
    elastic = adapter().elastic
    with pytest.raises(ValueError, match="not built"):
        elastic.KerasState(keras().Sequential([keras().layers.Dense(1)]))
    state = elastic.KerasState(make_model())
    with pytest.raises(ValueError, match=r"KerasState\(model, epoch=0\)"):
        elastic.UpdateEpochStateCallback(state)
    parts = state._commit_parts()
    assert b"hvdcpp" not in bytes(parts["keras"].view)
    assert b"hvdcpp.keras.elastic" in pack(elastic.KerasState)

    other = elastic.KerasState(make_model(inputs=2))
    other._adopt_parts(parts)
    with pytest.raises(ValueError, match=r"kernel has shape \(2, 4\), but \(3, 4\) in the state"):
        other.restore()
    snapshot = state._saved_shared.load()
    assert snapshot.keys() == {"version", "weights", "optimizer variables"}
    state._saved_shared.store({**snapshot, "version": snapshot["version"] + 1})
    with pytest.raises(ValueError, match="version 2, which needs a later hvdcpp"):
        state.restore()


def train_with_a_death(marker):
    hide_other_frameworks()
    hvd = adapter()
    hvd.init()

    def compiled():
        layers = keras().layers
        parts = [layers.Dense(4), layers.Dropout(0.5, seed=hvd.rank()), layers.Dense(1)]
        model = randomized(keras().Sequential([keras().Input((3,)), *parts]))
        model.compile(hvd.DistributedOptimizer(keras().optimizers.Adam(0.1)), "mse")
        return model

    model, data = compiled(), share_of(make_data(3))
    state = hvd.elastic.KerasState(model, epoch=0, batch=0)

    def die_once(batch, logs):
        if (hvd.rank(), state.epoch, batch) == (1, 2, 1) and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    @hvd.elastic.run
    def train(state):
        print(f"rank {hvd.rank()} starts at epoch {state.epoch}", flush=True)
        # Once hvdrun holds the commit, the death cannot lose it.
        committing = keras().callbacks.LambdaCallback(
            on_epoch_end=lambda *_: state.commit(wait=True), on_train_batch_begin=die_once
        )
        fit(
            model,
            data,
            initial_epoch=state.epoch,
            epochs=4,
            callbacks=[*callbacks_for(state, 99), committing],
        )

    train(state)
    fit(undisturbed := compiled(), data, epochs=4)
    assert_same_training(model, undisturbed, tolerance=0)


def test_restart_after_a_death_gives_the_undisturbed_weights(tmp_path):
    launcher = [
        "env",
        *kinds.variables("jax"),
        *shared_memory(2).launcher,
        "--min-np",
        "2",
        "--reset-limit",
        "1",
        sys.executable,
    ]
    finished = run_script(launcher, train_with_a_death, tmp_path / "died", time_limit=180)
    assert finished.exit_code == 0
    assert "rank 1 starts at epoch 2" in finished.output
    assert "Traceback" not in finished.output
