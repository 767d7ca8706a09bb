"""Stencils on machines whose launches are dear, run against the unpartitioned program."""

import jax
import jax.numpy as jnp
import pytest
from fuzzing.generation import generate
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from workloads import cache

import shardpass
from shardpass.mlir.source import read
from shardpass.options import Options
from shardpass.pipeline import default_passes
from shardpass.program import Program

MACHINE = """version = 1
[compute]
flops = {{ other = 1e12 }}
launch = 1e-9
[memory]
bytes = 1e9
bandwidth = {memory}
[[network]]
bandwidth = 1e12
latency = 1e-3
[backend]
overlap = "scheduler"
"""
DEEP, INTERIOR, BUNDLE = "steps", "interior", "all_to_all"


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    """With quick memory only launches count. With slow memory a step lasts about as long as a launch."""
    folder = tmp_path_factory.mktemp("targets")
    for name, memory in (DEEP, 1e12), (INTERIOR, 3e7):
        (folder / name).with_suffix(".toml").write_text(MACHINE.format(memory=memory))
    return {path.stem: path for path in folder.iterdir()}


def partitioned(source, **options):
    """The per-device module, and what the passes say that they did."""
    chosen = Options(**options)
    program = Program(read(source), chosen)
    program.run(default_passes(chosen))
    savings = (*program.per_device.solved.problems[0].savings, *program.per_device.savings)
    return str(program.written()), "; ".join(saving.what for saving in savings)


def solver(step, shape, fields=1, trips=5, mesh=(2, 3), dtype=jnp.int32, donate=False):
    """`step` takes the trip's number and the fields. The arguments are whole, so that their tiles may be uneven."""
    grid = AbstractMesh(mesh, ("x", "y"))
    split = NamedSharding(grid, PartitionSpec("x", "y"))
    even = all(size % parts == 0 for size, parts in zip(shape, mesh))
    port = split if even else NamedSharding(grid, PartitionSpec())

    def placed(state):
        return tuple(lax.with_sharding_constraint(field, split) for field in state)

    def solve(*state):
        return lax.fori_loop(0, trips, lambda trip, state: placed(step(trip, *state)), placed(state))

    jitted = jax.jit(solve, out_shardings=port, donate_argnums=range(fields * donate))
    traced = jitted.trace(*[jax.ShapeDtypeStruct(shape, dtype, sharding=port)] * fields)
    return traced.lower(lowering_platforms=("cpu",)).as_text()


def star(u):
    return u[2:, 1:-1] + 2 * u[:-2, 1:-1] + 3 * u[1:-1, 2:] - u[1:-1, :-2]


def periodic(_, u):
    return (u + sum((axis + shift + 2) * jnp.roll(u, shift, axis) for axis in range(u.ndim) for shift in (1, -1)),)


def fixed_edges(_, before, now, speed):
    return now, now.at[1:-1, 1:-1].set(before[1:-1, 1:-1] + speed[1:-1, 1:-1] * star(now)), speed


def padded(trip, u):
    return (u + star(jnp.pad(u, 1, constant_values=3)) + trip,)


def corners(_, u):
    return (u + jnp.roll(u, (1, 1), (0, 1)) - 2 * jnp.roll(u, (-1, 1), (0, 1)) + jnp.roll(u, -1, 1),)


def fluxes(_, h, p):
    flux = h * p
    return h + jnp.roll(flux, 1, 0) - jnp.roll(p, -1, 1), p + jnp.roll(flux, -1, 1) - jnp.roll(h * h, -2, 0)


SOLVERS = {
    "periodic": (periodic, (96, 144), 1),
    "periodic, with a whole dimension": (periodic, (96, 144, 3), 1),
    "periodic and uneven": (periodic, (95, 143), 1),
    "fixed edges": (fixed_edges, (96, 144), 3),
    "fixed edges, uneven": (fixed_edges, (95, 142), 3),
    "padded": (padded, (96, 144), 1),
    "corners": (corners, (96, 144), 1),
    "fluxes": (fluxes, (96, 144), 2),
}


@pytest.mark.parametrize("remedy", [DEEP, INTERIOR])
@pytest.mark.parametrize("name", SOLVERS)
def test_a_remedy_fires_and_keeps_the_values(targets, name, remedy):
    source = solver(*SOLVERS[name], trips=5 if remedy == DEEP else 1)
    module, done = partitioned(source, target=targets[remedy], reassociate=False)
    assert remedy in done
    assert BUNDLE in done
    shardpass.verify(source, module)


