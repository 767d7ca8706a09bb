"""Attaches shardpass to JAX in the way that the first argument names, and prints how each check went."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import jax_programs
import numpy as np
import partitioner_programs
import pytest
from jax._src import xla_bridge
from jax.experimental import io_callback
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.layout import Format, Layout
from jax.experimental.xla_metadata import set_xla_metadata
from jax_programs import PROGRAMS, X, check, on

import shardpass.pjrt
from shardpass.mlir.source import read
from shardpass.pjrt import hosted, step
from shardpass.pjrt.table import Table

DEVICES = {"cpu_device_count": 4}


def register(library, **options):
    shardpass.pjrt.register("test", library, DEVICES, **options)
    jax.config.update("jax_platforms", "test")


def few(*names):
    return {name: PROGRAMS[name] for name in names}


def xla_passes(directory):
    """The partitioning passes that the back end runs on the sine."""
    options = {"xla_dump_to": str(directory), "xla_dump_hlo_pass_re": "spmd-partitioning|sharding-propagation|shardy"}
    jax.jit(jnp.sin, compiler_options=options)(jax.device_put(X, on("x", "y")))
    names = " ".join(os.listdir(directory))
    assert "before_optimizations" in names
    return sorted(set(re.findall(r"\.after_(spmd-partitioning|sharding-propagation|shardy-xla)\.", names)))


def handed_shards():
    data = np.ones((512, 512), np.float32)
    check(jax.jit(lambda x: 2 * jnp.sin(x))(jax.device_put(data, on("x", "y"))), 2 * np.sin(data), on("x", "y"))
    text = str(read(Path(os.environ["FOREIGN_LOG"])))
    assert re.search(r"stablehlo.sine %arg0 : tensor<256x256xf32>", text), text
    assert not re.search(r"512x512|sdy\.|mhlo\.sharding", text), text


def error_reaches_jax():
    annotate = jax.ffi.ffi_call("Sharding", jax.ShapeDtypeStruct(X.shape, X.dtype), custom_call_api_version=1)
    x = jax.device_put(X, on("x"))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"INVALID_ARGUMENT: shardpass: .*child.py:\d+:\d+: error: "):
        jax.jit(set_xla_metadata(**{"xla.sdy.sharding": "nonsense"})(lambda x: annotate(x)))(x)
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_target"):  # the back end's own
        jax.jit(jax.ffi.ffi_call("no_such_target", jax.ShapeDtypeStruct((), np.float32)))(x).block_until_ready()
    check(x + 1, X + 1, on("x"))


def inspection():
    seen = []

    @jax.jit
    def function(x):
        jax.debug.inspect_array_sharding(x.T, callback=seen.append)
        return x * 2

    check(function(jax.device_put(X, on("x", "y"))), X * 2, on("x", "y"))
    assert seen == [on("y", "x")]


def layouts():
    """Gives the layout that was chosen for an argument that left it open."""
    x, columns_first = jax.device_put(X, on("x")), Format(Layout((1, 0)), on("x"))
    y, z = jax.jit(lambda x: (2 * x, x + 1), out_shardings=(columns_first, on("x")))(x)
    assert [each.format.layout.major_to_minor for each in (y, z)] == [(1, 0), (0, 1)]
    check(jax.jit(jnp.subtract)(y, z), X - 1, on("x"))
    function = jax.jit(lambda x: x, in_shardings=Format(Layout.AUTO, on("x")), out_shardings=columns_first)
    compiled = function.lower(jax.ShapeDtypeStruct(X.shape, X.dtype)).compile()
    (chosen,), _ = compiled.input_formats
    check(compiled(jax.device_put(X, chosen)), X, on("x"))
    return chosen.layout.major_to_minor


def keeps_layouts(chosen):
    return {"layouts": lambda: np.testing.assert_equal(layouts(), chosen)}


def cache_hits(directory):
    """How many of two compilations of one program, with nothing kept in memory, the persistent cache serves."""
    hits = []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
    compilation_cache.reset_cache()
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    x = jax.device_put(X, on("x", "y"))
    for _ in range(2):
        jax.clear_caches()
        check(jax.jit(lambda x: x.sum(axis=0))(x), X.sum(axis=0), on("y"))
    return sum(hits)


def plugin(library, scratch):
    import sine
    import train

    register(library)

    def compiled_text():
        text = jax.jit(jnp.sum).lower(jax.device_put(X, on("x", "y"))).compile().as_text()
        assert "all-reduce" in text and "f32[8,4]" in text

    def too_late():
        with pytest.raises(shardpass.ShardpassError, match="before the first use"):
            shardpass.pjrt.register("late", library)

    def generation():
        import generate

        for kind in ("llama", "gpt2"):
            generate.main(["a b c", "--model", f"{scratch}/{kind}", "--tokens", "6"])

    return {
        **PROGRAMS,
        "error_reaches_jax": error_reaches_jax,
        "inspection": inspection,
        "compiled_text": compiled_text,
        **keeps_layouts(chosen=(1, 0)),
        "too_late": too_late,
        "example_sine": sine.main,
        "example_train": train.main,
        "example_generate": generation,
        "xla_passes": lambda: xla_passes(f"{scratch}/dump"),
        "cache_hits": lambda: cache_hits(f"{scratch}/cache"),
    }


def bare(library, scratch):
    """The control: the same back end without shardpass."""
    xla_bridge.register_plugin("test", library_path=library, options=DEVICES)
    jax.config.update("jax_platforms", "test")
    return {"xla_passes": lambda: xla_passes(f"{scratch}/bare"), "cache_hits": lambda: cache_hits(f"{scratch}/cache")}


def foreign(library, scratch):
    """With mhlo.sharding annotations, on the releases of JAX that still emit them."""
    jax.config.update("jax_use_shardy_partitioner", False)
    register(library)
    extra = {"handed_shards": handed_shards, **keeps_layouts(chosen=(0, 1))}
    return {**PROGRAMS, **extra, "cache_hits": lambda: cache_hits(f"{scratch}/cache")}


def replica(library, scratch):
    register(library, form="replica", per_axis_collectives=True, partition_id=False)
    chosen = few("jit_with_out_shardings", "transposed_mesh", "subset_of_devices", "shard_map", "random_numbers")
    chosen["custom_partitioning"] = partitioner_programs.collectives_by_name_in_any_device_order
    return {**chosen, "cache_hits": lambda: cache_hits(f"{scratch}/cache")}


def wrapped(library, scratch):
    register(library, form="wrapped")
    return few("jit_without_out_shardings", "uncommitted_inputs", "transposed_mesh", "shard_map")


def fixed_mesh(library, scratch):
    """Through `c_api`, for a mesh on which few of the programs' shardings can be said. All is dumped."""
    Path(target := f"{scratch}/line.toml").write_text('version = 1\nextends = "tenstorrent"\nbackend.mesh = [1, 4]')
    os.environ["SHARDPASS_DUMP"] = f"{scratch}/dump"
    shardpass.pjrt.register("test", c_api=Table(library).capsule(), options=DEVICES, priority=500, target=target)
    jax.config.update("jax_platforms", "test")

    def dumps():
        (folder,) = Path(scratch, "dump").glob("*-jit_sinh")
        assert "tensor<16x8xf32>" in str(read(folder / "input.mlir"))
        assert re.findall(r"sdy.mesh .*?<(.*?)>", (folder / "output.mlir").read_text()) == [
            '["_axis_0"=1, "_axis_1"=4]'
        ]
        assert (folder / "explanation.txt").read_text()
        assert "child.py" in next(Path(scratch, "dump").glob("*/error.txt")).read_text()

    chosen = few("eager_ops", "jit_without_out_shardings", "transposed_mesh", "subset_of_devices", "shard_map")
    chosen["tiles"] = lambda: check(jnp.sinh(jax.device_put(X / 99, on("x", "y"))), np.sinh(X / 99), on("x", "y"))
    return {**chosen, "error_reaches_jax": error_reaches_jax, "dumps": dumps}


