"""NaNs, infinities, signed zeros, denormals and bad conditioning give one device's results, on XLA's CPU back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from annotated import collectives, module, tensor
from jax import lax
from traced import lowered, sharded

import shardpass
from shardpass.verification.clients import Executable, load_lapack
from shardpass.verification.placement import Placement
from shardpass.verification.samples import Round, Sampler

ROWS, COLUMNS, WHOLE = ["x", ""], ["", "x"], ["", ""]
BACK_ENDS = {
    "any": "",
    "floats only": 'collective_types = ["f32"]',
    "all_reduce only": 'collectives = ["all_reduce"]',
    "all_reduce of floats": 'collectives = ["all_reduce"]\ncollective_types = ["f32"]',
    "no i64": 'index_types = ["i32"]',
    "sums only": 'reductions = ["add"]',
}


@pytest.fixture(params=BACK_ENDS)
def target(request, tmp_path):
    (path := tmp_path / "target.toml").write_text(f"version = 1\n[backend]\n{BACK_ENDS[request.param]}\n")
    return path


def random(*shape, dtype="float32"):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def changed(array, index, value):
    array[index] = value
    return array


def run(partitioned, arrays, shape):
    """The only result, as the last device of each tile has it."""
    load_lapack()
    devices, sampler = partitioned.num_partitions, Sampler([0], Round(), ())
    placements = [
        Placement.of(each, array.shape, devices) for each, array in zip(partitioned.argument_shardings, arrays)
    ]
    executable = Executable(partitioned.module, 1, devices, partition=False)
    (tiles,) = executable.run([each.cut(array, sampler) for each, array in zip(placements, arrays)])
    return Placement.of(partitioned.result_shardings[0], shape, devices).assemble(tiles)


def both(function, *given, out=None, **options):
    """One device's result, that of four, and the partitioned program. Each array comes with its spec."""
    arrays = [np.asarray(array) for array, _ in given]
    wide = any(array.dtype in ("float64", "complex128") for array in arrays)
    with jax.enable_x64(wide):
        expected = np.asarray(jax.jit(function)(*arrays))
    text = lowered(function, *((array.shape, array.dtype) for array in arrays), x64=wide)
    text = text.replace("complex<f32>", "c64")  # `sharded` reads only simple types
    specs = [*(spec for _, spec in given), out or [""] * expected.ndim]
    partitioned = shardpass.partition(sharded(text, {"x": 4}, specs).replace("c64", "complex<f32>"), **options)
    return expected, run(partitioned, arrays, expected.shape), partitioned


def assert_close(function, *given, tolerance=1e-4, **options):
    expected, actual, partitioned = both(function, *given, **options)
    expected, actual = expected.astype("float64"), actual.astype("float64")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected[np.isfinite(expected)]).max())
    return partitioned


def assert_same_bits(function, *given, **options):
    expected, actual, partitioned = both(function, *given, **options)
    assert actual.tobytes() == expected.tobytes()
    return partitioned


# Data that only moves


def awkward(*shape, dtype="float32"):
    """Half of the elements are -0.0 or denormal."""
    array = random(*shape, dtype=dtype)
    tiny = jnp.finfo(dtype).smallest_subnormal
    array.flat[::4], array.flat[1::4] = -0.0, tiny
    return -array.conj() if array.dtype.kind == "c" else array


ROW = (np.int32(17), [])
IDS = (np.int32([3, 17, 40, 63]), [""])
MOVES = {
    "a row": (lambda t, i: t[i], ROW),
    "some rows": (lambda t, i: lax.dynamic_slice_in_dim(t, i, 3), ROW),
    "a gather": (lambda t, i: t[i], IDS),
    "a fixed slice": (lambda t, _: t[14:18], ROW),
    "a gather, rearranged": (lambda t, i: jnp.pad(t[i].T[::8], 1)[::-1], IDS),
    "a choice of rows": (lambda t, i: jnp.where(i[:, None] > 9, t[i], t[i + 1]), IDS),
    "rows stacked by a loop": (lambda t, i: lax.map(lambda k: t[k], i), IDS),
}


@pytest.mark.parametrize("name", MOVES)
def test_moved_rows_keep_their_bits_and_are_not_gathered(name):
    function, index = MOVES[name]
    table = awkward(64, 32)
    assert assert_same_bits(function, (table, ROWS), index).costs.bytes < table.nbytes / 4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "complex64", "float8_e4m3fn"])
