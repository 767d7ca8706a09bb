"""What must not be merged, inlined, moved or forgotten on the way to the per-device program."""

import re

import pytest
from annotated import collectives, module, tensor
from jaxlib import _jax

import shardpass
from shardpass.pipeline import create

T, BUFFER = tensor((8, 8)), "memref<8x8xf32>"
ROWS, COLUMNS, WHOLE = (T, "a,"), (T, ",a"), (T, ",")


def tagged(**entries):
    return "mhlo.frontend_attributes = {" + ", ".join(f'{key} = "{value}"' for key, value in entries.items()) + "}"


def placed(name, operand, kind):
    attributes = f"has_side_effect = true, {tagged(_xla_buffer_placement=kind)}"
    return f"{name} = stablehlo.custom_call @annotate_device_placement({operand}) {{{attributes}}} : ({T}) -> {T}"


@pytest.mark.parametrize(
    ("target", "ops"),
    [
        ("AllocateBuffer", f"%yN = stablehlo.custom_call @AllocateBuffer() : () -> {T}"),
        ("scratch", f"%yN = stablehlo.custom_call @scratch() : () -> {T}"),
        ("MoveToDevice", f"%yN = stablehlo.custom_call @MoveToDevice(%x0) : ({T}) -> {T}"),
        (
            "Pin",
            f"""%bN = stablehlo.custom_call @Pin(%x0) : ({T}) -> {BUFFER}
            %yN = stablehlo.custom_call @Unpin(%bN) : ({BUFFER}) -> {T}""",
        ),
    ],
    ids=lambda each: each[:14],
)
def test_each_call_makes_a_buffer_of_its_own(target, ops):
    text = module((4,), [WHOLE], [WHOLE] * 2, "\n".join(ops.replace("N", number) for number in "01"))
    assert str(shardpass.partition(text)).count(f"@{target}") == 2


def calling(attributes):
    body = f"""%c = call @aside(%x0, %x1) {{{attributes}}} : ({T}, {T}) -> {T}
      %y0 = call @aside(%c, %x1) {{{attributes}}} : ({T}, {T}) -> {T}"""
    callee = f"""func.func private @aside(%a: {T}, %b: {T}) -> {T} {{
      %0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : ({T}, {T}) -> {T}
      return %0 : {T}
    }}"""
    return module((4,), [ROWS, ROWS], [ROWS], body, callee)


@pytest.mark.parametrize(
    "entries", [{"_xla_stream_annotation": "1"}, {"_xla_compute_type": "host"}, {"inlineable": "false"}], ids=str
)
def test_a_call_that_runs_elsewhere_stays_a_call(entries):
    text = calling(tagged(**entries))
    printed = shardpass.run_passes(text, [create("import-shardings"), create("propagate")])
    for partitioned in (shardpass.partition(text), shardpass.partition(printed)):
        main, *callees = str(partitioned).split("func.func")[1:]
        assert main.count(tagged(**entries)) == len(re.findall(r"call @aside", main)) == len(callees) == 2
        assert collectives(main) == ["all_gather"]  # one, outside both calls
        assert all("(tensor<2x8xf32>, tensor<8x8xf32>)" in each for each in callees)


@pytest.mark.parametrize("form", ["partition", "replica", "wrapped"])
def test_a_kept_call_computes_the_same(form):
    shardpass.verify(calling(tagged(inlineable="false")), form=form)


def test_any_other_call_is_inlined():
    text = str(shardpass.partition(calling(tagged(inlineable="true", mine="kept"))))
    assert "call" not in text
    assert text.count(tagged(mine="kept")) == 2


def on_host(text):
    """The names of the values in the host's memory, in a printed program whose first argument starts there."""
    found = {"%arg0"}
    for result, rest in re.findall(r"(%\w+) = (.*)", text):
        reads_host = bool(found.intersection(re.findall(r"%\w+", rest)))
        assert not (reads_host and collectives(rest)), rest
        if '= "pinned_host"' in rest or (reads_host and '= "device"' not in rest):
            found.add(result)
    return found


@pytest.mark.parametrize(
    ("body", "ends_on_host"),
    [
        (placed("%y0", "%x0", "device"), False),
        (placed("%y0", "%x0", "pinned_host"), True),
        (f"%y0 = stablehlo.optimization_barrier %x0 : {T}", True),
        (f"%r = stablehlo.reverse %x0, dims = [0, 1] : {T}\n" + placed("%y0", "%r", "device"), False),
    ],
    ids=["in", "out", "barrier", "shift"],
)
def test_collectives_work_on_the_device(body, ends_on_host):
    text = module((4,), [ROWS], [COLUMNS], body).replace("{sdy", '{mhlo.memory_kind = "pinned_host", sdy', 1)
    partitioned = str(shardpass.partition(text))
    assert collectives(partitioned)
    assert (re.findall(r"return (%\w+)", partitioned)[-1] in on_host(partitioned)) == ends_on_host
    shardpass.verify(text)


