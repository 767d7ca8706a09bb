"""The reshard planner, against a lower bound, its memory promise, the code that it emits, and execution."""

import math
import random

import pytest
from annotated import collectives, module, tensor

import shardpass
from shardpass.cost.counts import counts
from shardpass.graph.types import Type
from shardpass.placement.devices import Devices, coordinates
from shardpass.placement.layout import Annotation, Layout, count
from shardpass.placement.notation import sdy
from shardpass.placement.sharding import DimSharding, Mesh, Sharding
from shardpass.spmd import moves
from shardpass.spmd.builder import DeviceContext, record, traffic_price
from shardpass.spmd.resharding import reshard
from shardpass.target.files import load
from shardpass.target.target import Link, Target, received

MESHES = [(2, 2), (2, 4), (2, 2, 2), (3, 2), (2, 3, 2), (4, 4)]


def context_for(sizes, order=(), target=None):
    mesh = Mesh(tuple(zip("xyz", sizes)))
    meshes = [mesh, Mesh(mesh.axes, order)] if order else [mesh]
    shardings = [Sharding(each, (DimSharding((each.axis("x"),)),)) for each in meshes]
    return DeviceContext(Devices(mesh.size, shardings), target or Target())


def random_layout(rng, devices, rank, partial=False):
    axes = list(rng.choice(devices.grids).axes)
    rng.shuffle(axes)
    places = [[] for _ in range(rank + 2)]
    for axis in axes:
        rng.choice(places).append(axis)
    return Layout(map(tuple, places[:rank]), places[rank] if partial else ())


def random_problem(seed, even, partial=False, target=None):
    rng = random.Random(seed)
    sizes = rng.choice(MESHES)
    n = math.prod(sizes)
    context = context_for(sizes, tuple(rng.sample(range(n), n)) if rng.random() < 0.25 else (), target)
    shape = [n * rng.randint(4, 8) if even else rng.randint(1, 14) for _ in range(rng.randint(1, 3))]
    ends = (random_layout(rng, context.devices, len(shape), partial and rng.random() < p) for p in (0.6, 0.2))
    return context, Type(shape, "f32"), *ends


def code_for(context, type, source, goal):
    return record(context, (), [type.local(source)], lambda b, tile: [reshard(b, tile, type, source, goal)])


def needed_and_not_held(type, source, goal, devices):
    """The most bytes that any device must receive."""

    def spans(layout, dim):
        tile = layout.local_shape(type.shape)[dim]
        return [(c * tile, min((c + 1) * tile, type.shape[dim])) for c in coordinates(layout.dims[dim], devices)]

    held, needed = [1] * devices, [1] * devices
    for dim in range(type.rank):
        for device, (old, new) in enumerate(zip(spans(source, dim), spans(goal, dim))):
            needed[device] *= max(0, new[1] - new[0])
            held[device] *= max(0, min(old[1], new[1]) - max(old[0], new[0]))
    return 4 * max(n - h for n, h in zip(needed, held))


def test_even_plans_are_near_the_bound_and_hold_no_larger_tile():
    ratios = []
    for seed in range(400):
        context, type, source, goal = random_problem(seed, even=True)
        steps = context.planner.plan(type, source, goal).steps
        assert all(step.target.tiles >= min(source.tiles, goal.tiles) for step in steps), seed
        moved = counts(code_for(context, type, source, goal), context.devices)[0]
        bound = needed_and_not_held(type, source, goal, context.devices.size)
        assert bound <= moved <= 3 * bound, seed
        ratios.append(moved / bound if bound else 1)
    assert math.prod(ratio ** (1 / len(ratios)) for ratio in ratios) < 1.15


@pytest.mark.parametrize("even", [True, False], ids=["even", "uneven"])
@pytest.mark.parametrize(
    "target",
    [Target(), Target(per_axis_collectives=True), Target(links={"x": Link(1e9, 1e-6)}, per_axis_collectives=True)],
    ids=["default", "per axis", "per axis with a slow link"],
)
def test_the_price_of_a_plan_is_that_of_its_code(even, target):
    for seed in range(300):
        context, type, source, goal = random_problem(seed, even, partial=True, target=target)
        code = code_for(context, type, source, goal)
        assert code.results[0].type is type.local(goal), seed
        emitted = pytest.approx(traffic_price(code, target))
        assert context.planner.plan(type, source, goal).price == emitted, seed
        assert context.planner.price(type, source, goal) == emitted, seed
        if target.per_axis_collectives:
            assert all(len({axis.ref.name for axis in op.traffic.axes}) == 1 for op in code.ops if op.traffic), seed


