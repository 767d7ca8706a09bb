"""Clean-up of the graph."""

from __future__ import annotations

from dataclasses import dataclass

from shardpass.pipeline import Pass
from shardpass.rules.lookup import rewrite_for
from shardpass.stages import Annotated, PerDevice, Solved
from shardpass.transforms.logical.ragged_buffers import note_filled_shares
from shardpass.transforms.logical.simplify import simplify
from shardpass.transforms.logical.transposed_products import swap_transposed_products
from shardpass.tune.evaluation import Context


@dataclass(frozen=True)
class Simplify(Pass, name="simplify"):
    """Merge equal ops, drop dead ones, lift loop invariants, and rewrite ops into forms that partition better."""

    def apply(self, program: Annotated | Solved | PerDevice, context: Context) -> Annotated | PerDevice:
        for function in program.graph.functions:
            simplify(function.body, rewrite_for)
            swap_transposed_products(function.body)
            note_filled_shares(function.body)
        return program.edited() if isinstance(program, PerDevice) else Annotated(program.graph)
