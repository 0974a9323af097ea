"""Races DistributedGradientTape against MultiWorkerMirroredStrategy, each in a tf.function."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

import hvdcpp.tensorflow as hvd
from hvdcpp._bench import report, sizes
from hvdcpp._bench.graphs import engines
from hvdcpp._bench.graphs.models import Operations, Task
from hvdcpp._bench.together import OURS

_PEER = "MWMS"
# The strategy's forms, with their `bytes_per_pack`. By default it joins all gradients into one pack.
_PACK_BYTES = {_PEER: 0, "MWMS 1 MiB packs": 1 << 20}

_OPERATIONS = Operations(
    einsum=tf.einsum,
    reshape=tf.reshape,
    unstack=tf.unstack,
    mean=tf.reduce_mean,
    rsqrt=tf.math.rsqrt,
    tanh=tf.tanh,
    gelu=tf.nn.gelu,
    softmax=tf.nn.softmax,
    look_up=tf.gather,
    cross_entropy=lambda logits, labels: tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits),
)

# Applies gradients. These use TensorFlow's fused kernels, so that no version of Keras is part of the race.
_Update = Callable[[Sequence[Any]], None]


def _zeros_like(weights: Sequence[Any]) -> list[Any]:
    return [tf.Variable(tf.zeros(weight.shape)) for weight in weights]


def _sgd(weights: Sequence[Any]) -> _Update:
    momenta = _zeros_like(weights)
    apply = partial(tf.raw_ops.ResourceApplyMomentum, lr=sizes.SGD_RATE, momentum=sizes.MOMENTUM)

    def update(gradients: Sequence[Any]) -> None:
        for weight, momentum, gradient in zip(weights, momenta, gradients):
            apply(var=weight.handle, accum=momentum.handle, grad=gradient)

    return update


def _adamw(weights: Sequence[Any]) -> _Update:
    means, squares, count = _zeros_like(weights), _zeros_like(weights), tf.Variable(0.0)
    beta1, beta2 = 0.9, 0.999
    apply = partial(tf.raw_ops.ResourceApplyAdam, lr=sizes.ADAMW_RATE, beta1=beta1, beta2=beta2, epsilon=1e-8)

    def update(gradients: Sequence[Any]) -> None:
        steps = count.assign_add(1.0)
        powers = {"beta1_power": beta1**steps, "beta2_power": beta2**steps}
        for weight, mean, square, gradient in zip(weights, means, squares, gradients):
            weight.assign_sub(sizes.ADAMW_RATE * sizes.WEIGHT_DECAY * weight)
            apply(var=weight.handle, m=mean.handle, v=square.handle, grad=gradient, **powers)

    return update


def _make_engine(strategy: Any, engine: str, task: Task) -> engines.Engine:
    # Plain variables spare the strategy a broadcast, and its step is the same as on mirrored ones.
    weights = [tf.Variable(weight) for weight in task.weights]
    update = (_adamw if task.uses_adamw else _sgd)(weights)
    is_peer = engine in _PACK_BYTES

    def step(batch: Any) -> None:
        with tf.GradientTape() as tape:
            loss = task.loss(_OPERATIONS, weights, batch)
            if is_peer:
                # As TensorFlow's guide does. A sum then gives the mean, with no pass to divide it.
                loss /= strategy.num_replicas_in_sync
        if engine == OURS:
            tape = hvd.DistributedGradientTape(tape, sparse_as_dense=True)
        # The embedding's gradient is made dense, as it is in torch and JAX.
        gradients = [tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, weights)]
        if is_peer:
            packs = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=_PACK_BYTES[engine])
            gradients = tf.distribute.get_replica_context().all_reduce("SUM", gradients, packs)
        update(gradients)

    traced = tf.function((lambda batch: strategy.run(step, (batch,))) if is_peer else step, autograph=False)
    return engines.Engine(
        partial(traced, tf.constant(task.batch)), lambda: [each.numpy() for each in weights]
    )


def _start_strategy() -> Any:
    with engines.starting("MultiWorkerMirroredStrategy") as addresses:
        cluster = tf.train.ClusterSpec({"worker": addresses})
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            cluster, task_type="worker", task_id=hvd.rank(), num_accelerators={"GPU": 0}, rpc_layer="grpc"
        )
        return tf.distribute.MultiWorkerMirroredStrategy(resolver)


def run(options: Namespace) -> None:
    threads = engines.threads()
    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    make_engine = partial(_make_engine, _start_strategy())
    peer = {_PEER: f"(MultiWorkerMirroredStrategy) of tensorflow {tf.__version__}"}
    context = report.introduce(options, "tensorflow", tf.__version__, threads, peer, {})
    report.train(
        options, context, _PEER, lambda name: engines.race(name, options, [*_PACK_BYTES], make_engine)
    )
