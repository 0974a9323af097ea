"""Bad arguments, and ranks that disagree, diverge or leave."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from frameworks.keras_adapter import kinds
from frameworks.keras_adapter.training import (
    adapter,
    fit_together,
    keras,
    kind,
    make_data,
    make_model,
    mismatch_error,
)
from support.job import on_ranks


def wrapped_sgd():
    return adapter().DistributedOptimizer(keras().optimizers.SGD())


@on_ranks
def test_ranks_with_different_models_get_an_error_and_go_on():
    hvd, (x, y) = adapter(), make_data(2)
    inputs = 2 + hvd.rank()
    with pytest.raises(mismatch_error(), match=r"(?s)DistributedOptimizer.*disagree"):
        fit_together(make_model(inputs=inputs), wrapped_sgd(), (x[:, :inputs], y))
    assert hvd.allgather_object(hvd.rank()) == [0, 1]


@on_ranks
def test_weights_that_were_never_broadcast_are_reported():
    with pytest.raises(mismatch_error(), match=r"(?s)differ.*kernel|kernel.*differ"):
        fit_together(make_model(adapter().rank()), wrapped_sgd(), make_data(4))


@on_ranks
def test_rank_that_leaves_is_named():
    hvd, data = adapter(), make_data(2)
    if hvd.rank() == 1:
        hvd.shutdown()
    else:
        is_on_tensorflow = kind() in kinds.ON_TENSORFLOW
        lost = sys.modules["tensorflow"].errors.UnknownError if is_on_tensorflow else mismatch_error()
        with pytest.raises(lost, match="rank 1"):
            fit_together(make_model(), wrapped_sgd(), data)
        hvd.shutdown()
    hvd.init()


@kinds.only("torch")
@on_ranks
def test_optimizers_that_step_in_different_orders_deadlock_by_name():
    hvd, weight = adapter(), keras().Variable([0.0])
    optimizers = [wrapped_sgd(), wrapped_sgd()]
    for optimizer in optimizers:
        optimizer.apply([weight * 1], [weight])
    with pytest.raises(hvd.HorovodInternalError, match=r"(?is)deadlock.*DistributedOptimizer_1"):
        optimizers[hvd.rank()].apply([weight * 1], [weight])
    hvd.shutdown()
    hvd.init()


@kinds.only("torch")
@on_ranks
def test_bad_arguments():
    hvd, sgd = adapter(), keras().optimizers.SGD
    for arguments, message in [
        ({"op": hvd.Adasum}, "op must be"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "needs op=hvd.Average"),
        ({"gradient_predivide_factor": 0}, "positive number"),
        ({"backward_passes_per_step": 0}, "backward_passes_per_step is 0"),
        ({"groups": -1}, "groups is -1"),
        ({"num_groups": -1}, "num_groups is -1"),
        ({"compression": "fp16"}, "compression is 'fp16'"),
        ({"process_set": [0]}, "add_process_set"),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.DistributedOptimizer(sgd(), **arguments)
    with pytest.raises(ValueError, match="not the class SGD"):
        hvd.DistributedOptimizer(sgd)
    with pytest.raises(ValueError, match="a layer or a list of layers, not str"):
        hvd.PartialDistributedOptimizer(sgd(), local_layers=["dense"])
    with pytest.raises(ValueError, match="is not built"):
        hvd.PartialDistributedOptimizer(sgd(), local_layers=keras().layers.Dense(1))
    with pytest.raises(ValueError, match="2 gradients for 1 variables"):
        wrapped_sgd().apply([1.0, 2.0], [keras().Variable(0.0)])


@pytest.mark.parametrize(
    ("preparation", "legacy", "advice"),
    [
        ("hide('keras')", "0", "pip install keras"),
        ("hide('keras', 'numpy')", "0", "pip install keras"),
        ("hide('tf_keras')", "1", "pip install tf-keras"),
        (
            "sys.modules['keras'] = types.SimpleNamespace(__version__='2.15.0', __spec__=None)",
            "0",
            "--upgrade keras",
        ),
        ("hide('tensorflow', 'jax', 'torch')", "0", "pip install tensorflow"),
    ],
    ids=["missing", "missing-with-numpy", "missing-tf-keras", "too-old", "missing-backend"],
)
def test_one_line_says_what_to_install(preparation, legacy, advice):
    imports = "import sys, types; from frameworks.keras_adapter.worker import hide"
    program = f"{imports}; {preparation}; import hvdcpp.keras"
    finished = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[2],  # The worker imports `support` from there.
        env={**os.environ, "KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": legacy},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert advice in finished.stderr.splitlines()[-1]
    assert finished.stderr.count("Traceback") == 1
