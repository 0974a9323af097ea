"""tools/test-gpu runs this first, to show that the other tests use the GPU. Elsewhere it runs on the CPU."""

import tensorflow as tf

import hvdcpp.tensorflow as hvd
from support.devices import KIND
from support.job import on_ranks, with_log


@on_ranks
def test_a_result_stays_on_the_device():
    program = tf.function(lambda x: 2 * hvd.allreduce(x + 1, op=hvd.Sum), autograph=False)
    result, log = with_log(lambda: program(tf.fill([1000], float(hvd.rank()))))
    assert tf.DeviceSpec.from_string(result.device).device_type == ("GPU" if KIND == "cuda" else "CPU")
    assert set(result.numpy()) == {2 * (1 + 2)}
    assert "CUDA tensors travel through host memory" not in log
