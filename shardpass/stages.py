"""The stages of a program. Each can be written as MLIR, which changes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from jaxlib.mlir import ir

from shardpass.cost.estimate import Economy, Saving
from shardpass.cost.simulation import Simulation
from shardpass.cost.timeline import Simulator
from shardpass.errors import Remark
from shardpass.frontend.exporter import export
from shardpass.frontend.ports import Ports
from shardpass.graph.module import Graph, write
from shardpass.graph.ops import Function
from shardpass.graph.verifier import verify
from shardpass.solve.problem import Problem
from shardpass.solve.signature import Signatures
from shardpass.target.target import Target


@dataclass(frozen=True)
class Annotated:
    """Global shapes, with calls inlined and the annotations of every dialect turned into constraints.

    One of several annotations of a program comes with the `signatures` that they share.
    """

    graph: Graph
    signatures: Signatures | None = field(default=None, kw_only=True)

    def module(self) -> ir.Module:
        return export(self.graph, {})


@dataclass(frozen=True)
class Propagated(Annotated):
    """An annotated program in which every value has a layout: that of its edge in the problem of its function."""

    problems: Sequence[Problem]

    def module(self) -> ir.Module:
        layouts = {value: edge.layout for each in self.problems for value, edge in each.edges_by_origin.items()}
        made = ((new.op, old) for problem in self.problems for new, old in problem.origins.items())
        fused = {value: op.name for op, value in made if op and value.op and value.op.name != op.name}
        return export(self.graph, layouts, fused=fused)


@dataclass(frozen=True)
class Solved:
    """Global shapes, with a strategy for every op: that of its node in the problem of its function."""

    graph: Graph
    problems: Sequence[Problem]

    def module(self) -> ir.Module:
        layouts = {value: edge.made for each in self.problems for value, edge in each.edges_by_origin.items()}
        results = [[node.strategy.layouts[0] for node in problem.results] for problem in self.problems]
        return export(self.graph, layouts, results)


@dataclass(frozen=True)
class PerDevice:
    """The shapes of tiles, with collectives. `ports` are by function.

    `solved` has the decisions behind it, unless it was read from a module that was partitioned already.
    """

    graph: Graph
    ports: Sequence[Ports]
    solved: Solved | None = None
    remarks: tuple[Remark, ...] = ()
    savings: tuple[Saving, ...] = ()
    economies: tuple[Economy, ...] = ()
    _simulations: dict[Function, Simulation] = field(default_factory=dict, compare=False, repr=False)

    def module(self) -> ir.Module:
        return write(self.graph)

    def simulation(self, target: Target, index: int = 0) -> Simulation:
        """That of a function, which is made once."""
        function = self.graph.functions[index]
        if function not in self._simulations:
            shared = self.solved and self.solved.problems[0].signatures.simulator  # it remembers the work of ops
            self._simulations[function] = Simulation(function, shared or Simulator(target, self.graph.devices))
        return self._simulations[function]

    def edited(self) -> PerDevice:
        """What a pass returns that has changed ops in place."""
        return replace(self, _simulations={})

    def with_function(self, index: int, simulated: Simulation, savings: Sequence[Saving]) -> PerDevice:
        """Only the savings of the first function are told."""
        functions = list(self.graph.functions)
        functions[index] = simulated.function
        known = {function: each for function, each in self._simulations.items() if function in functions}
        known[simulated.function] = simulated
        told = self.savings if index else (*self.savings, *savings)
        return replace(self, graph=replace(self.graph, functions=functions), savings=told, _simulations=known)


class Adapted(PerDevice):
    """A copy that is fitted to a back end. Costs and explanations speak of the program that it was made from."""


Stage: TypeAlias = ir.Module | Annotated | Solved | PerDevice
_TITLES = {
    Propagated: "a propagated program",
    Annotated: "an annotated program",
    Solved: "a solved program",
    PerDevice: "a per-device program",
}


def title_of(kind: type) -> str:
    return next((title for base, title in _TITLES.items() if issubclass(kind, base)), "a module")


def verify_stage(stage: Stage) -> None:
    """Its graphs are sound, and no simulation is kept of ops that have changed since."""
    if isinstance(stage, ir.Module):
        return
    solved = [each.function for each in stage.problems] if isinstance(stage, Propagated | Solved) else []
    for function in (*stage.graph.functions, *stage.graph.helpers, *solved):
        verify(function.body)
    if isinstance(stage, PerDevice):
        for kept in stage._simulations.values():
            fresh = Simulation(kept.function, kept.simulator)
            assert (kept.seconds, kept.peak_bytes) == (fresh.seconds, fresh.peak_bytes), "a simulation is stale"
