"""XLA drops the initial value of a reduction over one element, or over the pieces of an all_to_all. Tiles make both."""

import pytest
from annotated import module, tensor

import shardpass

REDUCERS = [
    *((name, element) for name in ("and", "or", "xor") for element in ("i1", "ui8", "i32")),
    *((name, element) for name in ("add", "multiply") for element in ("i32", "f32", "complex<f32>")),
    ("maximum", "f32"),
    ("minimum", "ui8"),
]


def reduction(name, element, init, result_spec):
    whole, scalar, result = (tensor(shape, element) for shape in ((4, 4, 12), (), (4, 12)))
    body = f"""{init}
      %y0 = stablehlo.reduce(%x0 init: %init) applies stablehlo.{name} across dimensions = [0]
          : ({whole}, {scalar}) -> {result}"""
    return module((4,), [(whole, "a,,"), (scalar, None)], [(result, result_spec)], body)


@pytest.mark.parametrize("result_spec", ["a,", ","])
@pytest.mark.parametrize(("name", "element"), REDUCERS)
def test_an_initial_value_counts_once(name, element, result_spec):
    scalar = tensor((), element)
    shardpass.verify(reduction(name, element, f"%init = stablehlo.convert %x1 : {scalar}", result_spec))


@pytest.mark.parametrize(
    ("name", "element", "neutral"),
    [
        ("and", "i32", "-1"),
        ("and", "ui8", "255"),
        ("xor", "i1", "false"),
        ("add", "complex<f32>", "(0.0, 0.0)"),
        ("multiply", "complex<f32>", "(1.0, 0.0)"),
    ],
)
def test_a_neutral_one_stays_in_the_reduction(name, element, neutral):
    source = reduction(name, element, f"%init = stablehlo.constant dense<{neutral}> : {tensor((), element)}", "a,")
    result = shardpass.partition(source)
    assert str(result).count("stablehlo.constant") == 1
    assert "broadcast_in_dim" not in str(result)


@pytest.mark.parametrize("init", ["(0.0, 1.0)", "(2.0, 0.0)"])
def test_a_complex_constant_is_neutral_only_if_both_parts_are(init):
    constant = f"%init = stablehlo.constant dense<{init}> : tensor<complex<f32>>"
    shardpass.verify(reduction("add", "complex<f32>", constant, ","))


@pytest.mark.parametrize("name", ["add", "maximum", "xor"])
def test_an_initial_value_counts_once_where_the_reduction_widens(name):
    """No back end here runs such a reduction, so the reference converts first."""
    narrow, wide = ([tensor((4, 4, 12), element), tensor((), element)] for element in ("i8", "i32"))
    result = tensor((4, 12), "i32")

    def program(before, operands, types):
        body = f"""{before}
          %y0 = stablehlo.reduce({operands}) across dimensions = [0] : ({", ".join(types)}) -> {result}
          reducer(%p: {wide[1]}, %q: {wide[1]}) {{
            %s = stablehlo.{name} %p, %q : {wide[1]}
            stablehlo.return %s : {wide[1]}
          }}"""
        return module((4,), [(narrow[0], "a,,"), (narrow[1], None)], [(result, "a,")], body)

    converts = "\n".join(f"%w{i} = stablehlo.convert %x{i} : ({narrow[i]}) -> {wide[i]}" for i in range(2))
    shardpass.verify(
        program(converts, "%w0 init: %w1", wide), shardpass.partition(program("", "%x0 init: %x1", narrow))
    )


@pytest.mark.parametrize("form", ["partition", "wrapped"])
@pytest.mark.parametrize("name", ["add", "xor"])
def test_the_reference_of_per_device_code_counts_it_once_too(name, form):
    whole, tile, scalar, row, result = (tensor(shape, "i32") for shape in ((4, 3), (1, 3), (), (3,), (12,)))
    body = f"""%y0 = sdy.manual_computation(%x0, %x1) in_shardings=[<@mesh, [{{"a"}}, {{}}]>, <@mesh, []>]
        out_shardings=[<@mesh, [{{"a"}}]>] manual_axes={{"a"}} (%t: {tile}, %init: {scalar}) {{
      %r = stablehlo.reduce(%t init: %init) applies stablehlo.{name} across dimensions = [0]
          : ({tile}, {scalar}) -> {row}
      sdy.return %r : {row}
    }} : ({whole}, {scalar}) -> {result}"""
    shardpass.verify(module((4,), [(whole, "a,"), (scalar, None)], [(result, "a")], body), form=form)
