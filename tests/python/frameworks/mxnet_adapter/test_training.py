"""Training on two ranks gives the weights of one process that sees the whole batch."""

import pickle
import re
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from support import script
from support.job import on_ranks

pytestmark = pytest.mark.oldest

EXAMPLE = Path(__file__).parents[4] / "examples" / "mxnet_digits.py"
SGD = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01, "clip_gradient": 0.2}
TOKENS, TARGETS = np.arange(8) % 5, np.linspace(-1, 1, 8)


def share(rank=None):
    import mxnet as mx

    rows = slice(None) if rank is None else slice(4 * rank, 4 * rank + 4)
    return mx.nd.array(TOKENS[rows]), mx.nd.array(TARGETS[rows])


def make_net(seed, sparse=False, is_deferred=False):
    import mxnet as mx
    from mxnet.gluon import nn

    mx.random.seed(seed)
    net = nn.Sequential(prefix="net_")
    with net.name_scope():
        net.add(nn.Embedding(6, 4, sparse_grad=sparse), nn.Dense(3, "tanh"), nn.Dense(1))
    net.initialize(mx.init.Normal(1))
    if not is_deferred:
        net(mx.nd.zeros(1))
    return net


def train(net, trainer, rank=None, steps=3):
    import mxnet as mx

    tokens, targets = share(rank)
    for _ in range(steps):
        with mx.autograd.record():
            losses = mx.gluon.loss.L2Loss()(net(tokens), targets)
        losses.backward()
        trainer.step(len(tokens))
    return weights_of(net)


def weights_of(net):
    return np.concatenate([each.data().asnumpy().ravel() for each in net.collect_params().values()])


def train_alone(optimizer="sgd", settings=SGD, sparse=False, rank=None):
    import mxnet as mx

    net = make_net(0, sparse)
    return train(net, mx.gluon.Trainer(net.collect_params(), optimizer, settings), rank)


@pytest.mark.every_backend
@on_ranks
def test_the_trainer_matches_one_process():
    import hvdcpp.mxnet as hvd

    for optimizer, settings, sparse, arguments, tolerance in [
        ("sgd", SGD, False, {}, 1e-6),
        ("sgd", SGD, True, {"gradient_predivide_factor": 4.0, "num_groups": 2}, 1e-6),
        ("adam", {"learning_rate": 0.1}, False, {}, 1e-5),
        ("sgd", SGD, True, {"compression": hvd.Compression.fp16}, 1e-3),
    ]:
        net = make_net(hvd.rank(), sparse)
        hvd.broadcast_parameters(net.collect_params())
        trainer = hvd.DistributedTrainer(net.collect_params(), optimizer, settings, **arguments)
        expected = train_alone(optimizer, settings, sparse)
        np.testing.assert_allclose(train(net, trainer, hvd.rank()), expected, atol=tolerance)


@on_ranks
def test_a_wrapped_optimizer_reduces_once_in_either_trainer_and_survives_a_checkpoint(tmp_path):
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    net, path = make_net(0), str(tmp_path / f"states{hvd.rank()}")
    trainer = mx.gluon.Trainer(net.collect_params(), hvd.DistributedOptimizer(mx.optimizer.SGD(**SGD)))
    train(net, trainer, hvd.rank(), steps=1)
    trainer.save_states(path)
    trainer.load_states(path)
    np.testing.assert_allclose(train(net, trainer, hvd.rank(), steps=2), train_alone(), atol=1e-6)

    net = make_net(0)
    with pytest.warns(UserWarning, match="unwrapped"):
        trainer = hvd.DistributedTrainer(
            net.collect_params(), hvd.DistributedOptimizer(mx.optimizer.SGD(**SGD))
        )
    np.testing.assert_allclose(train(net, trainer, hvd.rank()), train_alone(), atol=1e-6)


@on_ranks
def test_a_wrapped_optimizer_that_was_saved_by_one_rank_reduces_over_two():
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    rank = hvd.rank()
    with mock.patch.object(hvd.global_process_set, "ranks", [rank]):
        saved = pickle.dumps(hvd.DistributedOptimizer(mx.optimizer.SGD(**SGD)))
    net = make_net(0)
    trainer = mx.gluon.Trainer(net.collect_params(), pickle.loads(saved))
    np.testing.assert_allclose(train(net, trainer, rank), train_alone(), atol=1e-6)


