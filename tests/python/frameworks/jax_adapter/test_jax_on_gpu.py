"""tools/test-gpu runs this first, to show that the other tests use the GPU. Elsewhere it runs on the CPU."""

import jax
import jax.numpy as jnp

import hvdcpp.jax as hvd
from support.devices import KIND
from support.job import on_ranks, with_log


@on_ranks
def test_a_result_stays_on_the_device_and_follows_a_long_computation():
    @jax.jit
    def program(x):
        counted = jax.lax.fori_loop(0, 1000, lambda _, x: jnp.round(x + jnp.cos(x) ** 2 / 4 + 1), x)
        return 2 * hvd.allreduce(counted, op=hvd.Sum)

    result, log = with_log(lambda: program(jnp.full(1000, hvd.rank(), jnp.float32)).block_until_ready())
    assert [device.platform for device in result.devices()] == ["gpu" if KIND == "cuda" else "cpu"]
    assert set(result.tolist()) == {2 * (1000 + 1001)}
    assert "through host memory" not in log
