"""The first step: every notation becomes one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from jaxlib.mlir import ir

from shardpass.frontend.importer import import_module
from shardpass.mlir import editing
from shardpass.pipeline import Pass
from shardpass.placement.sharding import count_devices
from shardpass.solve.memos import known_devices
from shardpass.stages import Annotated
from shardpass.transforms.logical.named_calls import mark_named_calls
from shardpass.tune.evaluation import Context


@dataclass(frozen=True)
class ImportShardings(Pass, name="import-shardings"):
    """Inline calls, and turn the annotations of every dialect into constraints over one set of axes.

    With recount, num-partitions takes the place of the count that the module states.
    """

    num_partitions: int | None = None
    open_arguments: tuple[bool, ...] = (True,)
    open_results: tuple[bool, ...] = (True,)
    recount: bool = False

    def apply(self, program: ir.Module, context: Context) -> Annotated:
        if self.recount and self.num_partitions is not None:
            editing.set_count(program, editing.PARTITIONS, count_devices([self.num_partitions]))
        known = partial(known_devices, context.target)
        has, ports = context.target.capabilities, (self.open_arguments, self.open_results)
        graph = import_module(program, self.num_partitions, *ports, devices=known, keeps=has.keeps)
        mark_named_calls(graph, has)
        context.target.check_devices(graph.devices.size)
        return Annotated(graph)
