"""Control flow in per-device code, which devices along the manual axes may take in different ways.

A collective that shardpass adds there has its groups within the other axes, so all of a group get to it together. But a
permute has no groups, and XLA's CPU runtime waits in it for every device. So a gather takes its place.
"""

from __future__ import annotations

from dataclasses import replace

from shardpass.analysis.loops import counted
from shardpass.graph.editing import Replacement, substitute
from shardpass.graph.exchange import Exchange
from shardpass.graph.ops import BRANCHES, WHILE, Block, Op
from shardpass.spmd.builder import DeviceBuilder, DeviceContext
from shardpass.spmd.substitutes import LackingError, Substitutes

_PERMUTE = "collective_permute"


def may_diverge(op: Op) -> bool:
    return bool(op.manual) and (op.name in BRANCHES or (op.name == WHILE and counted(op) is None))


def replace_permutes(block: Block, context: DeviceContext) -> None:
    """Only those that shardpass has added, and only if the back end has another collective to make them of."""
    devices, has = context.devices, context.target.capabilities
    has = replace(has, collectives=tuple(kind for kind in has.collectives if kind != _PERMUTE))

    def gathered(op: Op) -> Replacement | None:
        if not op.traffic or op.name != f"stablehlo.{_PERMUTE}" or not context.target.is_wired(op.traffic.axes):
            return None
        b = DeviceBuilder(context)
        b.loc = op.loc
        exchange = Exchange.of(_PERMUTE, op.attrs, None, devices.replicas, devices.size)
        try:
            arrived = Substitutes(b, devices, has, op.traffic.axes, b.coordinate).run(exchange, op.operands[0])
        except LackingError:
            return None
        for each in b.ops:
            each.traffic = each.traffic and op.traffic._replace(axes=each.traffic.axes)
        return Replacement(b.ops, [arrived])

    substitute(block, {}, gathered)
