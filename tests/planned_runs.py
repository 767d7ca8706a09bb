"""Checks of `plan.jit()` that need several of JAX's devices, and so a process of their own."""

import sys
import tempfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuzzing.generation import MACHINES
from train_steps import attention, train_step

import shardpass

QUICK = {"target": MACHINES["quick_network"]}


def filled(abstract):
    random = np.random.default_rng(0)

    def spread(each):
        return random.normal(0, 0.2, each.shape) if each.dtype.kind == "f" else random.integers(0, 20, each.shape)

    return jax.tree.map(lambda each: spread(each).astype(each.dtype), abstract)


def assert_close(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=2e-4, atol=1e-6), got, wanted)


def step(state, x, power):
    slopes = jax.grad(lambda state: jnp.mean(jnp.tanh(x @ state["up"]) @ state["down"]) ** power)(state)
    return jax.tree.map(jnp.subtract, state, slopes), {"rows": x.sum(1)}


def arguments():
    up, down, x = (jax.ShapeDtypeStruct(each, "float32") for each in ((16, 64), (64, 16), (8, 16)))
    return filled(({"up": up, "down": down}, x))


def pytrees_donation_and_static_arguments():
    state, x = arguments()
    jitted = jax.jit(step, donate_argnums=0, static_argnums=2)
    plan, wanted = shardpass.plan(jitted, state, x, 2, devices=4, **QUICK), step(state, x, 2)
    placed = jax.device_put(state, plan.jit().lower(state, x, 2).compile().input_shardings[0][0])
    got = plan.jit()(placed, x, 2)
    assert_close(got, wanted)
    assert all(each.is_deleted() for each in placed.values())
    assert not got[0]["up"].is_fully_replicated
    assert_close(plan.jit()(got[0], x, 2), step(wanted[0], x, 2))
    for wrong, message in (((state, x, 3), "static argument 2"), ((state, x[:4], 2), r"float32\[8, 16\]")):
        with pytest.raises(shardpass.ShardpassError, match=message):
            plan.jit()(*wrong)


def a_lowered_function_with_an_unused_argument_and_a_key():
    def noisy(unused, x, key):
        return x @ x.T + jax.random.normal(key, (8, 8))

    given = np.zeros(3), arguments()[1], jax.random.key(1)
    assert_close(shardpass.plan(jax.jit(noisy).lower(*given), devices=4, **QUICK).jit()(*given), noisy(*given))


def a_callback():
    seen, (state, x) = [], arguments()

    def logged(state, x):
        jax.debug.callback(seen.append, x.sum())
        return step(state, x, 2)

    assert_close(shardpass.plan(logged, state, x, devices=jax.devices(), **QUICK).jit()(state, x), step(state, x, 2))
    jax.effects_barrier()
    np.testing.assert_allclose(seen, [x.sum()], rtol=1e-5)


def without_shardy():
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        pytrees_donation_and_static_arguments()
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


def the_peak_falls_by_xlas_analysis():
    for stacking in ("scan", "unrolled"):
        function, abstract = train_step(attention, stacking, batch=16, length=64)
        plan = partial(shardpass.plan, function, *abstract, devices=4, target="h100", offload=False)
        plain = plan(recompute=False, microbatch=False)
        budget, given = plain.whole.estimate.peak_bytes * 45 // 100, filled(abstract)
        lean = [plan(memory_budget=budget, **{off: False}).jit() for off in ("recompute", "microbatch")]
        held = [each.lower(*given).compile().memory_analysis().temp_size_in_bytes for each in (plain.jit(), *lean)]
        assert max(held[1:]) < 0.7 * held[0], (stacking, held)
        for each in lean:
            assert_close(each(*given), jax.jit(function)(*given))


def the_persistent_cache():
    events, given = [], (*arguments(), 3)
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    with tempfile.TemporaryDirectory() as folder:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.experimental.compilation_cache.compilation_cache.reset_cache()
        for hits in (0, 1):
            shardpass.plan(step, *given, devices=4, static_argnums=2, **QUICK).jit()(*given)
            assert events.count("/jax/compilation_cache/cache_hits") == hits


def one_of_two_processes(port, number):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(f"localhost:{port}", 2, int(number))
    state, x = arguments()
    plan = shardpass.plan(step, state, x, 2, devices=jax.devices(), static_argnums=2, **QUICK)
    place = lambda whole, sharding: jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)  # noqa: E731
    got = plan.jit()(*jax.tree.map(place, (state, x), plan.whole.in_shardings), 2)[0]["up"]
    assert not got.is_fully_addressable
    for shard in got.addressable_shards:
        assert_close(shard.data, step(state, x, 2)[0]["up"][shard.index])


if __name__ == "__main__":
    if sys.argv[1:]:
        one_of_two_processes(*sys.argv[1:])
    else:
        import jax.experimental.compilation_cache.compilation_cache

        jax.config.update("jax_num_cpu_devices", 4)
        pytrees_donation_and_static_arguments()
        a_lowered_function_with_an_unused_argument_and_a_key()
        a_callback()
        without_shardy()
        the_peak_falls_by_xlas_analysis()
        the_persistent_cache()
