"""The passes that hide communication, on machines so slow that they pay at small sizes."""

import re

import pytest
from annotated import collectives, module, tensor
from workloads import cache

import shardpass
from shardpass.cost.rehearsal import Rehearsal
from shardpass.cost.simulation import Simulation
from shardpass.graph.ops import walk
from shardpass.solve.searcher import Searcher
from shardpass.tune import layouts


@pytest.fixture
def machine(tmp_path):
    def write(overlap="scheduler", flops=2e9, bandwidth=1e8, latency=1e-8, memory=1e12):
        path = tmp_path / f"{overlap}-{flops}-{bandwidth}-{latency}-{memory}.toml"
        path.write_text(f"""version = 1
            compute = {{ flops = {{ other = {flops} }} }}
            memory = {{ bytes = {memory}, bandwidth = 1e11 }}
            network = [{{ bandwidth = {bandwidth}, latency = {latency} }}]
            backend = {{ overlap = "{overlap}" }}""")
        return path

    return write


@pytest.fixture
def simulated(monkeypatch):
    """The number of collectives in each function that is simulated."""
    counts, simulate = [], Simulation.__init__

    def counted(step, function, *arguments):
        counts.append(sum(bool(op.traffic) for op in walk(function.body)))
        simulate(step, function, *arguments)

    monkeypatch.setattr(Simulation, "__init__", counted)
    return counts


def run(source, target, **options):
    result = shardpass.partition(source, target=target, **options)
    shardpass.verify(source, result)
    return result, " ".join(saving.what for saving in result._local.savings)


def dot(name, lhs, rhs, shapes):
    a, b, c = map(tensor, shapes)
    return f"{name} = stablehlo.dot_general {lhs}, {rhs}, contracting_dims = [1] x [0] : ({a}, {b}) -> {c}\n"


ROWS, WIDE, UP, DOWN = (32, 16), (32, 64), (16, 64), (64, 16)
WHOLE = "<@mesh, [{}, {}]>"


def block(x, y, up, down):
    """Megatron's: one sum after two products."""
    return (
        dot(f"{y}a", x, up, (ROWS, UP, WIDE))
        + f"{y}b = stablehlo.tanh {y}a : {tensor(WIDE)}\n"
        + dot(f"{y}c", f"{y}b", down, (WIDE, DOWN, ROWS))
        + f"{y} = sdy.sharding_constraint {y}c {WHOLE} : {tensor(ROWS)}\n"
    )


WEIGHTS = [(tensor(ROWS), ","), (tensor(UP), ",a"), (tensor(DOWN), "a,")]
CHAIN = module(
    (4,), WEIGHTS, [(tensor(ROWS), ",")], block("%x0", "%h", "%x1", "%x2") + block("%h", "%y0", "%x1", "%x2")
)


def loop(carried, body, trips=5, down=False):
    """`carried` maps a name to its initial value and type. The body reads `%i`, and makes `%NAME_next`."""
    start, stop, step, test = (trips - 1, 0, -1, "GE") if down else (0, trips, 1, "LT")
    constants = {"start": start, "stop": stop, "step": step, "zero": 0}
    types = ", ".join(["tensor<i32>", *(type for _, type in carried.values())])
    return (
        "".join(f"%{name} = stablehlo.constant dense<{n}> : tensor<i32>\n" for name, n in constants.items())
        + f"%end, {', '.join(f'%y{i}' for i in range(len(carried)))} = stablehlo.while(%i = %start, "
        + ", ".join(f"%{name} = {initial}" for name, (initial, _) in carried.items())
        + f""") : {types} cond {{
          %go = stablehlo.compare {test}, %i, %stop : (tensor<i32>, tensor<i32>) -> tensor<i1>
          stablehlo.return %go : tensor<i1>
        }} do {{
          {body}
          %next = stablehlo.add %i, %step : tensor<i32>
          stablehlo.return %next, {", ".join(f"%{name}_next" for name in carried)} : {types}
        }}"""
    )