@pytest.mark.parametrize("out", [WHOLE, COLUMNS])
def test_rows_of_any_type_keep_their_bits(dtype, out):
    assert_same_bits(lambda t, i: t[i], (awkward(62, 7, dtype=jnp.dtype(dtype)), ROWS), IDS, out=out)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rows_keep_their_bits_on_any_back_end(dtype, target):
    assert_same_bits(lambda t, i: t[i], (awkward(64, 8, dtype=dtype), ROWS), IDS, target=target)


def test_rows_can_be_packed_into_wider_integers():
    table = awkward(64, 8, 2, dtype="float16")
    assert_same_bits(lambda t, i: lax.bitcast_convert_type(t[i], "int32"), (table, ["x", "", ""]), IDS)


def test_a_gather_of_tiles_keeps_its_bits_on_any_back_end(target):
    assert_same_bits(lambda t: t, (awkward(8, 8), ROWS), target=target)


@pytest.mark.parametrize("scaled", [jnp.negative, lambda rows: rows * 0.5], ids=["negated", "halved"])
def test_the_sign_of_a_scaled_zero_is_kept(scaled):
    table = changed(changed(random(64, 32), np.s_[:, ::2], 0.0), np.s_[:, ::4], -0.0)
    assert_same_bits(lambda t, i: scaled(jnp.concatenate([t[i], t[i + 1]]))[::2, :3], (table, ROWS), IDS)


