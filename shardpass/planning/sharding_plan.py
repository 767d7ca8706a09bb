"""What `shardpass.plan` returns."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from jaxlib.mlir import ir

from shardpass.api import Partitioned
from shardpass.cost.estimate import Economy, Estimate
from shardpass.errors import Remark, ShardpassError
from shardpass.explain import wording
from shardpass.frontend.exporter import export
from shardpass.frontend.to_mhlo import to_mhlo
from shardpass.frontend.to_sdy import to_sdy
from shardpass.graph.cloning import clone
from shardpass.graph.editing import bypass
from shardpass.graph.names import argument_names, result_names
from shardpass.graph.ops import ConstraintOp, walk
from shardpass.interpreter import headroom
from shardpass.mlir import editing, source
from shardpass.mlir.locations import position_of
from shardpass.mlir.printing import printed
from shardpass.pipeline import Phase, default_passes
from shardpass.planning import printing
from shardpass.planning.axis_rules import AxisRules, axis_rules
from shardpass.planning.shardings import Shardings
from shardpass.planning.standalone import InnerConstraint, Specs, best_specs, inner_constraints
from shardpass.program import Program
from shardpass.solve.preparation import propagated
from shardpass.toolkit.specs import Spec
from shardpass.units import Paths, duration, size

if TYPE_CHECKING:
    from shardpass.planning.tracing import Traced

_MAX_ECONOMIES = 8  # lines; the plan's heading must stay short


class ShardingPlan:
    """It can be taken `whole`, as `jit` and `text` do; as `specs` alone; or as `axis_rules`. Each has its estimate.

    `str()` gives the specs as Python, by JAX's names, under comments on the rest.
    """

    def __init__(self, program: Program, devices: Sequence[Any] | None = None, traced: Traced | None = None) -> None:
        assert program.planned is not None
        self._program, self._planned, self._devices, self._traced = program, program.planned, devices, traced
        self.whole = Shardings(program.planned.plans[0], devices, traced)
        """The ports and the estimate of the whole plan."""

    def __repr__(self) -> str:
        return f"<shardpass.ShardingPlan on the mesh {self.whole.axes}>"

    def __str__(self) -> str:
        function = self._planned.planner.function
        lines = [*map(printing.comment, self._heading()), f"mesh = {self.axes}"]
        for side, (title, names) in enumerate((("arguments", argument_names), ("results", result_names))):
            own = names(function)
            keys = [name if name and own.count(name) == 1 else index for index, name in enumerate(own)]
            specs = (str(Spec.of(port)) for port in self.specs.ports(side))
            lines += printing.dictionary(title, list(zip(keys, specs)))
        return "\n".join(lines)

    def _heading(self) -> Iterator[str]:
        def step(estimate: Estimate) -> str:
            words = f"a step of {duration(estimate.seconds)}, {size(estimate.peak_bytes)} on each device"
            return words if self._fits(estimate) else f"{words}, which does not fit"

        alone, whole = self.specs.estimate, self.whole.estimate
        at = Paths([each.position for each in self.constraints] + [each.position for each in self.economies]).at
        yield f"With these alone, simulated on {alone.target}: {step(alone)}"
        for each in self.constraints:
            gains = [f"{each.share:.0%} of the step"] * (each.share > 0) + [size(each.bytes)] * (each.bytes > 0)
            subject = f"the {each.type} made{at(each.position)}"
            yield f"  With XLA's partitioner, save about {' and '.join(gains)} by passing {subject} through"
            yield f"    {each.code}"
        elsewhere = f", on the mesh {wording.mesh(self.whole.axes)}" * (self.whole.axes != self.axes)
        yield f"With the whole plan{elsewhere}: {step(whole)}"
        yield from (f"  {line}" for line in wording.economies(self.economies, at, _MAX_ECONOMIES))
        if written := self.as_written:
            yield f"As it was written: {step(written)}"

    # The specs alone

    @functools.cached_property
    def _specs(self) -> Specs:
        with headroom():
            return best_specs(self._planned)

    @functools.cached_property
    def specs(self) -> Shardings:
        """Shardings of the ports that are chosen to stand alone. Most often they are the whole plan's."""
        return Shardings(self._specs.alone, self._devices, self._traced)

    @property
    def axes(self) -> dict[str, int]:
        return self.specs.axes

    @property
    def mesh(self) -> Any:
        return self.specs.mesh

    @property
    def in_shardings(self) -> Any:
        return self.specs.in_shardings

    @property
    def out_shardings(self) -> Any:
        return self.specs.out_shardings

    @property
    def estimate(self) -> Estimate:
        """For a function, that of the `specs`. For a module, that of the `whole` plan."""
        return (self.specs if self._traced else self.whole).estimate

    @functools.cached_property
    def constraints(self) -> tuple[InnerConstraint, ...]:
        """The few that the specs gain most by, each after those before it."""
        with headroom():
            return tuple(inner_constraints(self._specs, self._planned))

    def axis_rules(self, *names: Any) -> AxisRules:
        """The specs as logical axis rules, given the logical names of each argument's dimensions.

        Each is a pytree like its argument, or a prefix of one, with a tuple or a `PartitionSpec` of names for each
        array. An array with None in their place keeps its spec.
        """
        with headroom():
            return axis_rules(self._specs.alone, names, self._devices, self._of_function("axis rules"))

    # The whole plan

    def jit(self) -> Any:
        """The function with the whole plan, as `jax.jit` gives it. It runs on plain JAX, with nothing left to decide.

        If the plan was made for a count of devices, it takes JAX's, provided that there are so many.
        """
        return self._jitted

    @functools.cached_property
    def _jitted(self) -> Any:
        from shardpass.planning import tracing

        traced = self._of_function("a jitted form")
        devices = self._devices or tracing.devices_for(self._planned.graph.devices.size)
        ports = Shardings(self._planned.plans[0], devices, traced)
        return traced.jitted(self._module_for, ports.in_shardings, ports.out_shardings, bool(self.economies))

    def _module_for(self, platforms: Sequence[str]) -> str:
        """Each device's code inside one manual computation, so it is the code that the estimate is of."""
        from shardpass.planning.tracing import uses_shardy

        assert self._traced is not None
        own, source_ops = self._traced.platform, editing.operations(self._planned.graph.source.operation)
        if own and list(platforms) != [own] and any(op.name == "stablehlo.custom_call" for op in source_ops):
            message = (
                f"the plan has the kernels of the platform {own}; to run it here, plan with platform={platforms[0]!r}"
            )
            raise ShardpassError(message)
        code = self._planned.winner.code
        program = Program(code.graph.source, replace(self._program.options, form="wrapped"))
        graph = replace(code.graph, functions=[replace(each, body=clone(each.body)) for each in code.graph.functions])
        program.stage = replace(code, graph=graph).edited()
        with self._planned.plans[0].named():
            program.run(default_passes(program.options, first=Phase.ADAPT))
        module = program.written()
        return printed(module if uses_shardy() else to_mhlo(module), enable_debug_info=True)

    def text(self, dialect: Literal["sdy", "mhlo"] = "sdy", *, debug_info: bool = False) -> str:
        """The annotated module, for Shardy or with XLA's `mhlo.sharding`."""
        return str(self.module(dialect).operation.get_asm(enable_debug_info=debug_info))

    def module(self, dialect: Literal["sdy", "mhlo"] = "sdy") -> ir.Module:
        """Arguments, results and products are annotated, from which propagation finds the rest."""
        if dialect not in ("sdy", "mhlo"):
            raise ShardpassError(f"the dialect is sdy or mhlo, not {dialect!r}")
        graph = self._planned.graph
        with headroom(), self._planned.plans[0].named():
            function = replace(graph.functions[0], body=clone(graph.functions[0].body))
            problem = propagated(function, self._planned.planner.signatures)
            hints = {op for op in walk(function.body) if isinstance(op, ConstraintOp) and op.constraint.is_planned}
            stated = (*function.body.arguments, *(op.operands[0] for op in hints))
            layouts = {value: problem.edges[value].layout for value in stated if value in problem.edges}
            results = [problem.edges[node.op.result].layout for node in problem.results]
            bypass(function.body, hints)
            graph = replace(graph, functions=[function, *graph.functions[1:]])
            module = export(graph, layouts, [results, *([] for _ in graph.functions[1:])])
            return to_sdy(module) if dialect == "sdy" else to_mhlo(module)

    @property
    def economies(self) -> tuple[Economy, ...]:
        """What the whole plan recomputes, offloads and accumulates, by source line."""
        return self._program.economies

    # What there is to say

    @functools.cached_property
    def as_written(self) -> Estimate | None:
        """With `ignore_annotations`, the step under those annotations, if they are for as many devices."""
        module, devices = self._program.as_written, self._planned.graph.devices.size
        if module is None or editing.count(module, editing.PARTITIONS) != devices:
            return None
        dropped = {"auto": False, "ignore_annotations": False, "fail_over_budget": False}
        unchanged = {"mesh": None, "argument_specs": None, "recompute": False, "microbatch": False, "offload": False}
        program = Program(source.clone(module), replace(self._program.options, **dropped, **unchanged))  # type: ignore[arg-type]
        program.run(default_passes(program.options))
        return Partitioned(program).estimate

    @property
    def remarks(self) -> tuple[Remark, ...]:
        """One for each op that the whole plan computes replicated, for want of a cheaper way."""
        return self._program.diagnostics("remark")

    @property
    def warnings(self) -> tuple[Remark, ...]:
        """For a name in the target's file that matches nothing, a call of unknown work, and specs that do not fit."""
        return (*self._program.diagnostics("warning"), *self.misfits())

    def misfits(self) -> Iterator[Remark]:
        if not self._fits(alone := self.specs.estimate):
            message = (
                f"with the specs alone a device holds {size(alone.peak_bytes)}, which does not fit. "
                "Take the whole plan: plan.jit(), or the annotated module"
            )
            yield Remark(message, position_of(self._planned.planner.function.loc), alone.peak_bytes, "warning")

    def _fits(self, estimate: Estimate) -> bool:
        return estimate.peak_bytes <= (self._program.options.memory_budget or estimate.memory_bytes)

    def _of_function(self, what: str) -> Traced:
        if self._traced is None:
            raise ShardpassError(f"only the plan of a function has {what}; print that of a module")
        return self._traced
