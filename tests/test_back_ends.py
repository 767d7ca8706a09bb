"""Targets that limit the back end: only what they have is emitted, at the price that was planned, and it is right."""

import contextlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
from annotated import one_op, tensor
from fuzzing.examination import Examiner
from fuzzing.generation import aimed, fitted, generate

import shardpass
import shardpass.external
from shardpass.external import interpreter, iree
from shardpass.graph.types import Type
from shardpass.mlir import editing
from shardpass.placement.devices import Devices
from shardpass.spmd.builder import DeviceContext, record, traffic_price
from shardpass.target.files import load

ROOT = Path(__file__).parent.parent
MESH = 'sdy.mesh @m = <["x"=2, "y"=2]>\n'
BACK_ENDS = {
    "gathers": 'collectives = ["all_gather"]',
    "sums": 'collectives = ["all_reduce"]',
    "permutes": 'collectives = ["collective_permute"]',
    "exchanges": 'collectives = ["all_to_all"]\npartition_id = false',
    "halves": 'collectives = ["all_gather", "reduce_scatter"]\nper_axis_collectives = true',
    "words": 'collective_types = ["i32", "f32"]\nreductions = ["add"]',
    "careless": 'out_of_range_indices = false\ninterior_padding = false\nindex_types = ["i32", "i64"]',
}


@pytest.fixture
def target(tmp_path):
    def written(backend, head=""):
        (path := tmp_path / "mine.toml").write_text(f"version = 1\n{head}\n[backend]\n{backend}\n")
        return str(path)

    return written


@pytest.fixture(scope="module")
def examine():
    with contextlib.closing(Examiner(timeout=300)) as examiner:
        yield examiner


def op_names(module):
    return {op.name for op in editing.operations(module.operation)}


def collectives(result):
    return set(re.findall(r"stablehlo\.(all_\w+|reduce_scatter|collective_\w+)", str(result)))


def main(argument, result, body, before='{"x"}, {"y"}', after='{"y"}, {"x"}'):
    def split(dims):
        return f"{{sdy.sharding = #sdy.sharding<@m, [{dims}]>}}"

    signature = f"(%a: tensor<{argument}> {split(before)}) -> (tensor<{result}> {split(after)})"
    return f"{MESH}func.func @main{signature} {{\n{body}\nreturn %r : tensor<{result}>\n}}"


def moved(element="f32", **layouts):
    type = f"4x4x{element}"
    return main(type, type, f"%r = stablehlo.reverse %a, dims = [] : tensor<{type}>", **layouts)


def per_device(op, element="f32", result=(2, 2)):
    """An op of the program's own, from %t to %u, on tiles of 2 x 2."""
    whole, tile = f"{2 * result[0]}x{2 * result[1]}x{element}", f"tensor<{result[0]}x{result[1]}x{element}>"
    layout = '[<@m, [{"x"}, {"y"}]>]'
    body = f"""%r = sdy.manual_computation(%a) in_shardings={layout} out_shardings={layout} manual_axes={{"x", "y"}}
        (%t: tensor<2x2x{element}>) {{
      %u = {op} : (tensor<2x2x{element}>) -> {tile}
      sdy.return %u : {tile}
    }} : (tensor<4x4x{element}>) -> tensor<{whole}>"""
    return main(f"4x4x{element}", whole, body, after='{"x"}, {"y"}')


def collective(kind, rows, attributes="", reduction=None, element="f32"):
    name = "source_target_pairs" if kind == "collective_permute" else "replica_groups"
    attributes += f"{name} = dense<{rows}> : tensor<{len(rows)}x{len(rows[0])}xi64>"
    attributes += ", use_global_device_ids" * (kind in ("all_gather", "all_reduce", "reduce_scatter"))
    scalar = f"tensor<{element}>"
    body = f"({{^bb0(%p: {scalar}, %q: {scalar}): %s = stablehlo.{reduction} %p, %q : {scalar}\n"
    body += f"stablehlo.return %s : {scalar}}})"
    channel = "channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>"
    return f'"stablehlo.{kind}"(%t) <{{{channel}, {attributes}}}> {body if reduction else ""}'


CUTS = "split_dimension = 0 : i64, concat_dimension = 1 : i64, split_count = 2 : i64, "
OWN = {
    "permute": per_device(collective("collective_permute", [[0, 3], [3, 1], [1, 0]])),
    "all_to_all": per_device(collective("all_to_all", [[2, 0], [3, 1]], CUTS), result=(1, 4)),
    "gather": per_device(collective("all_gather", [[0, 2, 1, 3]], "all_gather_dim = 1 : i64, "), result=(2, 8)),
    "maximum": per_device(collective("all_reduce", [[0, 1, 2, 3]], reduction="maximum")),
    "scatter": per_device(
        collective("reduce_scatter", [[0, 1], [2, 3]], "scatter_dimension = 1 : i64, ", "add"), result=(2, 1)
    ),
}