@on_ranks
def test_a_module_matches_one_process():
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    def fit(rank):
        tokens, targets = share(rank)
        batches = mx.io.NDArrayIter(tokens.reshape(-1, 1), targets, len(tokens), label_name="out_label")
        layer = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, name="layer")
        module = mx.mod.Module(mx.sym.LinearRegressionOutput(layer, name="out"), label_names=["out_label"])
        start = {"layer_weight": mx.nd.ones((1, 1)) + (rank or 0), "layer_bias": mx.nd.zeros(1)}
        optimizer = mx.optimizer.Adam(learning_rate=0.1, epsilon=1, rescale_grad=1 / len(tokens))
        if rank is not None:
            hvd.broadcast_parameters(start)
            optimizer = hvd.DistributedOptimizer(optimizer, gradient_predivide_factor=2.0)
        module.fit(
            batches, eval_metric="mse", kvstore=None, optimizer=optimizer, arg_params=start, num_epoch=3
        )
        return [weight.asnumpy().item() for weight in module.get_params()[0].values()]

    np.testing.assert_allclose(fit(hvd.rank()), fit(None), atol=1e-6)


@on_ranks
def test_a_rank_outside_the_process_set_trains_alone():
    import hvdcpp.mxnet as hvd

    net = make_net(0)
    trainer = hvd.DistributedTrainer(net.collect_params(), "sgd", SGD, process_set=hvd.add_process_set([0]))
    np.testing.assert_array_equal(train(net, trainer, hvd.rank()), train_alone(rank=hvd.rank()))


@on_ranks
def test_a_parameter_that_one_rank_left_out_is_updated_on_all():
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    parameters = [mx.gluon.Parameter(name, shape=1, init="zeros") for name in ("even", "odd", "never")]
    for parameter in parameters:
        parameter.initialize()
    trainer = hvd.DistributedTrainer(parameters, "sgd", {"learning_rate": 1})
    for step in range(4):
        with mx.autograd.record():
            loss = -parameters[(step + hvd.rank()) % 2].data()
        loss.backward()
        trainer.step(1, ignore_stale_grad=True)
    assert [parameter.data().asscalar() for parameter in parameters] == [2, 2, 0]


@on_ranks
def test_deferred_parameters_get_the_roots_values():
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    expected = weights_of(make_net(1))
    for is_deferred in (True, hvd.rank() != 1):
        net = make_net(hvd.rank(), is_deferred=is_deferred)
        hvd.broadcast_parameters(net.collect_params(), root_rank=1)
        net(mx.nd.zeros(1))
        np.testing.assert_array_equal(weights_of(net), expected)
    with pytest.raises(mx.MXNetError, match="rank 1 has initialized 'net_dense0_weight', but the root"):
        hvd.broadcast_parameters(make_net(0, is_deferred=hvd.rank() == 0).collect_params())


@on_ranks
def test_weights_that_were_never_broadcast_are_reported():
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    for make_trainer in (
        lambda parameters: hvd.DistributedTrainer(parameters, "sgd"),
        lambda parameters: mx.gluon.Trainer(parameters, hvd.DistributedOptimizer(mx.optimizer.SGD())),
    ):
        net = make_net(hvd.rank())
        with pytest.raises(mx.MXNetError, match="weights differ before step 2, in 'net_dense0_weight'"):
            train(net, make_trainer(net.collect_params()), hvd.rank())


@on_ranks
def test_bad_arguments_name_the_way_out():
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    net = make_net(0)
    with pytest.raises(ValueError, match=r"Pass net.collect_params\(\)"):
        hvd.broadcast_parameters(net)
    with pytest.raises(ValueError, match="the last rank is 1"):
        hvd.broadcast_parameters(net.collect_params(), root_rank=2)
    with pytest.raises(mx.MXNetError, match="only one of ranks 0 and 1 has 'w0'"):
        hvd.broadcast_parameters({f"w{hvd.rank()}": mx.nd.ones(1)})
    with pytest.raises(ValueError, match="cannot wrap a str"):
        hvd.DistributedOptimizer("sgd")
    with pytest.raises(ValueError, match="Pass a number above 0"):
        hvd.DistributedTrainer(net.collect_params(), "sgd", gradient_predivide_factor=0)
    net.collect_params().reset_ctx([mx.cpu(0), mx.cpu(1)])
    with pytest.raises(ValueError, match="start a rank for each device"):
        hvd.DistributedTrainer(net.collect_params(), "sgd")


def test_the_example_learns_the_digits():
    finished = script.run_script(script.hvdrun(2), runpy.run_path, str(EXAMPLE), None, "__main__")
    assert finished.exit_code == 0
    assert float(re.search(r"test accuracy ([\d.]+)% on 2 ranks", finished.output)[1]) > 93