def test_a_chain_is_split_so_that_its_sums_hide(machine):
    result, done = run(CHAIN, machine(bandwidth=2e8))
    assert "split the chain" in done
    assert result.estimate.hidden_seconds > result.estimate.exposed_seconds
    assert result.estimate.seconds < shardpass.partition(CHAIN, target=machine("none", bandwidth=2e8)).estimate.seconds


def test_nothing_is_split_where_launches_cost_more_than_it_hides(machine):
    result, done = run(CHAIN, machine(latency=1.0))
    assert not re.search("split|ring", done)
    assert len(collectives(result)) <= 2


def test_no_cut_is_built_where_launches_cost_more_than_it_could_hide(machine, simulated):
    shardpass.partition(CHAIN, target=machine(latency=1.0))
    assert max(simulated) == 2


@pytest.mark.parametrize("bandwidth", [1e8, 2e8, 1e9])
def test_a_rehearsal_foretells_the_time_of_the_split_code(machine, monkeypatch, bandwidth):
    foretold, rehearse = [], Rehearsal.of
    monkeypatch.setattr(Rehearsal, "of", lambda *given: foretold.append(rehearse(*given)) or foretold[-1])
    built, with_body = [], Simulation.with_body
    monkeypatch.setattr(
        Simulation, "with_body", lambda *given: built.append((given[0], with_body(*given))) or built[-1][1]
    )
    shardpass.partition(CHAIN, target=machine(bandwidth=bandwidth))
    whole, split = built[0]
    assert foretold[0].seconds == pytest.approx(split.seconds, abs=(whole.seconds - split.seconds) / 10)


@pytest.mark.parametrize(("overlap", "bandwidth"), [("none", 1e9), ("scheduler", 1e6)])
def test_no_search_is_repeated_where_nothing_can_hide(machine, monkeypatch, overlap, bandwidth):
    searches, searched = [], Searcher.searched

    def noted(searcher, touch, resplit=True):
        searches.append(resplit)
        return searched(searcher, touch, resplit)

    monkeypatch.setattr(Searcher, "searched", noted)
    estimate = shardpass.partition(CHAIN, target=machine(overlap, bandwidth=bandwidth)).estimate
    assert estimate.exposed_seconds > estimate.seconds / 10
    assert searches == [False, True]


def test_the_parts_of_a_chain_pass_through_a_loop(machine):
    body = block("%h", "%g", "%x1", "%x2") + block("%g", "%h_next", "%x1", "%x2")
    source = module((4,), WEIGHTS, [(tensor(ROWS), ",")], loop({"h": ("%x0", tensor(ROWS))}, body))
    result, done = run(source, machine(bandwidth=2e8))
    assert "split the chain" in done
    assert re.search(r"stablehlo\.while\(.*\) : tensor<i32>(, tensor<(16x16|32x8)xf32>){2}", str(result))


def test_the_parts_of_a_chain_are_read_in_a_branch(machine):
    branches = f"""%y0 = "stablehlo.if"(%x3) ({{
        {block("%h", "%k", "%x1", "%x2")} stablehlo.return %k : {tensor(ROWS)}
      }}, {{
        %n = stablehlo.negate %h : {tensor(ROWS)}
        stablehlo.return %n : {tensor(ROWS)}
      }}) : (tensor<i1>) -> {tensor(ROWS)}"""
    body = block("%x0", "%g", "%x1", "%x2") + block("%g", "%h", "%x1", "%x2") + branches
    _, done = run(module((4,), [*WEIGHTS, ("tensor<i1>", None)], [(tensor(ROWS), ",")], body), machine(bandwidth=2e8))
    assert "split the chain" in done


# The chain, and then a product over its rows.
SUMMED = module(
    (4,),
    [*WEIGHTS, (tensor((8, 32)), ",")],
    [(tensor((8, 16)), ",")],
    block("%x0", "%g", "%x1", "%x2")
    + block("%g", "%h", "%x1", "%x2")
    + dot("%y0", "%x3", "%h", ((8, 32), ROWS, (8, 16))),
)