def test_a_value_moves_in_once_to_be_resharded_and_used():
    body = f'%c = sdy.sharding_constraint %x0 <@mesh, [{{}}, {{"a"}}]> : {T}\n' + placed("%y0", "%c", "device")
    text = module((4,), [ROWS], [COLUMNS], body).replace("{sdy", '{mhlo.memory_kind = "pinned_host", sdy', 1)
    assert str(shardpass.partition(text)).count("@annotate_device_placement") == 1


COMPLEX = tensor((8, 8), "complex<f32>")
NOTES = f'{tagged(tag="t")}, my.note = "n"'


@pytest.mark.parametrize("spec", ["a,", ",a"])
@pytest.mark.parametrize(
    ("name", "type", "body"),
    [
        ("fft", COMPLEX, f"%y0 = stablehlo.fft %x0, type = FFT, length = [8] {{{NOTES}}} : ({COMPLEX}) -> {COMPLEX}"),
        (
            "gather",
            T,
            f"""%y0 = "stablehlo.gather"(%x0, %x1) {{{NOTES}, slice_sizes = array<i64: 1, 8>, dimension_numbers =
              #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0],
              index_vector_dim = 1>}} : ({T}, tensor<8xi32>) -> {T}""",
        ),
        (
            "reverse",
            T,
            f"""%r = stablehlo.reverse %x0, dims = [0, 1] : {T}
            %y0 = stablehlo.reverse %r, dims = [0, 1] {{{NOTES}}} : {T}""",
        ),
    ],
    ids=lambda each: each[:7],
)
def test_an_op_that_is_rebuilt_keeps_its_attributes(name, type, body, spec):
    text = str(shardpass.partition(module((4,), [(type, spec), ("tensor<8xi32>", "")], [(type, spec)], body)))
    last = [line for line in text.splitlines() if f"stablehlo.{name}" in line][-1]
    assert 'tag = "t"' in last
    assert 'my.note = "n"' in last


def test_a_rewritten_op_keeps_its_frontend_attributes():
    body = f"""%i = stablehlo.iota dim = 0 : tensor<8xi32>
      %r = stablehlo.reverse %i, dims = [0] : tensor<8xi32>
      %y0 = "stablehlo.gather"(%x0, %r) {{{NOTES}, slice_sizes = array<i64: 1, 8>, dimension_numbers =
        #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>}}
        : ({T}, tensor<8xi32>) -> {T}"""
    text = str(shardpass.partition(module((4,), [COLUMNS], [COLUMNS], body)))
    assert re.search(r'stablehlo\.reverse .*tag = "t"', text)


WIDE = tensor((8, 64))
CHLO = {
    "top_k": (
        [(WIDE, ",a")],
        [(tensor((8, 2)), ","), (tensor((8, 2), "i32"), ",")],
        f"%y0, %y1 = chlo.top_k(%x0, k = 2) : {WIDE} -> (tensor<8x2xf32>, tensor<8x2xi32>)",
    ),
    "erf": ([ROWS], [ROWS], f"%y0 = chlo.erf %x0 {{{tagged(tag='t')}}} : {T} -> {T}"),
    "ragged_dot": (
        [WHOLE, (tensor((4, 8, 64)), "a,,"), (tensor((4,), "i32"), "")],
        [(WIDE, ",")],
        f"""%y0 = "chlo.ragged_dot"(%x0, %x1, %x2) {{ragged_dot_dimension_numbers = #chlo.ragged_dot<
          lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1], lhs_ragged_dimensions = [0],
          rhs_group_dimensions = [0]>, precision_config = [#chlo<precision HIGH>, #chlo<precision HIGH>]}}
          : ({T}, tensor<4x8x64xf32>, tensor<4xi32>) -> {WIDE}""",
    ),
}


@pytest.mark.parametrize("name", CHLO)
def test_a_chlo_composite_is_split_as_its_op_and_stays_a_composite(name):
    text = module((4,), *CHLO[name])
    direct = shardpass.partition(text)
    sent = shardpass.partition(_jax.mlir.serialize_portable_artifact(text, "1.13.3", True))
    assert sent.costs.bytes == direct.costs.bytes
    assert re.findall(r'[ "]chlo\.\w+', str(sent)) == [f'"chlo.{name}'] * (3 if name == "top_k" else 1)  # in rounds
    assert ('tag = "t"' in str(sent)) == (name == "erf")
    if name != "ragged_dot":  # for which the CPU has no kernel
        shardpass.verify(text, sent)


def test_a_composite_that_only_has_the_name_is_inlined():
    callee = f"""func.func private @chlo.top_k.impl(%a: {T}) -> {T} {{
      %0 = stablehlo.sine %a : {T}
      return %0 : {T}
    }}"""
    body = f'%y0 = stablehlo.composite "chlo.top_k" %x0 {{decomposition = @chlo.top_k.impl}} : ({T}) -> {T}'
    assert "stablehlo.sine %arg0 : tensor<2x8xf32>" in str(
        shardpass.partition(module((4,), [ROWS], [ROWS], body, callee))
    )
