"""Probes of the ops that partitioning adds beside collectives, alone and in whole programs."""

from __future__ import annotations

from shardpass.conformance.probe import Data, Limit, Probe, per_device, without
from shardpass.target.capabilities import INDEX_TYPES
from shardpass.target.target import Target

_FENCED = ("scatter", "gather", "reverse", "dynamic_slice", "dynamic_update_slice", "pad", "concatenate", "sort")
_TILE = "4xi32"
_ID = """%id = stablehlo.partition_id : tensor<ui32>
      %i = stablehlo.convert %id : (tensor<ui32>) -> tensor<i32>"""
_FIRST = """%first = stablehlo.slice %x [0:1] : (tensor<4xi32>) -> tensor<1xi32>
      %n = stablehlo.reshape %first : (tensor<1xi32>) -> tensor<i32>"""
# The data lies in [-2, 2], so these indices pass both ends.
_STRAY = """%far = stablehlo.multiply %x, %x : tensor<4xi32>
      %farther = stablehlo.multiply %far, %x : tensor<4xi32>
      %at = stablehlo.reshape %farther : (tensor<4xi32>) -> tensor<4x1xi32>"""

# By name: the key that is switched off, and the code.
_SWITCHED = {
    "partition-id": (
        "partition_id",
        f"""{_ID}
      %ids = stablehlo.broadcast_in_dim %i, dims = [] : (tensor<i32>) -> tensor<4xi32>
      %y = stablehlo.add %x, %ids : tensor<4xi32>""",
    ),
    "slice-at-id": (
        "dynamic_offsets",
        f"""{_ID}
      %part = stablehlo.dynamic_slice %x, %i, sizes = [2] : (tensor<4xi32>, tensor<i32>) -> tensor<2xi32>
      %minus = stablehlo.negate %x : tensor<4xi32>
      %y = stablehlo.dynamic_update_slice %minus, %part, %i
          : (tensor<4xi32>, tensor<2xi32>, tensor<i32>) -> tensor<4xi32>""",
    ),
    "gather-out-of-range": (
        "out_of_range_indices",
        f"""{_STRAY}
      %y = "stablehlo.gather"(%x, %at) {{slice_sizes = array<i64: 1>, dimension_numbers =
          #stablehlo.gather<collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>}}
          : (tensor<4xi32>, tensor<4x1xi32>) -> tensor<4xi32>""",
    ),
    "scatter-out-of-range": (
        "out_of_range_indices",
        f"""{_STRAY}
      %y = "stablehlo.scatter"(%x, %at, %far) ({{
        ^bb0(%a: tensor<i32>, %b: tensor<i32>):
          %c = stablehlo.add %a, %b : tensor<i32>
          stablehlo.return %c : tensor<i32>
      }}) {{scatter_dimension_numbers =
          #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}}
          : (tensor<4xi32>, tensor<4x1xi32>, tensor<4xi32>) -> tensor<4xi32>""",
    ),
    "interior-padding": (
        "interior_padding",
        """%seven = stablehlo.constant dense<7> : tensor<i32>
      %wide = stablehlo.pad %x, %seven, low = [0], high = [0], interior = [1]
          : (tensor<4xi32>, tensor<i32>) -> tensor<7xi32>
      %wider = stablehlo.pad %wide, %seven, low = [1], high = [1], interior = [0]
          : (tensor<7xi32>, tensor<i32>) -> tensor<9xi32>
      %y = stablehlo.slice %wider [2:6] : (tensor<9xi32>) -> tensor<4xi32>""",
    ),
}
_CONTROL_FLOW = {
    "if": f"""{_FIRST}
      %zero = stablehlo.constant dense<0> : tensor<i32>
      %test = stablehlo.compare GT, %n, %zero : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %y = "stablehlo.if"(%test) ({{
        %minus = stablehlo.negate %x : tensor<4xi32>
        stablehlo.return %minus : tensor<4xi32>
      }}, {{
        stablehlo.return %x : tensor<4xi32>
      }}) : (tensor<i1>) -> tensor<4xi32>""",
    "while": """%zero = stablehlo.constant dense<0> : tensor<i32>
      %trips, %y = stablehlo.while(%i = %zero, %sum = %x) : tensor<i32>, tensor<4xi32>
      cond {
        %three = stablehlo.constant dense<3> : tensor<i32>
        %test = stablehlo.compare LT, %i, %three : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %test : tensor<i1>
      } do {
        %one = stablehlo.constant dense<1> : tensor<i32>
        %next = stablehlo.add %i, %one : tensor<i32>
        %twice = stablehlo.add %sum, %sum : tensor<4xi32>
        stablehlo.return %next, %twice : tensor<i32>, tensor<4xi32>
      }""",
}


def plain_probe(devices: int) -> Probe:
    """It tests only the form."""
    source = per_device(devices, _TILE, _TILE, "%y = stablehlo.add %x, %x : tensor<4xi32>")
    return Probe("form/no-collective", source, "small", lambda target: [])


def added_code_probes(devices: int) -> list[Probe]:
    return [
        *(_index_type(devices, element) for element in INDEX_TYPES if element != "i32"),
        *(_switched(devices, name, *entry) for name, entry in _SWITCHED.items()),
        *(_control_flow(devices, name, code) for name, code in _CONTROL_FLOW.items()),
    ]


def program_probe(name: str, source: str, data: Data) -> Probe:
    """Each op has been tried alone, so what fails here is a fault of the back end's optimiser."""

    def limits(target: Target) -> list[Limit]:
        fences: list[Limit] = [{"fenced_ops": [*target.capabilities.fenced_ops, f"stablehlo.{op}"]} for op in _FENCED]
        return [*fences, {"interior_padding": False}, {"out_of_range_indices": False}, {"dynamic_offsets": False}]

    return Probe(f"program/{name}", source, data, limits, optimize=1)


def _switched(devices: int, name: str, key: str, code: str) -> Probe:
    def is_used(target: Target) -> bool:
        return bool(getattr(target.capabilities if hasattr(target.capabilities, key) else target, key))

    source = per_device(devices, _TILE, _TILE, code)
    return Probe(f"added/{name}", source, "small", lambda target: [{key: False}], is_used)


def _control_flow(devices: int, name: str, code: str) -> Probe:
    def limits(target: Target) -> list[Limit]:
        return [without("added_control_flow", target.capabilities.added_control_flow, name)]

    source = per_device(devices, _TILE, _TILE, code)
    return Probe(f"added/{name}", source, "small", limits, lambda t: t.capabilities.may_add(name), is_own=True)


def _index_type(devices: int, element: str) -> Probe:
    def limits(target: Target) -> list[Limit]:
        return [without("index_types", target.capabilities.index_types, element)]

    code = f"""%sizes = stablehlo.abs %x : tensor<4xi32>
      %own = stablehlo.convert %sizes : (tensor<4xi32>) -> tensor<4x{element}>
      %places = stablehlo.iota dim = 0 : tensor<4x{element}>
      %sums = stablehlo.add %own, %places : tensor<4x{element}>
      %test = stablehlo.compare LT, %own, %places : (tensor<4x{element}>, tensor<4x{element}>) -> tensor<4xi1>
      %chosen = stablehlo.select %test, %sums, %own : tensor<4xi1>, tensor<4x{element}>
      %y = stablehlo.convert %chosen : (tensor<4x{element}>) -> tensor<4xi32>"""
    source = per_device(devices, _TILE, _TILE, code)
    name = f"added/index-{element}"
    return Probe(name, source, "small", limits, lambda t: element in t.capabilities.index_types, is_own=True)
