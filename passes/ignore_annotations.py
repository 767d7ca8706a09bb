"""For planning afresh."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxlib.mlir import ir

from shardpass.frontend.exporter import export
from shardpass.frontend.importer import import_module
from shardpass.mlir import editing
from shardpass.mlir.source import clone
from shardpass.pipeline import Pass
from shardpass.solve.memos import known_devices
from shardpass.tune.evaluation import Context
from shardpass.tune.lifting import without_annotations


@dataclass(frozen=True)
class IgnoreAnnotations(Pass, name="ignore-annotations"):
    """Remove the shardings of the ports, and the constraints. Manual regions stay, and with them their mesh."""

    def run(self, program: Any) -> None:
        program.as_written = clone(program.written())
        program.apply(self)
        editing.set_count(program.as_written, editing.PARTITIONS, editing.count(program.written(), editing.PARTITIONS))

    def apply(self, program: ir.Module, context: Context) -> ir.Module:
        attributes = program.operation.attributes
        if editing.PARTITIONS in attributes and editing.count(program, editing.PARTITIONS) == 1:
            del attributes[editing.PARTITIONS]  # JAX does not count the abstract mesh of a constraint
        known, keeps = partial(known_devices, context.target), context.target.capabilities.keeps
        return export(without_annotations(import_module(program, devices=known, keeps=keeps)), {})
