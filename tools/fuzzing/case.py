"""A generated program in the pieces that shrinking removes, and its text."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fuzzing.annotations import Topology
from fuzzing.tensors import Tensor, names, types
from shardpass.placement.sharding import Sharding

NAME = re.compile(r"%\w+")
NOTE = re.compile(r"«(\d+)»")
"""Stands in an op's attributes for its sharding, which `Case.notes` has or has lost."""

_FORK = re.compile(r"⟦(.*?)¦(.*?)⟧", re.DOTALL)


def fork(source: str, reference: str) -> str:
    """Text that reads one way in the annotated program and another in its one-device equivalent."""
    return f"⟦{source}¦{reference}⟧"


@dataclass(frozen=True, slots=True)
class Port:
    tensor: Tensor
    sharding: Sharding | None = None


@dataclass(frozen=True, slots=True)
class Step:
    """What one family added. Later steps use nothing of it but its `outputs`."""

    family: str
    outputs: tuple[Tensor, ...]
    text: str
    functions: str = ""


@dataclass(frozen=True, slots=True)
class Case:
    seed: int
    topology: Topology
    arguments: tuple[Port, ...]
    steps: tuple[Step, ...]
    results: tuple[Port, ...]
    notes: Mapping[int, str]
    options: Mapping[str, Any]
    is_squeezed: bool = False

    @property
    def source(self) -> str:
        return self._text(r"\1")

    @property
    def reference(self) -> str:
        """The same program without per-device code."""
        return self._text(r"\2")

    def pruned(self) -> Case:
        """Without the steps and arguments that no result needs."""
        needed, steps = {port.tensor.name for port in self.results}, []
        for step in reversed(self.steps):
            if any(tensor.name in needed for tensor in step.outputs):
                steps.append(step)
                needed.update(NAME.findall(step.text))
        arguments = tuple(port for port in self.arguments if port.tensor.name in needed)
        return replace(self, arguments=arguments, steps=tuple(reversed(steps)))

    def _text(self, branch: str) -> str:
        def typed(port: Port) -> str:
            return port.tensor.type + (f" {{{self.topology.on_port(port.sharding)}}}" if port.sharding else "")

        arguments = ", ".join(f"{port.tensor.name}: {typed(port)}" for port in self.arguments)
        results = [port.tensor for port in self.results]
        lines = [
            f"func.func public @main({arguments}) -> ({', '.join(map(typed, self.results))}) {{",
            *(step.text for step in self.steps),
            f"return {names(results)} : {types(results)}",
            "}",
            *(step.functions for step in self.steps if step.functions),
        ]
        body = NOTE.sub(lambda note: self.notes.get(int(note[1]), ""), _FORK.sub(branch, "\n".join(lines)))
        header = f"module attributes {{mhlo.num_partitions = {self.topology.device_count} : i32}} {{"
        return "\n".join([header, *self.topology.declarations(body), body, "}"])