@pytest.mark.parametrize("name", BACK_ENDS)
def test_the_programs_own_collectives_are_made_of_those_that_the_back_end_has(name, target):
    path = target(BACK_ENDS[name])
    for source in OWN.values():
        result = shardpass.partition(source, target=path)
        assert collectives(result) <= set(load(path).capabilities.collectives)
        shardpass.verify(source, result)


@pytest.mark.parametrize(("number", "name"), list(enumerate([*BACK_ENDS, "minimal", "iree"])))
def test_random_programs(number, name, target, examine):
    path = target(BACK_ENDS[name]) if name in BACK_ENDS else name
    for seed in range(100 + 4 * number, 104 + 4 * number):
        case = aimed(generate(seed), path)
        case.options.pop("form", None)
        case.options.pop("partition_id", None)
        assert examine(case) is None, seed


@pytest.mark.parametrize("name", BACK_ENDS)
@pytest.mark.parametrize("kind", ["all_gather", "all_reduce", "reduce_scatter", "all_to_all"])
def test_what_is_priced_is_what_is_emitted(name, kind, target):
    context = DeviceContext(Devices(4), load(target(BACK_ENDS[name])))
    axes, type = context.devices.grids[0].axes, Type((8, 8), "f32")
    dims = {"all_reduce": (), "all_to_all": (0, 1)}.get(kind, (0,))
    code = record(context, (), [type], lambda b, tile: [getattr(b, kind)(tile, *dims, axes)])
    assert all(context.target.has(op.name.partition(".")[2]) for op in code.ops if op.traffic)
    assert traffic_price(code, context.target) == pytest.approx(context.target.collective_price(kind, type.bytes, axes))


@pytest.mark.parametrize("element", ["i1", "ui8", "bf16", "f64", "complex<f32>"])
def test_values_cross_in_the_types_that_the_collectives_take(element, target):
    result = shardpass.partition(moved(element), target=target(BACK_ENDS["words"]))
    assert set(re.findall(r"collective_permute.*-> tensor<(?:\d+x)+(.*)>", str(result))) in ({"i32"}, {"f32"})
    shardpass.verify(moved(element), result)


def test_minimal_adds_no_id_and_no_unsigned_type():
    for seed in range(60):
        case = fitted(aimed(generate(seed), "minimal"), "xla")
        text = str(shardpass.partition(case.source, **case.options))
        assert not re.search(r"stablehlo\.(partition_id|replica_id|all_to_all|collective_)", text)
        assert "partition_id" in case.source or set(re.findall(r"ui\d+", text)) <= set(
            re.findall(r"ui\d+", case.source)
        )


@pytest.mark.parametrize("element", ["ui8", "ui64"])
def test_unsigned_data_is_filled_and_added_up_as_signed(element):
    table, rows, picked = tensor((7, 3), element), tensor((5, 1), element), tensor((5, 3), element)
    numbers = "offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1"
    attributes = f"dimension_numbers = #stablehlo.gather<{numbers}>, slice_sizes = array<i64: 1, 3>"
    source = one_op((4,), "stablehlo.gather", [(table, "a,"), (rows, ",")], [(picked, ",a")], attributes)
    result = shardpass.partition(source, target="minimal", optimize=0)
    assert "<ui" not in str(result)
    shardpass.verify(source, result)


def test_the_contract_lists_every_op_that_is_added():
    section = (ROOT / "docs" / "contract.md").read_text().partition("## What may be added")[2].partition("\n## ")[0]
    rows = [row.split("|")[2] for row in section.splitlines() if row.startswith("| ")]
    listed = {f"stablehlo.{name}" for row in rows for name in re.findall(r"`(\w+)`", row)}
    sources = [(path.read_text(), {}) for path in sorted(ROOT.glob("testdata/*.mlir"))]
    sources += [(case.source, case.options | {"form": "partition"}) for case in map(generate, range(250))]
    added = set()
    for source, options in sources:
        names = op_names(shardpass.partition(source, **options).module)
        added |= names - op_names(shardpass.run_passes(source, []))
    assert added - listed == set()
    assert len(added) > len(listed) / 2


