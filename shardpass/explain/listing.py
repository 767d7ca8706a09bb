"""A module as text, with the line of each op."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from jaxlib.mlir import ir

from shardpass.graph.ops import COLLECTIVES

_MAX_ELEMENTS = 64  # of a constant that is printed
_DEFINITION = re.compile(r'\s*%[^=]+= "?([\w.-]+)')


class Listing:
    """Lines count from 1. Only ops with results are found."""

    def __init__(self, module: ir.Module, function: str) -> None:
        self.text = str(module.operation.get_asm(large_elements_limit=_MAX_ELEMENTS, large_resource_limit=256))
        self._lines = self.text.split("\n")
        self.ops: list[tuple[Any, int]] = []
        found = ((_DEFINITION.match(line), number) for number, line in enumerate(self._lines, 1))
        self._pair(module.operation, ((match[1], number) for match, number in found if match))
        heading = re.compile(rf'\s*func\.func (\w+ )?@"?{re.escape(function)}"?\(')
        self.signature = next((n for n, line in enumerate(self._lines, 1) if heading.match(line)), 1)

    def collective_lines(self) -> list[int]:
        return [line for op, line in self.ops if op.name in COLLECTIVES]

    def _pair(self, owner: Any, definitions: Iterator[tuple[str, int]]) -> None:
        """Ops are printed in the order of a walk, except for the body of a reduction that `applies` one op."""
        for region in owner.regions:
            for block in region.blocks:
                for view in block.operations:
                    op, line = view.operation, 0
                    if len(op.results):
                        line = next((number for name, number in definitions if op.name.endswith(name)), 0)
                        self.ops.append((op, line))
                    if len(op.regions) and not (op.name.endswith(".reduce") and " applies " in self._lines[line - 1]):
                        self._pair(op, definitions)
