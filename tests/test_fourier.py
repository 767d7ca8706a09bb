"""Fourier transforms of split dimensions, against one device."""

import math
import random

import pytest
from annotated import MESHES, collectives, one_op, random_spec, tensor

import shardpass

KINDS = ["FFT", "IFFT", "RFFT", "IRFFT"]
SPLIT_ROWS = '#sdy.sharding_per_value<[<@mesh, [{}, {"a"}, {}]>]>'


def transform(mesh, kind, shape, rank, before, after):
    """`shape` is that of the real side, and the last `rank` dimensions are transformed."""
    full, half = tensor(shape, "complex<f32>"), tensor((*shape[:-1], shape[-1] // 2 + 1), "complex<f32>")
    source, result = {"RFFT": (tensor(shape), half), "IRFFT": (half, tensor(shape))}.get(kind, (full, full))
    lengths = ", ".join(map(str, shape[-rank:]))
    attributes = f"fft_type = #stablehlo<fft_type {kind}>, fft_length = array<i64: {lengths}>"
    return one_op(mesh, "stablehlo.fft", [(source, before)], [(result, after)], attributes)


@pytest.mark.parametrize("seed", range(16))
def test_any_layouts(seed):
    rng = random.Random(seed)
    mesh, shape = rng.choice(MESHES), [rng.randint(9, 20) for _ in range(rng.randint(2, 4))]
    specs = [random_spec(rng, mesh, len(shape)) for _ in range(2)]
    shardpass.verify(transform(mesh, KINDS[seed % 4], shape, min(len(shape), rng.randint(2, 3)), *specs))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("mesh", "before", "exchanges"), [((8,), "a,,", 1), ((2, 4), "a,b,", 2)])
def test_slabs_and_pencils_stay_transposed(kind, mesh, before, exchanges):
    result = shardpass.partition(transform(mesh, kind, (32, 32, 62), 3, before, None))
    assert set(collectives(result)) == {"all_to_all"}
    # Real pencils take one more, to leave the last dimension whole.
    assert len(collectives(result)) <= exchanges + ("R" in kind and len(mesh) > 1)
    assert result.costs.peak_memory <= 4 * 32 * 32 * 64


def test_batch_dimensions_are_free():
    assert collectives(shardpass.partition(transform((2, 4), "RFFT", (5, 7, 8, 8), 2, "a,b,,", "a,b,,"))) == []


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("mesh", "size"), [((2, 4), 4096), ((3, 3), 9 * 455)])
def test_a_lone_dimension_takes_four_steps(kind, mesh, size):
    source = transform(mesh, kind, (size,), 1, "ab", "ab")
    result = shardpass.partition(source)
    assert "all_gather" not in collectives(result)
    assert result.costs.bytes <= 3.3 * 8 * size / math.prod(mesh)
    shardpass.verify(source, result)


def test_a_transform_that_is_then_gathered_runs_on_the_cpu():
    source = transform((4,), "FFT", (8, 8, 12), 1, ",a,", ",,")
    result = shardpass.partition(source.replace("fft_type =", "sdy.sharding = " + SPLIT_ROWS + ", fft_type ="))
    assert str(result).index("stablehlo.fft") < str(result).index("stablehlo.all_gather")
    shardpass.verify(source, result)
