"""The explanation of one partitioned program, in each of its forms."""

from __future__ import annotations

import json
from dataclasses import asdict

from shardpass.cost.counts import Costs
from shardpass.cost.estimate import Economy, Estimate, Saving, estimate_of
from shardpass.errors import Position, Remark, ShardpassError
from shardpass.explain.advice import advice
from shardpass.explain.events import Events, trace
from shardpass.explain.findings import Collective, Findings, Profile, alike, dearness
from shardpass.explain.page import Page
from shardpass.explain.profile import profile
from shardpass.explain.survey import Survey
from shardpass.explain.text import Text
from shardpass.explain.trials import trials
from shardpass.interpreter import headroom
from shardpass.program import Program
from shardpass.units import counted


class Explanation:
    """Where the time of the entry function goes, and why each collective is there. `str()` gives `--explain`'s text."""

    __slots__ = ("_advise", "_found", "_local", "_program", "_survey", "_tokens")

    def __init__(self, program: Program, advise: bool = False, tokens: int | None = None) -> None:
        if program.per_device is None or program.per_device.solved is None:
            raise ShardpassError("there is nothing to explain without the partition pass")
        if advise and program.target.machine is None:
            raise ShardpassError("advice needs a target with speeds and memory, such as h100")
        self._program, self._local, self._advise = program, program.per_device, advise
        if tokens is not None and (program.target.machine is None or not isinstance(tokens, int) or tokens < 1):
            raise ShardpassError("a rate of tokens needs their count in one step, and a target with speeds")
        self._tokens = tokens
        self._found: Findings | None = None
        with headroom():
            problem = program.per_device.solved.problems[0]
            self._survey = Survey(self._local.graph, problem, self._local.simulation(program.target))

    @property
    def collectives(self) -> tuple[Collective, ...]:
        """Every one, dearest first: by exposed time if the target has speeds, else by bytes."""
        every = (found.collective for found in self._survey.found)
        return tuple(sorted(every, key=lambda each: dearness([each]), reverse=True))

    @property
    def costs(self) -> Costs:
        with headroom():
            return self._program.costs()

    @property
    def estimate(self) -> Estimate | None:
        """None unless the target has speeds."""
        with headroom():
            return estimate_of(self._survey.step) if self._survey.step else None

    @property
    def profile(self) -> Profile | None:
        """Where the time goes; None unless the target has speeds."""
        with headroom():
            return profile(self._survey.step, self._survey.site, self._tokens) if self._survey.step else None

    @property
    def economies(self) -> tuple[Economy, ...]:
        """What is recomputed, offloaded and accumulated, by source line."""
        return self._program.economies

    @property
    def warnings(self) -> tuple[Remark, ...]:
        return self._program.diagnostics("warning")

    def __str__(self) -> str:
        return str(Text(self._findings()))

    def __repr__(self) -> str:
        return f"<shardpass.explain.Explanation of {counted(len(self._survey.found), 'collective')}>"

    def json(self) -> str:
        """An object whose keys are the attributes of the Python values; see docs/explaining.md."""
        findings = self._findings()
        data = {
            "costs": asdict(findings.costs),
            "collectives": [asdict(each) for each in self.collectives],
            "constraints": [asdict(each) for each in findings.trials],
            "estimate": findings.estimate and asdict(findings.estimate) | {"fits": findings.estimate.fits},
            "savings": [asdict(each) for each in findings.savings],
            "advice": findings.advice and asdict(findings.advice),
            "profile": findings.profile and asdict(findings.profile),
            "economies": [asdict(each) for each in findings.economies],
        }
        return json.dumps(data, indent=1) + "\n"

    def html(self) -> str:
        """The page of `--report`. It needs no other file and no network."""
        with headroom():
            return Page(self._local, self._program.diagnostics("remark"), self._survey, self._findings()).html()

    def trace(self) -> str:
        """The simulated step, as JSON in the Trace Event Format, which Perfetto opens."""
        survey = self._survey
        if survey.step is None:
            raise ShardpassError("a trace needs a target with speeds, such as h100")
        with headroom():
            title = f"one device of {self._program.target.name}, simulated"
            return trace(Events(survey.step), title, survey.site, survey.axes)

    def _findings(self) -> Findings:
        """Made when first asked for, since the trials partition the program again."""
        if self._found is None:
            survey, saved = self._survey, dict[tuple[str, Position | None], float]()
            for each in (*survey.problem.savings, *self._local.savings):
                key = each.what, survey.site_at(each.position)
                saved[key] = saved.get(key, 0.0) + each.seconds
            with headroom():
                self._found = Findings(
                    groups=alike((found.collective for found in survey.found), survey.module_file),
                    costs=self.costs,
                    estimate=self.estimate,
                    savings=sorted((Saving(*key, own) for key, own in saved.items()), key=lambda each: -each.seconds),
                    trials=sorted(trials(self._program, survey), key=lambda each: -each.gain),
                    argument_names=[survey.ports[node.op][1] for node in survey.problem.arguments],
                    module_file=survey.module_file,
                    advice=advice(self._program, self._advise),
                    profile=self.profile,
                    economies=self.economies,
                    devices=self._local.graph.devices.size,
                )
        return self._found