@pytest.mark.parametrize(("reassociate", "depth"), [(True, 16), (False, 32)])
def test_a_sum_is_cut_into_terms_only_if_it_may_be_reordered(machine, reassociate, depth):
    result, done = run(SUMMED, machine(bandwidth=2e8), reassociate=reassociate)
    assert "split the chain" in done
    assert set(re.findall(r"dot_general.*\(tensor<[48]x(\d+)xf32>, .*-> tensor<[48]x\d+xf32>", str(result))) == {
        str(depth)
    }


SQUARE = (63, 63)  # odd, so that no chain can be split
RINGS = {
    "gathered rows": ("a,", ",a", ",a", "all_gather"),
    "gathered depth": (",a", ",a", ",a", "all_gather"),
    "scattered rows": (",a", "a,", "a,", "reduce_scatter"),
}


def ring(kind):
    lhs, rhs, result, _ = RINGS[kind]
    ports = [(tensor(SQUARE), lhs), (tensor(SQUARE), rhs)]
    return module((3,), ports, [(tensor(SQUARE), result)], dot("%y0", "%x0", "%x1", [SQUARE] * 3))


@pytest.mark.parametrize("kind", RINGS)
def test_a_collective_runs_as_a_ring_beside_its_product(machine, kind):
    assert collectives(shardpass.partition(ring(kind))) == [RINGS[kind][3]]
    result, done = run(ring(kind), machine())
    assert "ring" in done
    assert collectives(result) == ["collective_permute"] * 2


@pytest.mark.parametrize("kind", ["gathered depth", "scattered rows"])
def test_no_ring_reorders_a_sum_that_must_keep_its_order(machine, kind):
    assert "ring" not in run(ring(kind), machine(), reassociate=False)[1]


ODD, STACK, LAYER = (27, 15), (5, 15, 15), (15, 15)
PICK = f"""%s = stablehlo.dynamic_slice %x1, %i, %zero, %zero, sizes = [1, 15, 15]
      : ({tensor(STACK)}, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<1x15x15xf32>
    %w = stablehlo.reshape %s : (tensor<1x15x15xf32>) -> {tensor(LAYER)}
    %whole = sdy.sharding_constraint %w {WHOLE} : {tensor(LAYER)}
    %soft = stablehlo.tanh %whole : {tensor(LAYER)}
"""


@pytest.mark.parametrize("down", [False, True])
def test_the_next_layer_is_fetched_during_this_one(machine, down):
    body = loop({"h": ("%x0", tensor(ODD))}, PICK + dot("%h_next", "%h", "%soft", (ODD, LAYER, ODD)), down=down)
    ports = [(tensor(ODD), "a,"), (tensor(STACK), ",a,")]
    result, done = run(module((3,), ports, [(tensor(ODD), "a,")], body), machine(bandwidth=3e8))
    assert "fetched for the next iteration" in done
    assert "all_gather" in str(result).partition("stablehlo.while")[0]


@pytest.mark.parametrize("down", [False, True])
def test_a_gradient_is_reduced_during_the_next_iteration(machine, down):
    body = f"""%h_next = stablehlo.sine %h : {tensor(ODD)}
        %g = stablehlo.dot_general %h, %h_next, contracting_dims = [0] x [0]
          : ({tensor(ODD)}, {tensor(ODD)}) -> {tensor(LAYER)}
        %summed = sdy.sharding_constraint %g {WHOLE} : {tensor(LAYER)}
        %soft = stablehlo.tanh %summed : {tensor(LAYER)}
        %row = stablehlo.reshape %soft : ({tensor(LAYER)}) -> tensor<1x15x15xf32>
        %all_next = stablehlo.dynamic_update_slice %all, %row, %i, %zero, %zero
          : ({tensor(STACK)}, tensor<1x15x15xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> {tensor(STACK)}"""
    ports = [(tensor(ODD), "a,"), (tensor(STACK), ",,")]
    carried = {"h": ("%x0", tensor(ODD)), "all": ("%x1", tensor(STACK))}
    source = module((3,), ports, ports, loop(carried, body, down=down))
    result, done = run(source, machine(bandwidth=6e8))
    assert "reduced in the next iteration" in done
    assert len(re.findall("dynamic_update_slice", str(result))) == 2