def c_plugin(library, scratch):
    import c_plugin

    c_plugin.register(c_plugin.build(Path(scratch)), library, devices=4)

    def child_killed():
        children = (pid for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split())
        (server,) = (int(pid) for pid in children if b"\0serve" in Path("/proc", pid, "cmdline").read_bytes())
        os.kill(server, signal.SIGKILL)
        check(jnp.tan(jax.device_put(X, on("y"))), np.tan(X), on("y"))

    def callbacks_are_out_of_reach():
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"child.py:\d+:\d+: error: the body of this @CustomSPMD"):
            jax.jit(lambda x: partitioner_programs.flip_tiles(x))(jax.device_put(X, on("x")))

    def version():
        assert jax.devices()[0].client.platform_version.endswith(f"\n{step.identity({})}")

    chosen = few("eager_ops", "jit_without_out_shardings", "uncommitted_inputs", "donation", "eight_threads")
    extra = {"handed_shards": handed_shards, "error_reaches_jax": error_reaches_jax, "version": version}
    return {**chosen, **extra, "custom_partitioning": callbacks_are_out_of_reach, "child_killed": child_killed}


def wrapper(library, scratch):
    """JAX knows only the path of a library from `shardpass-pjrt wrap`."""
    xla_bridge.register_plugin("test", library_path=library, options=DEVICES)
    jax.config.update("jax_platforms", "test")

    def version():
        assert f"\nshardpass {shardpass.__version__}" in jax.devices()[0].client.platform_version

    chosen = few("eager_ops", "jit_without_out_shardings", "uncommitted_inputs", "donation", "eight_threads")
    chosen |= few("transposed_mesh", "shard_map") | keeps_layouts(chosen=(0, 1))
    extra = {"handed_shards": handed_shards, "error_reaches_jax": error_reaches_jax, "version": version}
    return {**chosen, **extra, "cache_hits": lambda: cache_hits(f"{scratch}/cache")}


