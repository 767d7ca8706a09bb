"""The shardings that propagation gives the values of custom calls, for hosts whose callbacks ask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jaxlib.mlir import ir

from shardpass.mlir import source
from shardpass.options import Options
from shardpass.pipeline import Phase, default_passes
from shardpass.placement.layout import Annotation, Layout
from shardpass.placement.sharding import Sharding
from shardpass.program import Program
from shardpass.stages import Solved

_MARK = "shardpass.probed"


class Probed(NamedTuple):
    """The call at position `number` of those asked about. A manual axis reads as replicated."""

    number: int
    operands: list[Sharding]
    results: list[Sharding]


def probe(module: ir.Module, calls: Sequence[ir.Operation], options: Options, *, summed: bool = False) -> list[Probed]:
    """Propagate on a copy. A call is listed wherever it is inlined, unless it is dead.

    With `summed`, pending sums are left out of the shardings.
    """
    for index, call in enumerate(calls):
        call.attributes[_MARK] = ir.Attribute.parse(str(index), module.context)
    program = Program(source.clone(module), options)
    for call in calls:
        del call.attributes[_MARK]
    program.run(default_passes(options, last=Phase.PROPAGATE))
    assert isinstance(program.stage, Solved)
    found = []
    for problem in program.stage.problems:
        for node in (node for node in problem.nodes if _MARK in node.op.attrs):
            # A constant has no layout of its own: it is made as the call wants it.
            layouts = (edge.layout if edge else wanted for edge, wanted in zip(node.edges, node.strategy.layouts))
            closed = (Annotation.closed(Layout(each.dims) if summed else each) for each in layouts)
            shardings, count = list(map(problem.signatures.context.devices.sharding, closed)), len(node.op.operands)
            found.append(Probed(node.op.attrs.integer(_MARK), shardings[:count], shardings[count:]))
    return found