@pytest.mark.parametrize(
    ("backend", "source", "message"),
    [
        ("collectives = []", moved(), r":3:\d+: error: .* the target has no all_gather"),
        ('collectives = ["all_gather"]\npartition_id = false', moved(), r":3:\d+: error: .* use --id-argument"),
        ('missing_ops = ["stablehlo.collective_permute"]', OWN["permute"], r":5:\d+: error: .*missing_ops"),
        (
            "per_axis_collectives = true",
            per_device(collective("all_reduce", [[0, 3], [1, 2]], reduction="add")),
            r":5:\d+: error: .* no collectives across several mesh axes",
        ),
        (
            "dynamic_offsets = false",
            """func.func @main(%a: tensor<4xf32>, %i: tensor<i32>) -> tensor<2xf32> {
              %r = stablehlo.dynamic_slice %a, %i, sizes = [2] : (tensor<4xf32>, tensor<i32>) -> tensor<2xf32>
              return %r : tensor<2xf32>
            }""",
            r":2:\d+: error: stablehlo.dynamic_slice .* no dynamic_offsets",
        ),
        ('collectives = ["all_reduse"]', moved(), r"mine.toml:4:1: error: .*did you mean 'all_reduce'"),
        ('index_types = ["i64"]', moved(), r"mine.toml:4:1: error: .*must hold 'i32'"),
    ],
)
def test_what_cannot_be_expressed_is_refused_at_its_place(backend, source, message, target):
    with pytest.raises(shardpass.ShardpassError, match=message):
        shardpass.partition(source, target=target(backend))


def test_a_back_end_and_a_machine_combine_and_the_later_wins(target):
    both = load(target("fusion = false", 'extends = ["h100", "iree", "minimal"]'))
    assert both.machine.memory_bytes == load("h100").machine.memory_bytes
    assert (both.overlap, both.fusion, both.has("all_to_all"), both.has("all_gather")) == ("none", False, False, True)
    with pytest.raises(shardpass.ShardpassError, match="circle"):
        load(target("", 'extends = ["h100", "mine.toml"]'))


@pytest.mark.parametrize("op", ["chlo.erf %a : {0} -> {0}", "stablehlo.custom_call @mhlo.erf(%a) : ({0}) -> {0}"])
def test_missing_ops_are_expanded(op, target):
    source = main("4x4xf32", "4x4xf32", "%r = " + op.format("tensor<4x4xf32>"))
    result = shardpass.partition(source, target=target('missing_ops = ["chlo.*", "mhlo.*"]'))
    assert "hlo.erf" not in str(result)
    shardpass.verify(main("4x4xf32", "4x4xf32", "%r = chlo.erf %a : tensor<4x4xf32> -> tensor<4x4xf32>"), result)


SLICED = moved(before='{}, {"y"}', after='{"x"}, {"y"}')


@pytest.mark.parametrize("options", [{}, {"id_argument": True}, {"device": 2}])
def test_without_offsets_or_ids(options, target):
    options = options | {"target": target("dynamic_offsets = false\npartition_id = false")}
    result = shardpass.partition(SLICED, **options)
    assert not re.search("dynamic_|partition_id|ui32", str(result))
    assert bool(collectives(result)) == (len(options) == 1)
    assert ("stablehlo.select" in str(result)) == ("device" not in options)
    shardpass.verify(SLICED, **options)


def test_modules_for_each_device_must_be_all_there_and_their_own():
    modules = [str(shardpass.partition(SLICED, device=device)) for device in range(4)]
    with pytest.raises(shardpass.ShardpassError, match="modules of all 4 devices"):
        shardpass.verify(SLICED, modules[0])
    with pytest.raises(shardpass.VerificationError, match="differs on device 3"):
        shardpass.verify(SLICED, [*modules[:3], modules[0].replace("device = 0", "device = 3")])
    with pytest.raises(shardpass.ShardpassError, match="no device 4"):
        shardpass.partition(SLICED, device=4)


def test_the_external_form_has_a_table():
    result = shardpass.partition(OWN["all_to_all"], form="external")
    assert not collectives(result)
    task = {"groups": [[2, 0], [3, 1]], "split_dimension": 0, "concat_dimension": 1, "reduction": None}
    table = json.loads(json.dumps(shardpass.external.table(str(result))))
    assert table == {"shardpass.all_to_all_0": {"kind": "all_to_all", **task}}


@pytest.mark.parametrize("backend", ["interpreter", "iree"])
def test_other_back_ends_tell_right_from_wrong(backend):
    right = str(shardpass.partition(moved("complex<f32>"), target="iree"))
    shardpass.verify(moved("complex<f32>"), right, backend=backend)
    with pytest.raises(shardpass.VerificationError, match="differs"):
        shardpass.verify(moved("complex<f32>"), right.replace("stablehlo.imag", "stablehlo.real"), backend=backend)