@pytest.mark.parametrize("options", [{"per_axis_collectives": True}, {"partition_id": False}, {"form": "replica"}])
def test_other_back_ends(targets, options):
    source = solver(periodic, (96, 144))
    module, done = partitioned(source, target=targets[DEEP], **options)
    assert DEEP in done
    shardpass.verify(source, module)


def test_a_long_chain_gets_the_remedy_of_its_sample(targets):
    def steps(_, u):
        for _ in range(26):
            (u,) = periodic(_, u)
        return (u,)

    source = solver(steps, (48, 72), trips=1)
    text, done = partitioned(source, target=targets[DEEP])
    assert "exchanged a stencil's rims" in done
    assert text.count("stablehlo.collective_permute") + text.count("stablehlo.all_to_all") <= 26
    shardpass.verify(source, text)


def test_a_loop_with_an_op_that_may_trap_keeps_its_trips(targets):
    source = solver(lambda trip, u: (periodic(trip, u)[0] // (u | 1),), (96, 144))
    module, done = partitioned(source, target=targets[DEEP])
    assert DEEP not in done
    shardpass.verify(source, module)


@pytest.mark.parametrize("trips", [4, 7, 19, 35])
@pytest.mark.parametrize("name", ["padded", "fixed edges, uneven"])
def test_the_steps_on_a_deep_halo_stay_a_loop(targets, name, trips):
    """Unrolled, XLA's CPU compiler fuses them, and takes five times as long."""
    source = solver(*SOLVERS[name], trips=trips)
    result = shardpass.partition(source, target=targets[DEEP])
    assert result.costs.collectives < trips
    assert str(result).count("stablehlo.subtract") <= 2
    shardpass.verify(source, result)


def test_steps_are_not_chained_for_a_back_end_that_would_compute_them_again(targets, tmp_path):
    target = tmp_path / "recomputing.toml"
    target.write_text(targets[DEEP].read_text() + "[habits]\nrecomputes_steps = true\n")
    chain = solver(lambda trip, u: periodic(trip, *periodic(trip, *periodic(trip, *periodic(trip, u)))), (96, 144))
    assert DEEP in partitioned(chain, target=targets[DEEP])[1]
    assert DEEP not in partitioned(chain, target=target)[1]
    assert DEEP in partitioned(solver(periodic, (96, 144)), target=target)[1]


def test_nothing_changes_where_launches_are_cheap(tmp_path):
    target = tmp_path / "cheap.toml"
    target.write_text(MACHINE.format(memory=1e6).replace("latency = 1e-3", "latency = 1e-9"))
    _, done = partitioned(solver(periodic, (96, 144)), target=target)
    assert "stencil" not in done
    assert BUNDLE not in done


def test_deep_halos_take_the_memory_that_their_gain_pays_for_unless_a_budget_forbids_it(targets):
    source, tile = solver(periodic, (8192, 12288), trips=8, dtype=jnp.float32, donate=True), 64 << 20
    modest = shardpass.partition(source, target=targets[DEEP], memory_budget=int(2.16 * tile)).estimate
    roomy = shardpass.partition(source, target=targets[DEEP]).estimate
    assert 2 * tile < modest.peak_bytes < 2.16 * tile < roomy.peak_bytes <= 4 * tile
    assert roomy.seconds < 0.9 * modest.seconds


def test_heat_on_h100s_hides_its_one_launch_a_step():
    source = solver(periodic, (512, 512, 512), trips=100, mesh=(2, 4), dtype=jnp.float32, donate=True)
    result = shardpass.partition(source, target="h100")
    assert result.costs.collectives == 100
    assert result.estimate.exposed_seconds < 0.05 * result.estimate.seconds


@pytest.mark.parametrize("remedy", [DEEP, INTERIOR])
def test_random_solvers(targets, remedy):
    fired = 0
    for seed in range(13):
        source = generate(seed, ["solver"]).source
        module, done = partitioned(source, target=targets[remedy])
        if "stencil" in done or BUNDLE in done:
            fired += remedy in done
            shardpass.verify(source, module)
    assert fired


def test_no_plan_is_thought_to_take_several_steps_in_one_pass_over_memory():
    """Once a field is carried in halves, neither is as large as a step's result."""
    (path,) = cache.modules(["heat_3d.sdy"])
    plain, chosen = (shardpass.partition(path, target="h100", optimize=level).estimate for level in (0, 1))
    assert chosen.kernel_seconds > 0.8 * plain.kernel_seconds
