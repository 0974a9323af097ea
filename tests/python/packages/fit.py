"""Trains a linear model on two ranks, to test an installed package. It needs only NumPy."""

import numpy as np

import hvdcpp.numpy as hvd

hvd.init()
assert hvd.size() == 2
# Each rank's data shows only one of the two weights, so a rank that trains alone cannot find both.
inputs = np.zeros((100, 2))
inputs[:, hvd.rank()] = np.random.default_rng(hvd.rank()).normal(size=100)
targets = inputs @ [2.0, 3.0]

weights = hvd.broadcast(np.full(2, float(hvd.rank())), root_rank=0)
for _ in range(100):
    weights -= 0.5 * hvd.allreduce(inputs.T @ (inputs @ weights - targets) / len(inputs))
np.testing.assert_allclose(weights, [2, 3])

# This is large enough for oneTBB to share out, where a rank has several cores.
large = np.arange(1 << 20, dtype=np.float32)
np.testing.assert_array_equal(hvd.allreduce(large, op=hvd.Sum), 2 * large)
print(f"trained: {weights.round(3).tolist()}")