# The second gather stands just before its use, though it needs nothing from the first product.
TWO_LAYERS = module(
    (3,),
    [(tensor(ODD), "a,"), (tensor(LAYER), "a,"), (tensor(LAYER), "a,")],
    [(tensor(ODD), "a,")],
    "".join(
        f"%w{i} = sdy.sharding_constraint %x{i} {WHOLE} : {tensor(LAYER)}\n"
        f"%s{i} = stablehlo.tanh %w{i} : {tensor(LAYER)}\n" + dot(y, x, f"%s{i}", (ODD, LAYER, ODD))
        for i, x, y in ((1, "%x0", "%h"), (2, "%h", "%y0"))
    ),
)


@pytest.mark.parametrize("overlap", ["stream", "async"])
def test_a_back_end_without_a_scheduler_gets_its_collectives_early(machine, overlap):
    result, done = run(TWO_LAYERS, machine(overlap, bandwidth=3e8))
    assert "ordered the ops" in done
    order = re.findall(r"stablehlo\.(all_gather|dot_general|async_done)", str(result))
    assert [op for op in order if op != "async_done"] == ["all_gather", "all_gather", "dot_general", "dot_general"]
    assert (order[-2] == "async_done") == (overlap == "async")


def test_large_collectives_of_a_loop_are_anchored_for_a_scheduler(machine):
    body = loop({"h": ("%x0", tensor(ODD))}, PICK + dot("%h_next", "%h", "%soft", (ODD, LAYER, ODD)))
    small = module((3,), [(tensor(ODD), "a,"), (tensor(STACK), ",a,")], [(tensor(ODD), "a,")], body)
    large = small.replace("15", "1536")
    assert "optimization_barrier" not in str(shardpass.partition(small))
    assert "optimization_barrier" in str(shardpass.partition(large))
    assert "optimization_barrier" not in str(shardpass.partition(large, target=machine("none")))
    shardpass.verify(large)


@pytest.mark.parametrize(("rows", "barriers"), [(8, 0), (4096, 2)])
def test_large_products_that_share_an_operand_are_kept_apart(rows, barriers):
    x, w = (rows, 2048), (2048, 8)
    body = "".join(dot(f"%y{i}", f"%x{i}", "%x3", (x, w, (rows, 8))) for i in range(3))
    source = module((2,), [*[(tensor(x), "a,")] * 3, (tensor(w), ",")], [(tensor((rows, 8)), "a,")] * 3, body)
    result, _ = run(source, "h100")
    assert str(result).count("optimization_barrier") == barriers
    assert len(set(re.findall(r"dot_general %\S+, (%\S+),", str(result)))) == 1 + barriers


def test_the_propagated_splits_are_evaluated_with_their_sums_merged(machine, monkeypatch):
    products = dot("%p", "%x0", "%x1", (WIDE, DOWN, ROWS)) + dot("%q", "%x2", "%x1", (WIDE, DOWN, ROWS))
    ports = [(tensor(WIDE), ",a"), (tensor(DOWN), "a,"), (tensor(WIDE), ",a")]
    source = module((4,), ports, [(tensor(ROWS), ",")], f"{products} %y0 = stablehlo.add %p, %q : {tensor(ROWS)}")
    sums, evaluate = [], layouts.evaluate

    def watched(*arguments):
        found = evaluate(*arguments)
        sums.append(sum(op.result.type.bytes for op in found.simulation.body.ops if op.traffic))
        return found

    monkeypatch.setattr(layouts, "evaluate", watched)
    run(source, machine("none"))
    assert sums[0] == 32 * 16 * 4


@pytest.mark.parametrize(
    ("name", "overlap", "what"),
    [("train_sequence_parallel", "scheduler", "as a ring"), ("train_scan_remat", "async", "split the chain")],
)
def test_whole_models_keep_their_values(machine, name, overlap, what):
    (path,) = cache.modules([f"{name}.sdy"])
    _, done = run(path, machine(overlap, bandwidth=1e8))
    assert what in done
