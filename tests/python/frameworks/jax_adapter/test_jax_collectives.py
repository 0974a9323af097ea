"""The collectives and their transformations, against one process that holds all ranks' arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from numpy.testing import assert_allclose, assert_array_equal

import hvdcpp.jax as hvd
from support.job import on_ranks

# For each collective: its call, its input's rows on each rank, and every rank's result from the two inputs.
CASES = {
    "allreduce": (lambda x: hvd.allreduce(x, prescale_factor=3), (3, 3), lambda a, b: [1.5 * (a + b)] * 2),
    "broadcast": (lambda x: hvd.broadcast(x, 1), (3, 3), lambda a, b: [b, b]),
    "allgather": (hvd.allgather, (3, 3), lambda a, b: [jnp.concatenate([a, b])] * 2),
    "reducescatter": (
        lambda x: hvd.reducescatter(x, postscale_factor=4),
        (3, 3),
        lambda a, b: [2 * (a + b)[:2], 2 * (a + b)[2:]],
    ),
    "alltoall": (
        hvd.alltoall,
        (4, 4),
        lambda a, b: [jnp.concatenate([a[:2], b[:2]]), jnp.concatenate([a[2:], b[2:]])],
    ),
    "uneven-allgather": (hvd.allgather, (1, 3), lambda a, b: [jnp.concatenate([a, b])] * 2),
    "uneven-alltoall": (
        lambda x: hvd.alltoall(x, [[0, 2], [1, 2]][hvd.rank()])[0],
        (3, 3),
        lambda a, b: [b[:1], jnp.concatenate([a[:2], b[1:]])],
    ),
}


def samples(rows, batch=()):
    generator = np.random.default_rng(0)
    return [generator.normal(size=(*batch, count, 2)).astype(np.float32) for count in rows]


def assert_close(actual, expected):
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-4, atol=1e-5, strict=True), actual, expected)


@pytest.mark.parametrize("case", CASES)
@on_ranks
def test_values_and_derivatives_are_those_of_one_process(case):
    collective, rows, model = CASES[case]
    rank = hvd.rank()

    def loss(x):
        return (rank + 1) * jnp.sin(collective(x)).sum()

    def total_loss(xs):
        return sum((r + 1) * jnp.sin(result).sum() for r, result in enumerate(model(*xs)))

    def own(x, batch):
        return (
            jax.jvp(collective, (x,), (x * x,)),
            jax.grad(loss)(x),
            jax.grad(
                lambda x: (jax.grad(jax.checkpoint(loss) if "uneven" not in case else loss)(x) ** 2).sum()
            )(x),
            # Each rank maps another axis.
            jax.vmap(jax.grad(loss), in_axes=rank)(jnp.moveaxis(batch, 0, rank)),
        )

    @jax.jit
    def whole(xs, batches):
        return (
            (model(*xs)[rank], model(*(x * x for x in xs))[rank]),
            jax.grad(total_loss)(xs)[rank],
            jax.grad(lambda xs: sum((each**2).sum() for each in jax.grad(total_loss)(xs)))(xs)[rank],
            jax.vmap(jax.grad(total_loss))(batches)[rank],
        )

    xs, batches = samples(rows), samples(rows, [5])
    run = own if "uneven" in case else jax.jit(own)
    expected = whole(xs, batches)
    assert_close(run(xs[rank], batches[rank]), expected)
    assert_close(collective(xs[rank]), expected[0][0])


@pytest.mark.every_backend
@on_ranks
def test_pytrees_of_every_dtype_travel_as_one():
    dtypes = [
        "int8",
        "int16",
        "int32",
        "uint8",
        "uint16",
        "uint32",
        "float16",
        "bfloat16",
        "float32",
        "complex64",
    ]

    def tree(values):
        return {"none": None, "empty": np.zeros((0, 2), np.float32)} | {
            dtype: np.array(values, jnp.dtype(dtype)) for dtype in dtypes
        }

    @jax.jit
    def everything(x):
        return {
            "allreduce": hvd.allreduce(x, op=hvd.Sum),
            "broadcast": hvd.broadcast(x, 1),
            "allgather": hvd.allgather(x),
            "reducescatter": hvd.reducescatter(x, op=hvd.Sum),
            "alltoall": hvd.alltoall(x),
        }

    rank = hvd.rank()
    expected = {
        "allreduce": tree([4, 6]),
        "broadcast": tree([3, 4]),
        "allgather": tree([1, 2, 3, 4]),
        "reducescatter": tree([4 + 2 * rank]),
        "alltoall": tree([1 + rank, 3 + rank]),
    }
    results = everything(tree([1 + 2 * rank, 2 + 2 * rank]))
    jax.tree.map(functools.partial(assert_array_equal, strict=True), results, expected)


@on_ranks
def test_numbers_booleans_keys_and_nothing():
    rank = hvd.rank()
    assert hvd.allreduce({"loss": float(rank)}) == {"loss": 0.5}
    assert hvd.allreduce(rank, op=hvd.Max) == 1
    assert hvd.allgather(rank == 1).tolist() == [False, True]
    assert hvd.broadcast(jax.random.key(rank), 1) == jax.random.key(1)
    assert hvd.allgather(jax.random.key(rank))[1] == jax.random.key(1)
    assert hvd.alltoall(np.arange(3), [rank, 2])[1].tolist() == [[0, 1], [2, 2]][rank]
    for collective in (hvd.allreduce, hvd.broadcast, hvd.allgather, hvd.reducescatter, hvd.alltoall):
        assert collective({"a": None}) == {"a": None}
    with jax.disable_jit():
        assert hvd.allreduce(float(rank)) == 0.5


@on_ranks
def test_integers_beside_floats_have_no_gradient():
    def loss(tree):
        gathered = hvd.allgather(tree)
        return (gathered["weight"] * gathered["count"]).sum()

    gradient = jax.jit(jax.grad(loss, allow_int=True))({"weight": 1.0, "count": 3 + hvd.rank()})
    reduced = hvd.allreduce(gradient)
    assert reduced["weight"] == 7
    assert reduced["count"].dtype == jax.dtypes.float0


@pytest.mark.parametrize(
    ("form", "rounded"), [("fp16", 1 + 2**-8), ("bf16", 1), ("int8", np.float32(1.0038))]
)
@on_ranks
def test_compression(form, rounded):
    tree = [np.full(4, 1.0038, np.float32), 1001]
    floats, integer = jax.jit(lambda x: hvd.allreduce(x, compression=getattr(hvd.Compression, form)))(tree)
    assert (floats.dtype, floats.tolist(), integer) == (np.float32, [rounded] * 4, 1001)


@on_ranks
def test_control_flow():
    @jax.jit
    def run(x):
        _, running = jax.lax.scan(lambda c, s: (hvd.allreduce(c + s, op=hvd.Sum),) * 2, x, jnp.arange(3.0))
        chosen = jax.lax.cond(x > 0, lambda: hvd.broadcast(x, 1), lambda: hvd.broadcast(-x, 1))
        # The ranks stop together, when the largest value is large enough.
        last = jax.lax.while_loop(lambda v: hvd.allreduce(v, op=hvd.Max) < 5, lambda v: v + 1, x)
        return running, chosen, last

    running, chosen, last = run(float(hvd.rank()))
    assert (running.tolist(), chosen, last) == ([1, 4, 12], 1, 4 + hvd.rank())


@on_ranks
def test_the_gradient_of_a_scan():
    def recurrence(weight, mean):
        return jax.lax.scan(lambda c, _: (jnp.sin(mean(c * weight)), None), jnp.ones_like(weight), length=3)[
            0
        ]

    weights = np.array([0.5, 1.5], np.float32)
    expected = jax.jit(jax.grad(lambda w: recurrence(w, lambda x: jnp.full(2, x.mean())).sum()))(weights)
    gradient = jax.grad(lambda w: recurrence(w, hvd.allreduce))(weights[hvd.rank()])
    assert_close(gradient, expected[hvd.rank()])


@on_ranks
def test_a_donated_buffer_and_one_that_is_kept():
    def twice(x):
        return hvd.allreduce([x, x], op=hvd.Sum)[1] + x

    kept = jnp.full(100_000, 1.0 + hvd.rank())
    for result in (jax.jit(twice)(kept), jax.jit(twice, donate_argnums=0)(kept + 0)):
        assert_array_equal(result, 4 + hvd.rank())
    assert_array_equal(kept, 1 + hvd.rank())


@on_ranks
def test_process_sets():
    alone = [hvd.add_process_set([rank]) for rank in range(2)]
    own, other = alone[hvd.rank()], alone[1 - hvd.rank()]
    run = jax.jit(lambda x: hvd.allreduce(hvd.allgather(x, process_set=own), op=hvd.Sum))
    assert run(1.0 + hvd.rank()).tolist() == [3]
    with pytest.raises(ValueError, match="is not part of"):
        hvd.allreduce(1.0, process_set=other)


@on_ranks
def test_programs_after_a_change_of_size():
    rank = hvd.rank()
    gather = jax.jit(lambda x: hvd.allgather(x) * hvd.size())
    compiled_gather, compiled_mean = gather.lower(1.0).compile(), jax.jit(hvd.allreduce).lower(1.0).compile()
    assert gather(1.0 * rank).tolist() == [0, 2]
    hvd.shutdown()
    hvd.init(comm=[rank])
    assert (gather(1.0 * rank).tolist(), compiled_mean(1.0 * rank)) == ([rank], rank)
    with pytest.raises(ValueError, match=r"compiled for the ranks \[0, 1\]"):
        compiled_gather(1.0)
    hvd.shutdown()
    hvd.init()


@on_ranks
def test_a_program_does_not_run_as_another_rank():
    # Only the root gets a gradient. Each rank loads the program of the other.
    compiled = jax.jit(jax.grad(hvd.broadcast)).lower(1.0).compile()
    payload, *trees = serialize(compiled)
    with pytest.raises(ValueError, match=f"compiled for rank {1 - hvd.rank()}"):
        deserialize_and_load(hvd.allgather_object(payload)[1 - hvd.rank()], *trees)(1.0)


@on_ranks
def test_custom_derivatives_and_differentiated_branches():
    @jax.custom_vjp
    def shared(x):
        return x

    shared.defvjp(lambda x: (x, None), lambda _, gradient: (hvd.allreduce(gradient),))

    def loss(x):
        scaled = shared(x) * (1 + 2 * hvd.rank())
        return jax.lax.cond(x > 0, lambda: hvd.allreduce(scaled, op=hvd.Sum), lambda: scaled)

    gradient = jax.jit(jax.grad(loss))
    assert (gradient(1.0), gradient(-1.0)) == (4, 2)
