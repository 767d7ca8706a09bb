"""Calls of libraries: their work in the estimate, and their tiles beside those that JAX itself emits."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

import shardpass
from shardpass.rules import registry

H100_PEAK = 990e12
CAUSAL = cudnn.MaskType.CAUSAL


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda capability: capability == "9.0")


def array(*shape, dtype="bfloat16", sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def lowered(function, *arguments, platform="cuda"):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def mesh_of(**axes):
    return jax.sharding.AbstractMesh(tuple(axes.values()), tuple(axes), (jax.sharding.AxisType.Auto,) * len(axes))


def kernels(text):
    """Each of cuDNN's calls, without the names of its values."""
    return [re.sub(r"%[\w#:]+", "", line).strip() for line in str(text).splitlines() if "@__cudnn" in line]


def with_gradients(attend, count=3):
    return lambda *given: jax.value_and_grad(lambda *each: attend(*each).astype("f").sum(), range(count))(*given)


ATTENTIONS = {
    "causal": lambda b, n, k: (functools.partial(cudnn.dot_product_attention, mask_type=CAUSAL), [n, k, k], []),
    "bias": lambda b, n, k: (cudnn.dot_product_attention, [n, k, k], [array(b, n, 256, 256)]),
    "padding": lambda b, n, k: (
        lambda q, k, v, lengths: cudnn.dot_product_attention(
            q, k, v, q_seqlen=lengths, kv_seqlen=lengths, mask_type=cudnn.MaskType.PADDING
        ),
        [n, k, k],
        [array(b, dtype="int32")],
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize("key_heads", [8, 2])
def test_a_tile_of_attention_is_the_call_that_jax_makes_for_it(name, key_heads):
    def module(batch, heads, keys):
        attend, counts, more = ATTENTIONS[name](batch, heads, keys)
        return lowered(with_gradients(attend), *(array(batch, 256, count, 64) for count in counts), *more)

    specs = dict.fromkeys(range(3), ("data", None, "model"))
    result = shardpass.partition(module(4, 8, key_heads), mesh={"data": 2, "model": 2}, argument_specs=specs)
    assert len(kernels(result)) == 2
    assert kernels(result) == kernels(module(2, 4, key_heads // 2))
    assert (result.costs.collectives, result.remarks) == (1, ())  # the sum of the loss


def test_heads_that_share_one_key_add_up_its_gradient():
    def module(heads):
        shapes = array(1, 256, heads, 64), array(1, 256, 1, 64), array(1, 256, 1, 64)
        return lowered(lambda *given: with_gradients(cudnn.dot_product_attention)(*given)[1], *shapes)

    result = shardpass.partition(
        module(8), mesh={"x": 4}, argument_specs={0: (None, None, "x")}, optimize=0, open_results=False
    )
    assert kernels(result) == kernels(module(2))
    assert str(result).count("stablehlo.all_reduce") == 2


def test_heads_may_come_before_the_sequence():
    def module(heads):
        attend = functools.partial(cudnn.dot_product_attention, qkv_layout="BNTH")
        return lowered(with_gradients(attend), *[array(2, heads, 256, 64)] * 3)

    result = shardpass.partition(module(8), mesh={"x": 4}, argument_specs={0: (None, "x")})
    assert kernels(result) == kernels(module(2))


def test_the_largest_magnitudes_of_fp8_attention_are_those_of_all_tiles():
    def module(batch):
        names = cudnn.fp8_params_keys
        attend = functools.partial(cudnn.dot_product_attention, use_fp8=True)
        scales = dict.fromkeys(names, array(1, 1, 1, 1, dtype="float32"))
        inputs = [array(batch, 256, 4, 128, dtype="float8_e4m3fn")] * 3
        return lowered(lambda q, k, v, scales: attend(q, k, v, fp8_params=scales), *inputs, scales)

    result = shardpass.partition(module(4), mesh={"x": 4}, argument_specs={0: ("x",)})
    assert kernels(result) == kernels(module(1))
    assert "stablehlo.all_reduce" in str(result) and "stablehlo.maximum" in str(result)


def test_attention_with_dropout_keeps_its_random_bits():
    text = lowered(functools.partial(cudnn.dot_product_attention, dropout_rate=0.1), *[array(4, 256, 8, 64)] * 3)
    result = shardpass.partition(text, mesh={"x": 4}, argument_specs={0: ("x",)})
    assert kernels(result) == kernels(text)
    assert "computed replicated" in result.remarks[0].message


@pytest.mark.parametrize(
    ("options", "share"),
    [({}, 1), ({"mask_type": CAUSAL}, 1 / 2), ({"mask_type": CAUSAL, "sliding_window_length": 1024}, 15 / 128)],
)
def test_attention_has_the_flops_of_the_scores_that_are_not_masked(options, share):
    attend, shapes = functools.partial(cudnn.dot_product_attention, **options), [array(2, 8192, 32, 128)] * 3
    forward = shardpass.partition(lowered(attend, *shapes), target="h100")
    assert forward.costs.flops == 4 * 2 * 32 * 8192**2 * 128 * share
    assert 1 < forward.estimate.seconds / (forward.costs.flops / H100_PEAK) < 2
    assert shardpass.partition(lowered(with_gradients(attend), *shapes)).costs.flops == 3.5 * forward.costs.flops
    assert not forward.warnings


def test_a_block_scaled_product_is_cut_between_its_blocks():
    def module(depth):
        data, scales = array(2, 128, depth, dtype="float8_e4m3fn"), array(2, 128, depth // 32, dtype="float8_e8m0fnu")
        return lowered(jax.nn.scaled_matmul, data, data, scales, scales)

    result = shardpass.partition(module(512), mesh={"x": 4}, argument_specs=[(None, None, "x")] * 4)
    calls = (re.findall(r"block_scaled_dot.* : (.*)", str(each)) for each in (result, module(128)))
    assert next(calls) == next(calls) != []
    assert result.costs.flops == 2 * 2 * 128 * 128 * 128


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_a_solver_has_work_at_the_rate_of_ordinary_arithmetic(platform):
    result = shardpass.partition(
        lowered(lax.linalg.lu, array(4, 4096, 4096, dtype="f"), platform=platform), target="h100"
    )
    assert result.costs.flops == pytest.approx(4 * 4096**3 * 2 / 3)
    assert result.estimate.product_seconds > result.costs.flops / 67e12


def test_a_pallas_kernel_states_its_own_work():
    text = lowered(flash_attention, *[array(1, 8, 4096, 128)] * 3, platform="tpu")
    result = shardpass.partition(text, target="tpu-v5p")
    assert result.costs.flops == float(re.search(r"flops\\22:\s*(\d+)", text)[1]) >= 4 * 8 * 4096**2 * 128
    assert not result.warnings


def test_a_call_of_unknown_work_is_named_until_it_is_registered(monkeypatch):
    text = lowered(jax.ffi.ffi_call("squared", array(4096, 4096)), array(4096, 4096))
    for shown in shardpass.partition(text, target="h100"), shardpass.plan(text, target="h100", devices=2):
        assert "the work of @squared is not known" in shown.warnings[0].message
    assert not shardpass.partition(text).warnings
    monkeypatch.setitem(registry.ENTRIES, "@squared", None)  # so that the rule goes afterwards
    shardpass.register_custom_call("squared", "i _ -> i _", flops=lambda shapes: shapes[0][0] * shapes[0][1] ** 2)
    result = shardpass.partition(text, target="h100", mesh={"x": 4}, argument_specs=[("x",)])
    assert (result.costs.flops, result.warnings) == (1024 * 4096**2, ())


def per_device(function, *shape, **axes):
    mesh = mesh_of(**axes)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=P("e"), out_specs=P("e"), check_vma=False)
    text = lowered(mapped, array(*shape, sharding=jax.NamedSharding(mesh, P("e"))))
    return shardpass.partition(text, target="h100")


def test_a_ragged_exchange_takes_as_long_as_an_even_one():
    def ragged(x):
        offsets, sizes = jnp.arange(16) * 1024, jnp.full(16, 1024)
        return lax.ragged_all_to_all(x, jnp.zeros_like(x), offsets, sizes, offsets, sizes, axis_name="e")

    even = per_device(lambda x: lax.all_to_all(x, "e", 0, 0, tiled=True), 16 * 16384, 4096, e=16)
    result = per_device(ragged, 16 * 16384, 4096, e=16)
    assert (result.costs.bytes, result.warnings) == (even.costs.bytes, ())
    assert result.estimate.exposed_by_axis == pytest.approx(even.estimate.exposed_by_axis)
    assert "all_to_all over e" in str(result.explain())
    assert "all_to_all" in result.explain().html()


def test_a_sum_over_one_device_is_free():
    alone, summed = (per_device(each, 64, 64, e=8, t=1) for each in (jnp.tanh, lambda x: lax.psum(jnp.tanh(x), "t")))
    assert summed.estimate.seconds == alone.estimate.seconds


def test_the_host_has_its_own_memory_and_link():
    host, device = (jax.NamedSharding(mesh_of(d=2), P("d"), memory_kind=kind) for kind in ("pinned_host", "device"))
    moment, gradient = (array(2**30, dtype="float32", sharding=each) for each in (host, device))
    text = lowered(lambda m, g: jax.device_put(jax.device_put(m, device) + g, host), moment, gradient)
    result, tile = shardpass.partition(text, target="h100"), 2**31
    assert result.estimate.exposed_by_axis == {"host": pytest.approx(2 * tile / 50e9, rel=0.01)}
    assert (result.estimate.argument_bytes, result.estimate.peak_bytes) == (tile, 2 * tile)
    assert "host" in str(result.explain()) and "transfer" in result.explain().trace()
    assert "transfer" in result.explain().html()


def test_narrow_integers_are_stored_packed():
    text = lowered(lambda w: w + w, array(1024, 1024, dtype="int4"))
    assert shardpass.partition(text, target="h100").estimate.argument_bytes == 1024**2 / 2


@pytest.mark.parametrize(
    ("target", "precision", "slower"),
    [("h100", "highest", 495 / 67), ("h100", "high", 1), ("tpu-v5p", "high", 3), ("h100", "TF32_TF32_F32_X3", 3)],
)
def test_a_more_precise_product_is_slower(target, precision, slower):
    texts = (
        lowered(lambda a, p=p: jnp.dot(a, a, precision=p), array(16384, 16384, dtype="f")) for p in (None, precision)
    )
    usual, precise = (shardpass.partition(text, target=target).estimate.seconds for text in texts)
    assert precise / usual == pytest.approx(slower, rel=0.02)


def test_a_product_whose_batch_lies_apart_takes_a_copy():
    def seconds(spec, shape, target="h100"):
        text = lowered(functools.partial(jnp.einsum, spec), array(*shape), array(16, 2, 128))
        return shardpass.partition(text, target=target).estimate.seconds

    apart, together = ("bshd,bhd->bhs", (16, 65536, 2, 128)), ("bhsd,bhd->bhs", (16, 2, 65536, 128))
    assert seconds(*apart) == pytest.approx(3 * seconds(*together), rel=0.05)
    assert seconds(*apart, "tpu-v5p") == pytest.approx(seconds(*together, "tpu-v5p"))


def test_a_buffer_with_room_to_spare_counts_the_rows_that_arrive():
    def experts(room):
        def layer(x):
            offsets, sizes = jnp.arange(16) * 64, jnp.full(16, 64)
            ends = offsets, sizes, offsets, sizes
            rows = lax.ragged_all_to_all(x, jnp.zeros((room * 1024, 512), x.dtype), *ends, axis_name="e")
            rows = lax.ragged_dot(rows, jnp.ones((16, 512, 512), x.dtype) * x[0, 0], sizes)
            return lax.ragged_all_to_all(rows, x, *ends, axis_name="e")

        mesh = mesh_of(e=16)
        whole = jax.shard_map(layer, mesh=mesh, in_specs=P("e"), out_specs=P("e"), check_vma=False)
        x = array(16 * 1024, 512, sharding=jax.NamedSharding(mesh, P("e")))
        return shardpass.partition(lowered(whole, x, platform="tpu"))

    tight, roomy = experts(1), experts(4)
    assert roomy.costs.flops == tight.costs.flops == 2 * 1024 * 512 * 512
    assert roomy.costs.bytes == tight.costs.bytes
    assert "shardpass." not in str(roomy)


def test_an_annotated_model_with_fused_attention_is_planned_without_devices():
    q = array(8, 2048, 16, 128, sharding=jax.NamedSharding(mesh_of(data=8), P("data")))
    attend = functools.partial(cudnn.dot_product_attention, mask_type=CAUSAL)
    eight = shardpass.plan(attend, q, q, q, target="h100", platform="cuda")
    one = shardpass.plan(attend, *[array(1, 2048, 16, 128)] * 3, devices=1, target="h100", platform="cuda")
    assert eight.estimate.product_seconds == pytest.approx(one.estimate.product_seconds)