@pytest.mark.parametrize("seed", range(6))
def test_reshards_keep_values(seed):
    """Several reshards share a module, since each run costs a compilation."""
    rng = random.Random(seed)
    sizes = MESHES[seed][:3] if math.prod(MESHES[seed]) <= 12 else (2, 2)
    n = math.prod(sizes)
    devices = context_for(sizes, tuple(rng.sample(range(n), n))).devices
    types = [Type([rng.choice([rng.randint(1, 14), n]) for _ in range(rng.randint(1, 3))], "i32") for _ in range(12)]

    def port(type, partial):
        sharding = devices.sharding(Annotation.closed(random_layout(rng, devices, type.rank, rng.random() < partial)))
        return f"{type} {{sdy.sharding = {sdy.format(sharding, None)}}}"

    names = [f"%a{i}" for i in range(len(types))]
    arguments = ", ".join(f"{name}: {port(type, 0.4)}" for name, type in zip(names, types))
    text = f"""func.func @main({arguments}) -> ({", ".join(port(type, 0.2) for type in types)}) {{
      return {", ".join(names)} : {", ".join(map(str, types))}
    }}"""
    shardpass.verify(text, per_axis_collectives=seed % 2 == 1)


@pytest.mark.parametrize(
    ("source", "goal"),
    [
        ('[{"y"}, {"x"}]', "[{}, {}]"),
        ('[{}, {}], unreduced={"x", "y"}', '[{"y"}, {"x"}]'),
        ('[{"y":(2)2}, {"x", "y":(1)2}]', "[{}, {}]"),
    ],
)
def test_per_axis_collectives_over_several_dimensions_keep_values(source, goal):
    text = f"""sdy.mesh @m = <["x"=2, "y"=4]>
    func.func @main(%a: tensor<8x16xi32> {{sdy.sharding = #sdy.sharding<@m, {source}>}})
        -> (tensor<8x16xi32> {{sdy.sharding = #sdy.sharding<@m, {goal}>}}) {{
      return %a : tensor<8x16xi32>
    }}"""
    shardpass.verify(text, per_axis_collectives=True)


def test_a_sum_crosses_a_slow_axis_with_little_data():
    context = context_for((2, 4), target=Target(links={"x": Link(bandwidth=1e9)}))
    axes = context.devices.grids[0].axes
    type = Type((1024, 1024), "f32")
    steps = context.planner.plan(type, Layout(((), ()), axes), Layout.replicated(2)).steps
    crossings = [(step, moves.crossed_axes(step.kind, step.source, step.target)) for step in steps]
    slow = sum(received(s.kind, type.bytes / s.source.tiles, count(on)) for s, on in crossings if axes[0] in on)
    assert slow == type.bytes / 4


def test_a_plan_between_many_hosts_holds_no_larger_tile():
    """The bound by what one device lacks is too weak to guide the search here: the network is slower between hosts."""
    context = context_for((32, 8), target=load("h100"))
    axes = context.devices.grids[0].axes
    source, goal = Layout(((), axes[:5], axes[5:])), Layout((axes[5:], (), ()))
    steps = context.planner.plan(Type((256, 8256, 4096), "f32"), source, goal).steps
    assert all(step.target.tiles >= goal.tiles for step in steps)


def test_the_bound_between_hosts_finds_cheaper_plans(monkeypatch):
    """Without it some searches give up. With moves that fuse, neither search is exact."""

    def prices():
        for seed in range(150):
            rng, context = random.Random(seed), context_for((4, 8), target=load("h100"))
            ends = (random_layout(rng, context.devices, 2, rng.random() < p) for p in (0.4, 0))
            yield context.planner.price(Type((8192, 8192), "f32"), *ends)

    guided = list(prices())
    monkeypatch.setattr(Target, "between_hosts", lambda self, axes: None)
    ratios = [ours / other for ours, other in zip(guided, prices()) if other]
    assert max(ratios) < 1.2 and math.prod(ratios) < 0.1


def test_a_padded_exchange_of_a_transposed_product_compiles():
    rows, product, turned = tensor((3, 9, 1, 6)), tensor((1, 6, 6, 3, 6)), tensor((1, 6, 6, 6, 3))
    body = f"""
        %p = stablehlo.dot_general %x0, %x2, batching_dims = [1] x [2], contracting_dims = [2] x [1]
            : ({tensor((6, 1, 9, 6))}, {rows}) -> {product}
        %q = stablehlo.multiply %p, %x1 : {product}
        %t = stablehlo.transpose %q, dims = [0, 4, 2, 1, 3] : ({product}) -> {turned}
        %y0 = stablehlo.negate %t : {turned}"""
    arguments = [(tensor((6, 1, 9, 6)), ",,,"), (product, ",,,,a"), (rows, ",,,a")]
    source = module((3,), arguments, [(turned, "a,,,,")], body)
    result = shardpass.partition(source)
    assert collectives(result) == ["all_to_all"]
    shardpass.verify(source, result)
