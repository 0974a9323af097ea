import subprocess
import sys
import warnings
import zipfile

from frameworks.keras_adapter import kinds
from frameworks.keras_adapter.training import (
    adapter,
    assert_same_training,
    fit,
    fit_alone,
    fit_together,
    flat,
    keras,
    make_data,
    make_model,
    share_of,
)

LOAD_IN_PLAIN_KERAS = """
import sys, warnings, keras
warnings.simplefilter("error", UserWarning)
model = keras.models.load_model(sys.argv[1])
assert "hvdcpp" not in sys.modules
print(type(model.optimizer).__name__, int(model.optimizer.iterations.numpy()), len(model.optimizer.variables))
"""


@kinds.also_on_oldest
def test_training_goes_on_from_a_file_that_only_rank_0_loads(job, tmp_path):
    def train():
        hvd, path, data = adapter(), str(tmp_path / "model.keras"), make_data(4)
        first, second = ([array[part] for array in data] for part in (slice(16), slice(16, None)))

        class OwnAdam(keras().optimizers.Adam):
            pass

        model = fit_together(make_model(), hvd.DistributedOptimizer(OwnAdam(0.1)), first)
        if hvd.rank() == 0:
            model.save(path)
            with zipfile.ZipFile(path) as archive:
                assert "hvdcpp" not in archive.read("config.json").decode()
            model = hvd.load_model(path, custom_optimizers=[OwnAdam])
        else:
            model = make_model(1)
            model.compile(hvd.DistributedOptimizer(OwnAdam(0.5)), "mse")
        fit(model, share_of(second), callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        assert_same_training(model, fit_alone(make_model(), keras().optimizers.Adam(0.1), data))

    job.run(train)


@kinds.only("jax")
def test_saved_model_loads_without_hvdcpp(job, tmp_path):
    def save():
        hvd = adapter()
        optimizer = hvd.DistributedOptimizer(keras().optimizers.Adam(), backward_passes_per_step=2)
        model = fit_together(make_model(), optimizer, make_data(2))
        model.save(path := tmp_path / f"{hvd.rank()}.keras")
        weights = flat(model).tolist()
        model.set_weights(make_model().get_weights())
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            model.load_weights(path)
        assert flat(model).tolist() == weights

    job.run(save)
    command = [
        "env",
        *kinds.variables("jax"),
        sys.executable,
        "-c",
        LOAD_IN_PLAIN_KERAS,
        tmp_path / "0.keras",
    ]
    assert subprocess.check_output(command, text=True, timeout=120).split() == ["Adam", "2", "10"]


@kinds.only("tf_keras")
def test_older_formats_of_tf_keras(job, tmp_path):
    def save_and_load():
        hvd = adapter()
        model = fit_together(
            make_model(), hvd.DistributedOptimizer(keras().optimizers.legacy.Adam()), make_data(2)
        )
        for ending in (".h5", ""):
            model.save(path := str(tmp_path / f"{hvd.rank()}{ending}"))
            plain, wrapped = keras().models.load_model(path), hvd.load_model(path, legacy_opts=True)
            assert [hasattr(m.optimizer, "register_local_var") for m in (plain, wrapped)] == [False, True]
            assert flat(plain).tolist() == flat(wrapped).tolist() == flat(model).tolist()
            assert int(wrapped.optimizer.iterations) == int(plain.optimizer.iterations)

    job.run(save_and_load)