def hlo(library, scratch, form):
    register(library, program_format="hlo", form=form)
    chosen = few("eager_ops", "jit_without_out_shardings", "uncommitted_inputs", "donation", "shard_map")
    return chosen | keeps_layouts(chosen=(0, 1))


def context(scratch):
    jax.config.update("jax_num_cpu_devices", 4)
    jax_programs.around_thread = shardpass.pjrt.partitioning

    def inside(function):
        return shardpass.pjrt.partitioning()(function)

    def caches_are_apart():
        calls, original = [], hosted.partition_for
        function, x = jax.jit(jnp.exp), jax.device_put(X, on("x"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hosted, "partition_for", lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
            function(x)
            for optimize, total in ((1, 1), (1, 1), (0, 2)):
                with shardpass.pjrt.partitioning(optimize=optimize):
                    check(function(x), np.exp(X), on("x"))
                assert len(calls) == total
            jax.jit(jnp.expm1)(x)
            assert len(calls) == 2

    def effects_happen_once():
        seen = []
        jax.jit(lambda x: io_callback(seen.append, None, x * 2, ordered=True))(jax.device_put(X, on("x")))
        jax.effects_barrier()
        np.testing.assert_array_equal(seen, [X * 2])

    def partitioned_callbacks_get_tiles():
        seen, x = [], jax.device_put(X, on("x", "y"))
        jax.jit(lambda x: jax.debug.callback(lambda tile: seen.append(tile.tolist()), x, partitioned=True))(x)
        jax.effects_barrier()
        assert sorted(seen) == sorted(shard.data.tolist() for shard in x.addressable_shards)

    def library_calls():
        square = X.T @ X
        check(jax.jit(jnp.linalg.cholesky)(jax.device_put(square, on("x", "y"))), np.linalg.cholesky(square))

    checks = {
        **PROGRAMS,
        "effects_happen_once": effects_happen_once,
        "partitioned_callbacks_get_tiles": partitioned_callbacks_get_tiles,
        "library_calls": library_calls,
        "inspection": inspection,
    }

    def a_hit_is_not_partitioned_again():
        calls, original = [], hosted.partition_for
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hosted, "partition_for", lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
            assert (inside(cache_hits)(f"{scratch}/once"), len(calls)) == (1, 1)

    return {
        **{name: inside(function) for name, function in checks.items()},
        "caches_are_apart": caches_are_apart,
        "cache_hits": lambda: [cache_hits(scratch), inside(cache_hits)(scratch)],
        "a_hit_is_not_partitioned_again": a_hit_is_not_partitioned_again,
    }


def host(port, index):
    """One of two processes, with two devices each."""
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
    )

    def across_hosts():
        x, w = (
            jax.make_array_from_callback(data.shape, on(*spec), data.__getitem__)
            for data, spec in ((X, ("y", "x")), (jax_programs.W, ("x",)))
        )
        function = jax.jit(lambda x, w: (x @ w, jnp.roll(x, 1, axis=1)), out_shardings=(on("y"), on("x", "y")))
        with shardpass.pjrt.partitioning():
            assert not x.is_fully_addressable
            product, rolled = function(x, w)
        check(product, X @ jax_programs.W, on("y"))
        check(rolled, np.roll(X, 1, axis=1), on("x", "y"))

    calls, original = [], hosted.partition_for
    hosted.partition_for = lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs)
    return {"across_hosts": across_hosts, "partitioned": lambda: len(calls)}


if __name__ == "__main__":
    print(json.dumps(jax_programs.run(globals()[sys.argv[1]](*sys.argv[2:]))))
