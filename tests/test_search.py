"""The layout search: how near the optimum it comes, and the promises that it keeps."""

import optimality
import pytest
from annotated import module, tensor
from workloads import cache

import shardpass
from shardpass.solve import memos

MESH = 'sdy.mesh @m = <["x"=4]>'


def on(*dims):
    return f"{{sdy.sharding = #sdy.sharding<@m, [{', '.join(dims)}]>}}"


X, ALL = '{"x"}', "{}"


def test_the_search_is_near_the_optimum_and_never_worse_than_propagation():
    rows = [optimality.compare(seed) for seed in range(60)]
    for seed, (propagated, searched, best) in enumerate(rows):
        assert best <= searched * (1 + 1e-9), f"the exhaustive search misses the strategies chosen for seed {seed}"
        assert searched <= propagated * 1.01, seed
    propagated, searched = optimality.mean_ratios(rows)
    assert searched < 1.05 < propagated


@pytest.mark.parametrize("seed", range(8))
def test_searched_layouts_keep_values_and_compute(seed):
    text = optimality.random_module(seed, ops=7)
    result = shardpass.partition(text)
    shardpass.verify(text, result)
    assert result.costs.bytes <= shardpass.partition(text, optimize=0).costs.bytes


def test_a_product_is_not_replicated_to_save_traffic():
    big = "tensor<256x256xf32>"
    text = f"""{MESH}
    func.func @main(%a: {big} {on(ALL, ALL)}, %b: {big} {on(ALL, ALL)}, %c: {big} {on(X, ALL)})
        -> (tensor<f32>, {big}) {{
      %0 = stablehlo.dot %a, %b : ({big}, {big}) -> {big}
      %1 = stablehlo.add %0, %c : {big}
      %zero = stablehlo.constant dense<0.0> : tensor<f32>
      %2 = stablehlo.reduce(%0 init: %zero) applies stablehlo.maximum across dimensions = [0, 1]
          : ({big}, tensor<f32>) -> tensor<f32>
      return %2, %1 : tensor<f32>, {big}
    }}"""
    costs = shardpass.partition(text).costs
    assert costs.flops == 2 * 256**3 / 4
    assert costs.bytes > 0


def sharded_step(layers, width):
    """Each weight is needed whole twice: on the way forward, and on the way back."""
    weight, rows = f"tensor<{width}x{width}xf32>", f"tensor<{4 * width}x{width}xf32>"
    lines, value = [], "%x"
    for step, layer in enumerate([*range(layers), *reversed(range(layers))]):
        lines.append(f"%d{step} = stablehlo.dot {value}, %w{layer} : ({rows}, {weight}) -> {rows}")
        lines.append(f"%t{step} = stablehlo.tanh %d{step} : {rows}")
        value = f"%t{step}"
    weights = ", ".join(f"%w{layer}: {weight} {on(X, ALL)}" for layer in range(layers))
    body = "\n".join(lines)
    return f"""{MESH}
    func.func @main(%x: {rows} {on(X, ALL)}, {weights}) -> ({rows} {on(X, ALL)}) {{
      {body}
      return {value} : {rows}
    }}"""


def test_gathered_weights_do_not_all_stay_alive():
    text, weight = sharded_step(16, 2048), 2048 * 2048 * 4
    kept, default = (shardpass.partition(text, memory_budget=budget).costs for budget in (2**40, None))
    assert kept.peak_memory > 16 * weight
    assert default.peak_memory < 11 * weight
    assert kept.bytes < default.bytes < 2 * kept.bytes


def test_a_budget_is_met_with_as_little_traffic_as_it_takes():
    text, weight = sharded_step(8, 16), 16 * 16 * 4
    results = [shardpass.partition(text, memory_budget=n * weight, combine_bytes=0) for n in (8, 11, 100)]
    assert results[0].costs.peak_memory <= 8 * weight < results[1].costs.peak_memory <= 11 * weight
    assert results[0].costs.bytes > results[1].costs.bytes > results[2].costs.bytes
    shardpass.verify(text, results[0])


def test_repeated_layers_get_the_layouts_of_one():
    few, many = (shardpass.partition(sharded_step(layers, 64), combine_bytes=0).costs for layers in (2, 200))
    assert many.bytes == 100 * few.bytes


def test_most_reshards_that_are_priced_are_never_planned(monkeypatch):
    monkeypatch.setattr(memos, "_kept", {})
    (path,) = cache.modules(["train_8b_scan_64_devices.sdy"])
    planner = shardpass.partition(path, target="h100")._local.solved.problems[0].signatures.context.planner
    assert len(planner.hopeful._prices.keys() - planner._prices.keys()) > len(planner.hopeful._prices) / 2


def test_traffic_avoids_a_slow_axis():
    """Either operand can be gathered, at the same cost in bytes."""
    square = "tensor<64x64xf32>"
    text = f"""sdy.mesh @m = <["x"=2, "y"=2]>
    func.func @main(%a: {square} {on(X, ALL)}, %b: {square} {on(ALL, '{"y"}')}, %c: {square} {on('{"y"}', ALL)})
        -> {square} {{
      %0 = stablehlo.add %a, %c : {square}
      return %0 : {square}
    }}"""
    for slow, kept in (("x", "x"), ("y", "y")):
        result = shardpass.partition(text, links={slow: shardpass.Link(bandwidth=1e8)})
        assert result.result_shardings[0].dims[0].axes[0].name == kept


def test_a_missed_budget_is_told_and_may_fail():
    text = sharded_step(2, 16)
    result = shardpass.partition(text, memory_budget=10)
    (warning,) = result.warnings
    assert f"about {result.costs.peak_memory / 1024:.2f} KiB at the peak" in warning.message
    assert not result.remarks
    assert not shardpass.partition(text, memory_budget=2**30, fail_over_budget=True).warnings
    with pytest.raises(shardpass.ShardpassError, match="above the memory budget of 10"):
        shardpass.partition(text, memory_budget=10, fail_over_budget=True, optimize=0)


def test_a_budget_out_of_reach_buys_no_traffic_that_saves_nothing():
    """The peak is all but entirely an argument that is only passed through."""
    cache = "tensor<4096x4096xf32>"
    text = sharded_step(4, 16).replace("@main(", f"@main(%cache: {cache} {on(ALL, ALL)}, ")
    assert shardpass.partition(text, memory_budget=1).costs == shardpass.partition(text, memory_budget=2**40).costs


def test_a_link_on_no_axis_of_the_mesh_is_told():
    warnings = shardpass.partition(sharded_step(1, 16), links={"q": shardpass.Link(), "x": shardpass.Link()}).warnings
    assert [each.message for each in warnings] == ["the link of axis q has no effect: the mesh axes are x"]


def test_padding_is_not_mistaken_for_replicated_work():
    x, w, y = tensor((8, 302)), tensor((302, 4)), tensor((8, 4))
    text = module((4,), [(x, ",a"), (w, "a,")], [(y, "a,")], f"%y0 = stablehlo.dot %x0, %x1 : ({x}, {w}) -> {y}")
    assert shardpass.partition(text).costs.bytes == 3 * 2 * 4 * 4
    shardpass.verify(text)


def test_a_stack_of_layers_is_not_gathered_whole_before_its_loops():
    (path,) = cache.modules(["train_scan_remat.sdy"])
    plain, searched, roomy = (
        shardpass.partition(path, **options).costs for options in ({"optimize": 0}, {}, {"memory_budget": 2**40})
    )
    assert searched.peak_memory < 0.9 * roomy.peak_memory
    assert searched.bytes < plain.bytes
