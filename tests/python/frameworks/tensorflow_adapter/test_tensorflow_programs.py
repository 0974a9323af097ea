"""What takes processes of its own."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import tensorflow as tf

import hvdcpp.tensorflow as hvd
from support.job import on_ranks
from support.script import hvdrun, run_script


def save_model(path):
    module = tf.Module()
    module.weight = tf.Variable([2.0])

    def scaled_sum(x):
        return hvd.allgather(hvd.allreduce(module.weight * x, op=hvd.Sum)) + tf.cast(
            hvd.size_op(), tf.float32
        )

    signature = [tf.TensorSpec([1])]
    module.plain = tf.function(scaled_sum, input_signature=signature, autograph=False)
    if not tf.__version__.startswith("2.16."):
        module.compiled = tf.function(
            scaled_sum, input_signature=signature, autograph=False, jit_compile=True
        )
    if hvd.rank() == 0:
        tf.saved_model.save(module, str(path))


def check_loaded_model(path):
    module, x = tf.saved_model.load(str(path)), tf.constant([1.0 + hvd.rank()])
    with tf.GradientTape() as tape:
        result = module.plain(x)
    assert result.numpy().tolist() == [8, 8]
    assert tape.gradient(result, module.weight).numpy().tolist() == [2 + 2 * hvd.rank()]
    if not tf.__version__.startswith("2.16."):
        assert module.compiled(x).numpy().tolist() == [8, 8]


def check_layer_of_tf_keras():
    layer = hvd.SyncBatchNormalization(epsilon=1e-9)
    assert type(layer).__base__.__module__.startswith("tf_keras.")
    assert (
        abs(float(layer(tf.constant([[4.0 * hvd.rank()]]), training=True)[0, 0]) - 2 * hvd.rank() + 1) < 1e-5
    )


def check_eager_deadlock():
    """It is found at once, as long as the process has run no graph."""
    with pytest.raises(tf.errors.UnknownError, match=r"rank 1 waits in allreduce 'b' at \S*programs\.py:"):
        hvd.allreduce(1.0, name="ab"[hvd.rank()])


def check_in_fresh_process(path):
    hvd.init()
    check_eager_deadlock()
    hvd.shutdown()
    hvd.init()
    check_loaded_model(path)
    check_layer_of_tf_keras()


@pytest.mark.oldest
def test_a_saved_model_tf_keras_and_an_eager_deadlock_in_a_fresh_process(job, tmp_path):
    job.run(save_model, {"path": tmp_path})
    launcher = ["env", "TF_USE_LEGACY_KERAS=1", *hvdrun(2)]
    assert run_script(launcher, check_in_fresh_process, tmp_path, time_limit=170).exit_code == 0


@pytest.mark.oldest
@pytest.mark.parametrize("in_session", [False, True])
@on_ranks
def test_a_state_syncs_commits_and_restores(in_session):
    def check(read):
        weight = tf.Variable([1.0 + hvd.rank()])
        if in_session:
            read(weight.initializer)
        state = hvd.elastic.TensorFlowState([weight], epoch=hvd.rank())
        state.sync()
        assert (read(weight.assign_add([1]))[0], state.epoch) == (2, 0)
        state.commit()
        state.epoch = read(weight.assign([7]))[0]
        state.restore()
        assert (read(weight)[0], state.epoch) == (2, 0)

    if not in_session:
        return check(lambda value: value.numpy())
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        return check(session.run)


@on_ranks
def test_a_state_refuses_a_commit_that_does_not_fit():
    parts = hvd.elastic.TensorFlowState([tf.Variable([1.0])])._commit_parts()
    with pytest.raises(ValueError, match="holds 1 variables, and the state 0"):
        hvd.elastic.TensorFlowState([])._adopt_parts(parts)
    with pytest.raises(ValueError, match=r"has the shape \(2,\), and \(1,\) in the commit"):
        hvd.elastic.TensorFlowState([tf.Variable([1.0, 2.0])])._adopt_parts(parts)


def train_and_lose_a_rank(mark):
    hvd.init()
    weight = tf.Variable(float(hvd.rank()))
    step = tf.function(lambda: weight.assign_add(hvd.allreduce(2.0 * hvd.rank())), autograph=False)

    @hvd.elastic.run
    def train(state):
        print(f"starts at {weight.numpy()}")
        while state.step < 4:
            if state.step == 2 and hvd.rank() == 1 and not mark.exists():
                mark.touch()
                os._exit(3)
            step()
            state.step += 1
            state.commit(wait=True)

    train(hvd.elastic.TensorFlowState([weight], step=0))
    print(f"ends at {weight.numpy()}")


def test_an_elastic_job_goes_on_after_a_death(tmp_path):
    launcher = [*hvdrun(2)[:-1], "--min-np", "2", sys.executable]
    finished = run_script(launcher, train_and_lose_a_rank, tmp_path / "died", time_limit=170)
    assert finished.exit_code == 0
    assert finished.output.count("starts at 2.0") == finished.output.count("ends at 4.0") == 2
    assert "Traceback" not in finished.output


def run_example(path):
    with pytest.MonkeyPatch.context() as patch:
        printed = []
        patch.setattr(sys, "argv", [path])
        runpy.run_path(path, {"print": printed.append}, "__main__")
    return printed


def test_the_example_learns_the_digits(job):
    printed, _ = job.run(
        run_example, {"path": str(Path(__file__).parents[4] / "examples/tensorflow_digits.py")}
    )
    assert float(re.findall(r"accuracy (\S+)", printed[-1])[0]) > 0.93
