import importlib

import pytest
import tensorflow as tf

import hvdcpp.tensorflow as hvd
from hvdcpp.tensorflow import _xla
from support.job import on_ranks
from support.tensorflow_modes import evaluate, in_every_mode, in_tf2_modes, traced, without_xla


def start_again():
    hvd.shutdown()
    hvd.init()


@in_every_mode
@on_ranks
def test_a_mismatch_is_named_and_the_job_goes_on(mode):
    rank = hvd.rank()
    for subject, call in {
        "shape": lambda: hvd.allreduce(tf.ones([1 + rank]), name="loss"),
        "dtype": lambda: hvd.allgather(tf.ones([1], [tf.int32, tf.float32][rank]), name="loss"),
        "root": lambda: hvd.broadcast(1.0, rank, name="loss"),
    }.items():
        with pytest.raises(
            tf.errors.FailedPreconditionError, match=f"loss': ranks disagree on the {subject}"
        ):
            evaluate(mode, call)
    assert evaluate(mode, lambda: hvd.allreduce(float(rank))) == 0.5


@without_xla
@on_ranks
def test_arguments_that_the_kernel_refuses(mode):
    for words, call in {
        "3 rows do not divide": lambda: hvd.alltoall(tf.ones([3])),
        "sum to at most": lambda: hvd.alltoall(tf.ones([3]), [2, 2]),
        "splits must be a vector": lambda: hvd.alltoall(tf.ones([2]), 1),
        "a scalar has no first dimension": lambda: hvd.reducescatter(1.0),
        "invalid root rank 2": lambda: hvd.broadcast(1.0, 2),
        "no process set has the id 9": lambda: hvd.size_op(9),
    }.items():
        with pytest.raises(tf.errors.InvalidArgumentError, match=words):
            evaluate(mode, call)


@pytest.mark.oldest
@on_ranks
def test_arguments_that_python_refuses():
    x, tape = tf.ones([2]), tf.GradientTape()
    v1 = tf.compat.v1.train.GradientDescentOptimizer(1)
    for words, call in {
        "a tensor of string": lambda: hvd.broadcast("text", 0),
        "name must be a string": lambda: hvd.allreduce(x, name=1),
        "op is 20": lambda: hvd.allreduce(x, op=20),
        "prescale_factor is None": lambda: hvd.allreduce(x, prescale_factor=None),
        "root_rank is 'first'": lambda: hvd.broadcast(x, "first"),
        "whole numbers of rows": lambda: hvd.alltoall(x, [0.5, 1.5]),
        "takes a list of tensors": lambda: hvd.grouped_allreduce(x),
        "is not registered": lambda: hvd.allgather(x, process_set=hvd.ProcessSet([0])),
        "only variables can be overwritten": lambda: hvd.broadcast_variables([x], 0),
        "not one variable": lambda: hvd.broadcast_variables(tf.Variable(x), 0),
        "Pass a tf.GradientTape": lambda: hvd.DistributedGradientTape(x),
        "would reduce twice": lambda: hvd.DistributedGradientTape(hvd.DistributedGradientTape(tape)),
        "only with op=Average": lambda: hvd.DistributedGradientTape(
            tape, op=hvd.Sum, gradient_predivide_factor=2
        ),
        "groups is 0": lambda: hvd.DistributedGradientTape(tape, groups=0),
        "local_layers is 1": lambda: hvd.PartialDistributedGradientTape(tape, local_layers=1),
        "backward_passes_per_step is 0": lambda: hvd.DistributedOptimizer(v1, backward_passes_per_step=0),
        "Pass a list of variables": hvd.elastic.TensorFlowState,
    }.items():
        with pytest.raises(ValueError, match=words):
            call()
    slices = tf.IndexedSlices(x, tf.constant([0, 1]))
    for options in {"op": hvd.Max}, {"prescale_factor": 2}, {"prescale_factor": 2, "postscale_factor": 0.5}:
        with pytest.raises(NotImplementedError, match="sparse_as_dense"):
            hvd.allreduce(slices, **options)
    with pytest.raises(RuntimeError, match="needs a v1 graph"):
        hvd.broadcast_global_variables(0)


@on_ranks
def test_what_xla_cannot_do():
    with pytest.raises(NotImplementedError, match="cannot take splits"):
        evaluate("compiled", lambda: hvd.alltoall(tf.ones([2]), [2, 0]))
    with pytest.raises(NotImplementedError, match="after the compiled function"):
        evaluate("compiled", hvd.join)
    with pytest.raises(tf.errors.FailedPreconditionError, match="the number of rows"):
        evaluate("compiled", lambda: hvd.allgather(tf.ones([1 + hvd.rank()])))


@pytest.mark.oldest
@on_ranks
def test_jit_compile_works_or_says_what_to_install():
    if tf.__version__.startswith("2.16."):
        with pytest.raises(NotImplementedError, match=r"jit_compile=False, or install TensorFlow 2\.19"):
            evaluate("compiled", lambda: hvd.allreduce(1.0))
    else:
        assert _xla.has_ffi()


@in_tf2_modes
@on_ranks
def test_a_function_needs_init_and_outlives_it(mode):
    average = traced(mode, hvd.allreduce)
    own = tf.constant(float(hvd.rank()))
    average(own)
    hvd.shutdown()
    assert int(hvd.process_set_included_op()) == -1
    with pytest.raises(tf.errors.UnknownError, match=r"use hvd\.init\(\)"):
        average(own)
    hvd.init()
    assert float(average(own)) == 0.5


@in_every_mode
@on_ranks
def test_a_rank_that_has_left_is_named(mode):
    if hvd.rank() == 0:
        with pytest.raises(tf.errors.UnknownError, match=r"rank 1.*Horovod has been shut down"):
            evaluate(mode, lambda: hvd.allreduce(1.0))
    start_again()


@on_ranks
def test_a_deadlock_names_both_calls():
    with pytest.raises(tf.errors.UnknownError, match=r"(?s)deadlock.*'first'.*'second'"):
        evaluate("function", lambda: hvd.allreduce(1.0, name=["first", "second"][hvd.rank()]))
    start_again()


def test_the_data_service_says_that_it_is_left_out():
    with pytest.raises(ImportError, match="leaves out Horovod's data service"):
        importlib.import_module("hvdcpp.tensorflow.data.compute_service")
