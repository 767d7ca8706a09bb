"""JAX programs that must give one device's values, with the right shardings, however shardpass is attached."""

import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

PROGRAMS = {}
X = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(8, 12)).astype(np.float32)
around_thread = nullcontext


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def run(checks):
    """For each check None, or how it failed."""
    outcomes = {}
    for name, function in checks.items():
        try:
            outcomes[name] = function()
        except Exception:
            outcomes[name] = traceback.format_exc()
    return outcomes


def mesh_of(ids=((0, 1), (2, 3)), kind=AxisType.Auto):
    return Mesh(np.array(jax.devices())[np.array(ids)], ("x", "y"), axis_types=(kind, kind))


def on(*spec, mesh=None):
    return NamedSharding(mesh or mesh_of(), P(*spec))


def check(array, expected, sharding=None):
    """Looks at each device's buffer: the assembled array would hide a wrong copy."""
    expected = np.asarray(expected)
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    assert sharding is None or array.sharding.is_equivalent_to(sharding, array.ndim), array.sharding
    assert len(array.addressable_shards) > 1
    for shard in array.addressable_shards:
        assert shard.data.shape == array.sharding.shard_shape(array.shape)
        np.testing.assert_allclose(np.asarray(shard.data), expected[shard.index], rtol=1e-4, atol=1e-5, strict=True)


@program
def eager_ops():
    x = jax.device_put(X, on("x", "y"))
    check(2 * jnp.sin(x), 2 * np.sin(X), on("x", "y"))
    check(x.sum(), X.sum(), on())


@program
def jit_without_out_shardings():
    product, flipped = jax.jit(lambda x, w: (x @ w, x.T))(*jax.device_put((X, W), (on("x"), on(None, "y"))))
    check(product, X @ W, on("x", "y"))
    check(flipped, X.T, on(None, "x"))


@program
def jit_with_out_shardings():
    wanted = on("y"), on(), on(("y", "x"))
    x, w = jax.device_put((X, W), (on("x", "y"), on("y")))
    results = jax.jit(lambda x, w: (x @ w, x, x[::-1]), out_shardings=wanted)(x, w)
    for result, expected, sharding in zip(results, (X @ W, X, X[::-1]), wanted):
        check(result, expected, sharding)


@program
def uncommitted_inputs():
    x = jax.device_put(X, on("x", "y"))
    check(jax.jit(lambda x, a, b, c: x * a + b - c)(x, X, jnp.asarray(X), 3.0), X * X + X - 3, on("x", "y"))


@program
def no_arguments_or_no_results():
    check(jax.jit(lambda: jnp.arange(8), out_shardings=on("y"))(), np.arange(8, dtype=np.int32), on("y"))
    assert jax.jit(lambda x: None, keep_unused=True)(jax.device_put(X, on("x"))) is None


@program
def explicit_mesh():
    if not jax.config.jax_use_shardy_partitioner:
        return "skip"
    mesh = mesh_of(kind=AxisType.Explicit)
    with jax.set_mesh(mesh):
        x, w = jax.device_put((X, W), (P("x", "y"), P("y")))
        check(jax.jit(lambda x, w: jnp.dot(x, w, out_sharding=P("x", "y")))(x, w), X @ W, on("x", "y", mesh=mesh))
        pending = jax.jit(lambda x, w: jnp.dot(x, w, out_sharding=P("x", unreduced={"y"})))(x, w)
        check(jax.reshard(pending, P("x")), X @ W, on("x", mesh=mesh))


@program
def transposed_mesh():
    mesh = mesh_of(((0, 2), (1, 3)))
    x, w = jax.device_put((X, W), (on("x", "y", mesh=mesh), on("y", mesh=mesh)))
    check(jax.jit(jnp.dot, out_shardings=on("y", mesh=mesh))(x, w), X @ W, on("y", mesh=mesh))


@program
def subset_of_devices():
    mesh = mesh_of(((3,), (1,)))
    result = jax.jit(lambda x: jnp.roll(x, 3, axis=0))(jax.device_put(X, on("x", mesh=mesh)))
    check(result, np.roll(X, 3, axis=0))
    assert {device.id for device in result.devices()} == {1, 3}


@program
def two_meshes():
    line = NamedSharding(Mesh(np.array(jax.devices()[:4]), ("a",)), P(None, "a"))
    check(jax.jit(jnp.cos, out_shardings=line)(jax.device_put(X, on("y", "x"))), np.cos(X), line)


@program
def shard_map():
    def body(x):
        return jax.lax.ppermute(jax.lax.psum(x, "y"), "x", [(0, 1), (1, 0)]) + jax.lax.axis_index("x")

    mapped = jax.jit(jax.shard_map(body, mesh=mesh_of(), in_specs=P("x", "y"), out_specs=P("x")))
    total = X[:, :4] + X[:, 4:]
    check(mapped(jax.device_put(X, on("x", "y"))), np.concatenate([total[8:], total[:8] + 1]), on("x"))


@program
def scan():
    def sums(x):
        return jax.lax.scan(lambda total, row: (total + row, total + row), jnp.zeros(8), x)

    total, partial = jax.jit(sums)(jax.device_put(X, on(None, "y")))
    check(total, X.sum(axis=0))
    check(partial, X.cumsum(axis=0))


@program
def grad():
    gradient = jax.jit(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()), out_shardings=on(None, "y"))
    result = gradient(*jax.device_put((W, X), (on(None, "y"), on("x"))))
    check(result, X.T @ (1 - np.tanh(X @ W) ** 2), on(None, "y"))


@program
def donation():
    for given in (None, on("x", "y")):
        x = jax.jit(jnp.negative)(jax.device_put(X, on("x", "y")))  # buffers that NumPy does not own
        buffers = [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]
        result = jax.jit(lambda x: x + 1, donate_argnums=0, out_shardings=given)(x)
        assert x.is_deleted()
        assert [shard.data.unsafe_buffer_pointer() for shard in result.addressable_shards] == buffers
        check(result, 1 - X, on("x", "y"))


@program
def random_numbers():
    def draw(key):
        return jax.random.uniform(key, (16, 8))

    key = jax.random.key(7)
    check(jax.jit(draw, out_shardings=on("x", "y"))(key), jax.jit(draw)(key), on("x", "y"))


@program
def eight_threads():
    x = jax.device_put(X, on("x", "y"))

    def compile_one(index):
        with around_thread():
            check(jax.jit(lambda x: (x + index).sum(axis=0))(x), (X + index).sum(axis=0))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(compile_one, range(8)))
