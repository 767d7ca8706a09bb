"""Runs passes on a program."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import islice, takewhile

from jaxlib.mlir import ir

from shardpass import extensions
from shardpass.cost.counts import Costs
from shardpass.cost.estimate import Economy
from shardpass.errors import Remark, ShardpassError
from shardpass.frontend.importer import import_module
from shardpass.frontend.ports import RESULT_SHARDINGS, check_partition_form, stated_ports
from shardpass.interpreter import headroom
from shardpass.mlir.compat import for_outsiders
from shardpass.mlir.locations import error_from
from shardpass.mlir.source import bytecode_of, clone
from shardpass.options import Options
from shardpass.pipeline import Pass, Phase, contexts, create, default_passes, names_in, phase_of, stages_of
from shardpass.stages import Adapted, Annotated, PerDevice, Propagated, Solved, Stage, title_of
from shardpass.tune.auto import Planned
from shardpass.tune.evaluation import BoundPass, Context, Decided

for _pass in default_passes(Options()):  # passes are imported by name, and every run needs these
    stages_of(type(_pass).apply)

Observer = Callable[[Pass], AbstractContextManager[object]]


class Program:
    """A program on its way through passes. `per_device` is the last such stage, also once it has become MLIR."""

    verifies_each = False  # whether the graph is checked after every pass

    def __init__(self, module: ir.Module, options: Options) -> None:
        self.stage: Stage = module
        self.options = options
        self.target = options.make_target()
        self.contexts: dict[Phase, Context] = {}
        self.per_device: PerDevice | None = None
        self.planned: Planned | None = None
        self.as_written: ir.Module | None = None  # if its annotations were ignored
        self.remarks: list[Remark] = []  # those of passes from outside
        self.history: list[Pass] = []  # the built-in passes that led from MLIR to `per_device`
        self._lent: tuple[ir.Module, bytes] | None = None

    def written(self) -> ir.Module:
        """The program as MLIR, to be looked at."""
        return self.stage if isinstance(self.stage, ir.Module) else self.stage.module()

    @property
    def module(self) -> ir.Module:
        """The program as MLIR. It takes the stage's place only if it has been changed when the next pass starts."""
        if isinstance(self.stage, ir.Module):
            return for_outsiders(self.stage)
        if self._lent is None:
            module = for_outsiders(self.written())
            self._lent = module, bytecode_of(module)
        return self._lent[0]

    @module.setter
    def module(self, module: ir.Module) -> None:
        if self._lent is None or module is not self._lent[0]:
            self.stage = module
            self._lent = None

    def costs(self) -> Costs:
        per_device = self.per_device or PerDevice(import_module(clone(self.module)), ())
        return per_device.simulation(self.target).costs()

    @property
    def economies(self) -> tuple[Economy, ...]:
        """What is done for memory's sake, with what frees most first."""
        stage = self.planned or self.per_device
        return tuple(sorted(stage.economies if stage else (), key=lambda each: -each.bytes))

    def diagnostics(self, severity: str) -> tuple[Remark, ...]:
        code = self.per_device or (self.planned and self.planned.winner.code)
        every = (*self.target.warnings, *(code.remarks if code else ()), *self.remarks)
        return tuple(remark for remark in every if remark.severity == severity)

    def afresh(self) -> Program:
        """The program as it was before the passes of its `history`, which rewrite ops in place."""
        assert self.per_device is not None and self.per_device.solved is not None
        return Program(clone(self.per_device.solved.graph.source), replace(self.options, target=self.target))

    def run(self, passes: Iterable[Pass], observe: Observer = lambda _: nullcontext(), stepwise: bool = False) -> None:
        """Run `passes` in order, each inside the context that `observe` gives for it.

        Those that have run already, to evaluate the winner of a decision, run again only `stepwise`.
        """
        extensions.load_installed()
        pending = deque(passes)
        options = functools.reduce(lambda options, each: each.configure(options), pending, self.options)
        if options is not self.options:
            self.options = options
            self.target = options.make_target()
        self.contexts = contexts(pending, options, self.target, self.verifies_each)
        with headroom():
            while pending:
                pending.extendleft(reversed(self._on_the_way_to(pending[0])))
                each = pending.popleft()
                with observe(each):
                    try:
                        each.run(self)
                        self._take_back()
                        if not stepwise:
                            self._skip_evaluated(pending)
                    except ir.MLIRError as failure:
                        raise error_from(failure, f"in {each.name}: ") from failure

    def apply(self, built_in: Pass) -> None:
        self._take_back()
        for each in self._on_the_way_to(built_in):
            self.apply(each)
        stage = self._as(stages_of(type(built_in).apply).takes, built_in.name)
        if self.per_device is None and isinstance(stage, ir.Module):
            self.history.clear()
        self._arrive(BoundPass(built_in, self.contexts[phase_of(built_in)]).run(stage), [built_in])

    def _arrive(self, stage: Stage, by: Sequence[Pass]) -> None:
        self.stage = stage
        if not isinstance(stage, ir.Module | Adapted):
            self.history += by
        if isinstance(stage, Planned):
            self.planned = stage
        if isinstance(stage, PerDevice) and not isinstance(stage, Adapted):
            self.per_device = stage

    def _skip_evaluated(self, pending: deque[Pass]) -> None:
        if isinstance(self.stage, Decided):
            done = [step.transformation for step in (*self.stage.context.lowering, *self.stage.context.overlap)]
            if list(islice(pending, len(done))) == done:
                skipped = [pending.popleft() for _ in done]
                # A pass that takes the decision itself may never ask for its code, which is made on demand.
                is_taken = pending and Decided in stages_of(type(pending[0]).apply).takes
                self._arrive(self.stage if is_taken else self.stage.winner.code, skipped)

    def _take_back(self) -> None:
        if self._lent and bytecode_of(self._lent[0]) != self._lent[1]:
            self.stage = self._lent[0]
        self._lent = None

    def _on_the_way_to(self, wanted: Pass) -> list[Pass]:
        """The passes that run unasked before one that takes a later stage than the program's."""
        takes = stages_of(type(wanted).apply).takes
        if ir.Module in takes or isinstance(self.stage, takes):
            return []
        names = ["import-shardings"] if isinstance(self.stage, ir.Module) else []
        if takes[0] in (Propagated, Solved) and isinstance(self.stage, Propagated):
            names.append("propagate")
        elif takes[0] in (Propagated, Solved) and isinstance(self.stage, ir.Module | Annotated):
            names += names_in(Phase.PROPAGATE)
        return [create(name) for name in takewhile(wanted.name.__ne__, names)]

    def _as(self, takes: tuple[type, ...], name: str) -> Stage:
        """Any stage can be written, and a module that is partitioned already is a per-device program as it stands."""
        stage = self.stage
        if isinstance(stage, takes):
            return self.stage
        if ir.Module in takes:
            return self.written()
        if PerDevice not in takes:
            raise ShardpassError(
                f"{name} takes {title_of(takes[0])}, but the program is {title_of(type(stage))} already"
            )
        if not isinstance(stage, Annotated) or stage.graph.annotated:
            raise ShardpassError(f"{name} works on a partitioned module, which has {RESULT_SHARDINGS}; partition first")
        check_partition_form(stage.graph.source)
        if self.per_device:  # MLIR does not record padding
            return replace(self.per_device.edited(), graph=stage.graph)
        return PerDevice(stage.graph, stated_ports(stage.graph))