@pytest.mark.parametrize("element", ["f8E4M3FN", "f8E5M2", "bf16", "i8", "i1"])
def test_narrow_elements_pass_to_and_from_iree(element):
    shardpass.verify(moved(element), shardpass.partition(moved(element), target="iree"), backend="iree")


@pytest.mark.parametrize("rows", [[7, 1], [8, 9, 1, 0, 8, 6, 0, 4, 0]], ids=["reverse", "gather"])
def test_iree_compiles_what_reads_a_slice(rows):
    """Rows that count down become a slice and a reverse. The others are gathered from each device's own column."""
    indices, result = tensor((len(rows),), "i32"), tensor((3, len(rows), 3))
    source = f"""sdy.mesh @m = <["x"=3]>
    func.func @main(%a: tensor<3x11x3xf32> {{sdy.sharding = #sdy.sharding<@m, [{{}}, {{}}, {{}}]>}})
        -> ({result} {{sdy.sharding = #sdy.sharding<@m, [{{}}, {{}}, {{"x"}}]>}}) {{
      %i = stablehlo.constant dense<{rows}> : {indices}
      %r = "stablehlo.gather"(%a, %i) <{{slice_sizes = array<i64: 3, 1, 3>, dimension_numbers = #stablehlo.gather<
          offset_dims = [0, 2], collapsed_slice_dims = [1], start_index_map = [1], index_vector_dim = 1>}}>
          : (tensor<3x11x3xf32>, {indices}) -> {result}
      return %r : {result}
    }}"""
    shardpass.verify(source, shardpass.partition(source, target="iree"), backend="iree")


def test_elements_that_iree_packs_are_refused_by_name():
    source = "func.func @main(%a: tensor<8xi4>) -> tensor<8xi4> { return %a : tensor<8xi4> }"
    with pytest.raises(shardpass.ShardpassError, match="int4 values cannot be passed to or from IREE"):
        shardpass.verify(source, shardpass.partition(source, target="iree"), backend="iree")


def test_a_device_that_waits_in_vain_is_an_error():
    full = str(shardpass.partition(OWN["maximum"], form="external"))
    idle = re.sub(r"call @shardpass.all_reduce_0\((%\w+)\).*", r"stablehlo.abs \1 : tensor<2x2xf32>", full)
    with pytest.raises(shardpass.ShardpassError, match="waits for ever for device 3"):
        interpreter.Executable(full, full, full, idle).run([[np.ones((2, 2), np.float32)] * 4])


def test_iree_is_kept_from_merging_pads():
    source = """func.func @main(%a: tensor<2xf32>, %z: tensor<f32>) -> tensor<4xf32> {
      %0 = stablehlo.pad %a, %z, low = [0], high = [0], interior = [1] : (tensor<2xf32>, tensor<f32>) -> tensor<3xf32>
      %1 = stablehlo.pad %0, %z, low = [0], high = [1], interior = [0] : (tensor<3xf32>, tensor<f32>) -> tensor<4xf32>
      return %1 : tensor<4xf32>
    }"""
    executable = iree.Executable(shardpass.partition(source, target="iree").module)
    assert executable.run([[np.float32([1, 2])], [np.float32(0)]])[0][0].tolist() == [1, 0, 2, 0]


@pytest.mark.parametrize("rows", [[[0, 1, 2], [3, 4, 5]], [[0, 3], [1, 4], [2, 5]]])
def test_a_collective_of_the_program_may_keep_to_an_axis_of_its_second_mesh(rows):
    tile, layout = "tensor<2x2xf32>", '[<@m, [{"x"}, {"y"}]>]'
    source = f"""sdy.mesh @first = <["x"=3, "y"=2]>
    sdy.mesh @m = <["x"=2, "y"=3]>
    func.func @main(%a: tensor<4x6xf32> {{sdy.sharding = #sdy.sharding<@first, [{{"y"}}, {{"x"}}]>}})
        -> tensor<4x6xf32> {{
      %r = sdy.manual_computation(%a) in_shardings={layout} out_shardings={layout} manual_axes={{"x", "y"}}
          (%t: {tile}) {{
        %u = {collective("all_reduce", rows, reduction="add")} : ({tile}) -> {tile}
        sdy.return %u : {tile}
      }} : (tensor<4x6xf32>) -> tensor<4x6xf32>
      return %r : tensor<4x6xf32>
    }}"""
    result = shardpass.partition(source, per_axis_collectives=True)
    assert str(result).count("stablehlo.all_reduce") == 1
    shardpass.verify(source, result)
