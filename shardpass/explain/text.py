"""What `--explain` prints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardpass.cost.estimate import Estimate, LiveValue
from shardpass.errors import Position
from shardpass.explain import comparison, profile, tables, wording
from shardpass.explain.findings import Collective, Findings, dearness, identity
from shardpass.units import Paths, counted, duration, quantity, size

_MAX_LISTED = 3  # values, and savings: the opening must stay a few lines
_MAX_ROWS = 8  # of each table of where the time goes


class Text:
    def __init__(self, findings: Findings) -> None:
        self._findings, self._at = findings, Paths(_positions(findings)).at
        self._cleared = {identity(each.source, findings.module_file) for each in findings.trials if not each.avoidable}

    def __str__(self) -> str:
        findings, costs, estimate = self._findings, self._findings.costs, self._findings.estimate
        lines = [*self._opening(estimate)] if estimate else []
        lines += wording.economies(findings.economies, self._at, _MAX_LISTED)
        lines += [
            f"{wording.subject(trial.source)}{self._at(trial.source.site)} {wording.verdict(trial, findings)}"
            for trial in findings.trials
            if trial.avoidable
        ]
        lines += filter(None, [wording.acquittal(findings.trials)])
        if findings.advice:
            lines += comparison.lines(findings.advice)
        lines += [line for rank, group in enumerate(findings.groups, 1) for line in self._entry(rank, group)]
        memory = "" if estimate else f", {size(costs.peak_memory)} of memory at the peak"
        lines.append(
            f"One device: {size(costs.bytes)} received in {counted(costs.collectives, 'collective')}, "
            f"{quantity(costs.flops)} flops{memory}"
        )
        return "\n".join(map(_printable, lines))

    def _opening(self, estimate: Estimate) -> Iterator[str]:
        yield f"Step on {estimate.target}, simulated: {duration(estimate.seconds)}, {wording.time_split(estimate)}"
        if found := self._findings.profile:
            yield profile.summary(found, self._findings.devices)
            by_line = profile.rows(found.by_line, _MAX_ROWS, lambda position: self._at(position).removeprefix(" at "))
            yield from (f"  {line}" for line in tables.aligned(by_line))
            if len(found.by_scope) > 1:
                yield from (f"  {line}" for line in tables.aligned(profile.rows(found.by_scope, _MAX_ROWS, None)))
        if estimate.exposed_by_axis:
            yield wording.by_axis(estimate)
        yield f"Memory {wording.fit(estimate)}: {wording.memory_split(estimate)}"
        alike: dict[LiveValue, list[LiveValue]] = {}
        for value in estimate.largest_values:
            alike.setdefault(replace(value, argument=None), []).append(value)
        for value, *others in list(alike.values())[:_MAX_LISTED]:
            maker = wording.maker(value, self._findings) + self._at(value.position)
            yield f"  {size(value.bytes)} {value.type}: {maker}" + f", and {len(others)} alike" * bool(others)
        savings = self._findings.savings
        for saving in savings[:_MAX_LISTED]:
            yield f"Saved {duration(saving.seconds)}{self._at(saving.position)}: {saving.what}"
        if rest := savings[_MAX_LISTED:]:
            yield f"Saved {duration(sum(each.seconds for each in rest))} by {counted(len(rest), 'other change')}"

    def _entry(self, rank: int, group: Sequence[Collective]) -> Iterator[str]:
        findings, at = self._findings, self._at
        first, received = group[0], group[0].bytes * len(group)
        cost = f"{size(received)} ({findings.share(received):.0%})"
        if findings.estimate:
            exposed, seconds, _ = dearness(group)
            cost = f"{wording.timed(exposed, findings.estimate)} exposed of {duration(seconds)}, {size(received)}"
        heading = f"{rank}. {first.kind} over {wording.over(first.axes)}: {cost}"
        yield ", ".join(filter(None, (heading, wording.repeats(group))))
        causes, others = wording.shown_causes(first, findings.module_file)
        if not causes:
            yield f"   written in the program{at(first.position)}, on {first.type}"
        for cause in causes:
            yield f"   for {wording.user(cause)}{at(cause.site)}"
            yield f"     {cause.type} {wording.change(cause)}"
            for source in cause.sources:
                cleared = source.what == "constraint" and identity(source, findings.module_file) in self._cleared
                yield f"     - {wording.subject(source)}{at(source.site)} {wording.deed(source)}" + (
                    " (not to blame)" * cleared
                )
        if others:
            yield f"   and for {others} more"
        if choice := first.next_best:
            yield f"   next best: {choice.op}{at(choice.position)} {wording.layouts(choice)}"
            yield f"     {wording.price(choice)}"


def _positions(findings: Findings) -> Iterator[Position | None]:
    yield from (each.position for each in findings.savings)
    yield from (each.position for each in findings.economies)
    yield from (each.position for each in (findings.profile.by_line if findings.profile else ()))
    yield from (each.position for each in (findings.estimate.largest_values if findings.estimate else ()))
    yield from (each.source.site for each in findings.trials)
    for first, *_ in findings.groups:
        yield from (first.position, first.next_best.position if first.next_best else None)
        yield from (cause.site for cause in first.causes)
        yield from (source.site for cause in first.causes for source in cause.sources)


def _printable(line: str) -> str:
    """A name from the module cannot start a line of its own or steer the terminal."""
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