@pytest.mark.parametrize(
    "joined",
    [
        lambda product, data: jnp.concatenate([product, data])[::2, ::8],
        lambda product, data: jnp.where(jnp.arange(32) % 3 == 0, product, data)[:, :4],
        lambda product, data: lax.dynamic_update_slice(data, product[:2], (product.shape[0] // 2, 0))[:, :4],
    ],
    ids=["concatenate", "select", "update"],
)
def test_data_beside_a_pending_sum_keeps_its_bits(joined):
    x, w = np.ones((8, 256), "float32"), np.ones((256, 32), "float32")
    assert_same_bits(lambda x, w, data: joined(x @ w, data), (x, COLUMNS), (w, ROWS), (awkward(8, 32), WHOLE))


def test_an_update_of_some_rows_leaves_the_others_their_bits():
    assert_same_bits(lambda t, u: t.at[8:40].add(u), (awkward(64, 8), ROWS), (np.ones((32, 8), "f"), ROWS), out=ROWS)


def test_an_argument_on_one_device_keeps_its_bits():
    type, data = tensor((4, 8)), awkward(4, 8)
    text = f"""module attributes {{mhlo.num_partitions = 4 : i32}} {{
      func.func @main(%a: {type} {{mhlo.sharding = "{{maximal device=2}}"}}) -> {type} {{ return %a : {type} }} }}"""
    assert run(shardpass.partition(text), [data], data.shape).tobytes() == data.tobytes()


# Maxima and minima


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize("reduce", [jnp.max, jnp.min])
@pytest.mark.parametrize("out", [[""], ["x"]])
def test_an_extremum_keeps_nan_from_any_device(reduce, dtype, out):
    x = random(16, 8, dtype=jnp.dtype(dtype))
    for column, value in enumerate([np.nan, -np.nan, np.nan, -np.nan, np.inf, -np.inf]):
        x[4 * column % 16 + 1, column] = value
    assert "all_gather" not in collectives(assert_close(lambda x: reduce(x, 0), (x, ROWS), out=out, tolerance=0))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_extremum_keeps_nan_on_any_back_end(dtype, target):
    x = changed(changed(random(16, 8, dtype=dtype), (9, 3), np.nan), (2, 5), np.nan)
    assert_close(lambda x: x.max(0) + x.min(0)[::-1], (x, ROWS), target=target, tolerance=0)


def test_scattered_minima_keep_nan():
    updates, places = changed(random(256, 2), (77, 1), np.nan), np.arange(256, dtype="int32") % 3
    assert_close(lambda u, i: jnp.zeros((3, 2)).at[i].min(u), (updates, ROWS), (places, ["x"]))


def test_floats_are_compared_as_floats_where_that_is_right(tmp_path):
    (path := tmp_path / "t.toml").write_text("version = 1\nbackend.extrema_keep_nan = true")
    text = sharded(lowered(lambda x: x.max(0), (16, 8), x64=False), {"x": 4}, [ROWS, [""]])
    for options, has_keys in [({}, True), ({"target": path}, False), ({"assume_finite": True}, False)]:
        assert ("xi32>" in str(shardpass.partition(text, **options))) == has_keys


# Pending sums


def cancelling(dtype, size):
    """Two matrices whose product is 1 everywhere, while its terms on four devices are of this size."""
    x = np.zeros((8, 64), dtype)
    x[:, 0], x[:, 16], x[:, 32] = size, -size, 1
    return (x, COLUMNS), (np.ones((64, 128), dtype), ROWS)


NARROW = (np.full((128, 1), 1 / 128, "float16"), WHOLE)


@pytest.mark.parametrize(
    "scaled",
    [
        lambda y, s, v: (y * s).mean(1),
        lambda y, s, v: (y * 512).mean(1),
        lambda y, s, v: (y / (1 / s)).mean(1),
        lambda y, s, v: y @ (v * s),
        lambda y, s, v: lax.conv(y[:, None], (v * s).T[None], (1,), "VALID")[:, 0],
    ],
    ids=["factor", "constant", "quotient", "product", "convolution"],
)
def test_no_term_overflows_where_the_sum_does_not(scaled):
    given = (*cancelling("float16", 512), (np.float16(512), []), NARROW)
    assert_close(lambda x, w, s, v: scaled(x @ w, s, v), *given)


def test_an_overflow_of_the_sum_alone_is_seen():
    x, w = np.full((8, 64), 2000, "float16"), np.ones((64, 128), "float16")
    _, actual, _ = both(lambda x, w: (x @ w / 64).sum(1, dtype="float32"), (x, COLUMNS), (w, ROWS))
    assert np.isinf(actual).all()


@pytest.mark.parametrize("combined", [jnp.multiply, lambda rows, w: rows / (1 / w)], ids=["product", "quotient"])
def test_devices_without_a_row_add_no_nan(combined):
    table, weights = abs(random(64, 32)) + 1, changed(np.ones(32, "float32"), 5, np.inf)
    assert_close(lambda t, i, w: 1 / combined(t[i], w).sum(1) + 1, (table, ROWS), IDS, (weights, [""]))


def test_rows_of_other_owners_meet_no_infinity():
    table, places = abs(random(16, 64, 8)) + 1, np.arange(12, dtype="int32").reshape(3, 4)
    weights = changed(np.ones((3, 4), "float32"), (1, 2), np.inf)

    def pooled(t, i, w):
        return 1 / jnp.einsum("bp,bptd->bd", w, jnp.tanh(t[i]).sum(2, keepdims=True))

    partitioned = assert_close(pooled, (table, ["x", "", ""]), (places, WHOLE), (weights, WHOLE))
    assert partitioned.costs.bytes < 12 * 64 * 8


@pytest.mark.parametrize(
    ("scaled", "options", "passes"),
    [
        (lambda y, s: y * 0.125, {}, True),
        (lambda y, s: -y / 3, {}, True),
        (lambda y, s: y * (s > 0), {}, True),
        (lambda y, s: y * 8, {}, False),
        (lambda y, s: y * 1e-30, {}, False),
        (lambda y, s: y * s, {}, False),
        (lambda y, s: y * s, {"assume_finite": True}, True),
    ],
)
def test_a_sum_stays_pending_through_what_is_safe(scaled, options, passes):
    given = (random(8, 64), COLUMNS), (random(64, 32), ROWS), (np.float32(3), [])
    partitioned = assert_close(lambda x, w, s: scaled(x @ w, s).sum(1), *given, **options)
    assert (partitioned.costs.bytes == 1.5 * 8 * 4) == passes


# Zeros and products


def test_a_zero_of_a_constant_meets_an_infinity():
    band = np.eye(32, dtype="float32") + np.eye(32, k=1, dtype="float32")
    x = changed(random(32, 4), (20, 1), np.inf)
    exact = assert_close(lambda x: band @ x, (x, ROWS), out=ROWS)
    _, _, skipping = both(lambda x: band @ x, (x, ROWS), out=ROWS, assume_finite=True)
    assert skipping.costs.bytes == 4 * 4 < exact.costs.bytes


GROWTH = np.repeat(np.float32([1e4, 1e-6, 1e2, 1e3]), 8)[:, None] * np.ones(4, "float32")


def test_a_loop_keeps_the_order_of_its_product():
    assert_close(lambda x: lax.scan(lambda so_far, row: (so_far * row, None), jnp.ones(4), x)[0], (GROWTH, ROWS))


def test_a_cumulative_product_keeps_its_order():
    growth = GROWTH[::2] ** 2
    _, actual, _ = both(lambda x: jnp.cumprod(x, 0), (growth, ROWS), out=ROWS)
    np.testing.assert_allclose(actual, np.cumprod(growth, 0), rtol=1e-5)


INVERSE = "%y0 = stablehlo.fft %x0, type = IRFFT, length = [4096] : (tensor<2049xcomplex<f32>>) -> tensor<4096xf32>"


def test_an_inverse_real_transform_ignores_the_imaginary_part_of_the_mean():
    spectrum = changed(np.fft.rfft(random(4096)).astype("complex64"), 0, complex(1, np.nan))
    text = module((16,), [(tensor((2049,), "complex<f32>"), "a")], [(tensor((4096,)), "a")], INVERSE)
    partitioned = shardpass.partition(text)
    assert "all_to_all" in collectives(partitioned)
    np.testing.assert_allclose(run(partitioned, [spectrum], (4096,)), jnp.fft.irfft(spectrum), atol=1e-4)


# Factorisations


def kernel(size, jitter):
    """The covariance of a smooth Gaussian process, which is barely positive definite."""
    t = np.linspace(0, 1, size)
    return (np.exp(-50 * (t[:, None] - t) ** 2) + jitter * np.eye(size)).astype("float32")


def residual(matrix, solution, sides):
    """The backward error, element by element."""
    matrix, solution = matrix.astype("float64"), solution.astype("float64")
    return (abs(matrix @ solution - sides) / (abs(matrix) @ abs(solution))).max()


@pytest.mark.parametrize("spec", [ROWS, COLUMNS])
def test_lapacks_cholesky_is_as_stable_in_blocks(spec):
    matrix = kernel(250, 1e-5)
    whole, blocked, partitioned = both(
        lambda a: lax.linalg.cholesky(a, symmetrize_input=False), (matrix, spec), out=spec
    )
    assert "all_gather" not in collectives(partitioned) and "stablehlo.triangular_solve" not in str(partitioned)
    errors = [abs(factor.astype("float64") @ factor.T - matrix).max() for factor in (whole, blocked)]
    assert errors[1] < 2 * errors[0]


@pytest.mark.parametrize("spec", ["a,", ",a"])
def test_stablehlos_cholesky_is_stable_in_blocks(spec):
    matrix, type = kernel(128, 1e-5), tensor((128, 128))
    text = module((4,), [(type, spec)], [(type, spec)], f"%y0 = stablehlo.cholesky %x0, lower = true : {type}")
    partitioned = shardpass.partition(text)
    factor = np.tril(run(partitioned, [matrix], matrix.shape)).astype("float64")
    assert "all_gather" not in collectives(partitioned)
    assert abs(factor @ factor.T - matrix).max() < 1e-6


@pytest.mark.parametrize("spec", [ROWS, COLUMNS])
def test_a_solve_is_as_stable_in_blocks(spec):
    factor = np.linalg.cholesky(kernel(250, 1e-5).astype("float64")).astype("float32")
    sides = factor @ random(250, 2)
    whole, blocked, partitioned = both(solve_lower, (factor, spec), (sides, ROWS), out=ROWS)
    assert partitioned.costs.bytes < factor.nbytes / 10
    assert residual(factor, blocked, sides) < 2 * residual(factor, whole, sides)


def solve_lower(matrix, sides, unit=False):
    return lax.linalg.triangular_solve(matrix, sides, left_side=True, lower=True, unit_diagonal=unit)


@pytest.mark.parametrize("spec", [ROWS, COLUMNS])
def test_a_nan_in_a_solve_reaches_no_earlier_row(spec):
    factor = np.linalg.cholesky(kernel(64, 1.0))
    assert_close(solve_lower, (factor, spec), (changed(random(64, 1), 27, np.nan), ROWS), out=ROWS)


@pytest.mark.parametrize("spec", [ROWS, COLUMNS])
def test_a_unit_diagonal_is_never_read(spec):
    factor = np.where(np.tri(64, k=-1, dtype=bool), random(64, 64) / 16, np.float32("nan"))
    assert_close(lambda a, b: solve_lower(a, b, unit=True), (factor, spec), (random(64, 1), ROWS), out=ROWS)
