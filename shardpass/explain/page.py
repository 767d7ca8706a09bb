"""The report: one page that needs no other file. All that comes from the module is escaped, or set as text."""

from __future__ import annotations

import json
import re
from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from html import escape
from importlib.resources import files
from string import Template

from jaxlib.mlir import ir

from shardpass.cost.estimate import Estimate
from shardpass.errors import Position, Remark
from shardpass.explain import charts, comparison, profile, tables, wording
from shardpass.explain.events import Event, Events
from shardpass.explain.findings import Cause, Collective, Findings, Source, dearness
from shardpass.explain.listing import Listing
from shardpass.explain.survey import Survey
from shardpass.explain.timelines import timeline
from shardpass.graph.module import write
from shardpass.graph.ops import Op, walk
from shardpass.stages import PerDevice
from shardpass.units import Paths, counted, duration, quantity, size

_MAX_REMARKS = 20  # one screen
_MAX_ROWS = 12  # of a table of where the time goes
_NUMBER = '<th class="number"{}><button>{}</button></th>'
_SORTED = ' aria-sort="descending"'
_HEADINGS = (_NUMBER.format(_SORTED, "Bytes"), _NUMBER.format(_SORTED, "Exposed") + _NUMBER.format("", "Bytes"))


class Page:
    def __init__(self, program: PerDevice, remarks: Sequence[Remark], survey: Survey, findings: Findings) -> None:
        self._program, self._graph, self._survey, self._findings = program, program.graph, survey, findings
        self._said, graph = remarks, program.graph
        name, self._written = graph.functions[0].name, write(graph)  # the listing's ops live as long as the module
        self._input, self._output = Listing(graph.source, name), Listing(self._written, name)
        inputs = self._input_lines()
        self._lines = {
            id(found.collective): (inputs.get(found.user) or self._first_line(found.user), line)
            for found, line in zip(survey.found, self._output.collective_lines())
        }

    def html(self) -> str:
        program, costs, assets = self._program, self._findings.costs, files(__package__)
        script, mesh = assets.joinpath("page.js").read_text("utf-8"), self._graph.devices.grids[0].mesh
        estimate = self._findings.estimate
        types, shardings = (
            (port.type for side in program.ports[0] for port in side),
            (port.sharding for side in program.ports[0] for port in side),
        )
        axes = ", ".join(f"{name}={size}" for name, size in mesh.axes)
        return Template(assets.joinpath("page.html").read_text("utf-8")).substitute(
            style=assets.joinpath("page.css").read_text("utf-8"),
            script=script,
            script_hash=b64encode(sha256(script.encode()).digest()).decode(),
            name=escape(self._graph.attrs.string("sym_name") or self._graph.functions[0].name),
            devices=escape(counted(program.graph.devices.size, "device") + (f": {axes}" if axes else "")),
            bytes=size(costs.bytes),
            collectives=f"{costs.collectives:,.0f}",
            flops=quantity(costs.flops),
            peak_memory=size(estimate.peak_bytes if estimate else costs.peak_memory),
            time=_totals(estimate, self._findings) if estimate else "",
            profile=self._profile(),
            economies=self._economies(),
            step=self._step(),
            plans=comparison.section(self._findings.advice) if self._findings.advice else "",
            rank=_HEADINGS[bool(estimate)],
            remarks=self._remarks(),
            traffic=charts.traffic_by_axis(found.collective for found in self._survey.found),
            constraints=self._constraints(),
            memory=self._largest(estimate) if estimate else self._memory(),
            rows="".join(map(self._row, self._findings.groups)),
            ports=charts.ports(zip(map(" ".join, self._survey.ports.values()), types, shardings)),
            listings=json.dumps({"input": self._input.text, "output": self._output.text}).replace("<", "\\u003c"),
        )

    def _input_lines(self) -> dict[Op, int]:
        """Repeated layers share their locations, so the nth op of a location is taken to be the nth in the text."""
        self._places: dict[ir.Attribute, list[tuple[str, int]]] = {}
        for op, line in self._input.ops:
            self._places.setdefault(op.location.attr, []).append((op.name, line))
        namesakes: dict[tuple[ir.Attribute, str], list[Op]] = {}
        for op in walk(self._survey.problem.function.body):
            if op.loc is not None:
                namesakes.setdefault((op.loc.attr, op.name), []).append(op)
        found: dict[Op, int] = {}
        for (location, name), ops in namesakes.items():
            lines = [line for own, line in self._places.get(location, ()) if own == name]
            if len(lines) == len(ops):
                found.update(zip(ops, lines))
        return found

    def _first_line(self, op: Op) -> int:
        """An inlined op's location names the original as its callee. A port is shown at the signature."""
        if op.loc is None or op in self._survey.ports:
            return self._input.signature
        places = self._places.get(op.loc.attr, [])
        if not places and isinstance(op.loc, ir.CallSiteLoc):
            places = self._places.get(op.loc.callee.attr, [])
        lines = [line for name, line in places if name == op.name] or [line for _, line in places]
        return lines[0] if lines else self._input.signature

    def _remarks(self) -> str:
        remarks = sorted(self._said, key=lambda remark: -remark.bytes)
        items = [f"<li>{escape(each.message)} {_place(each.position)}</li>" for each in remarks[:_MAX_REMARKS]]
        items += [f"<li>and {len(remarks) - _MAX_REMARKS:,} more</li>"] * (len(remarks) > _MAX_REMARKS)
        return f'<ul class="remarks">{"".join(items)}</ul>' if items else ""

    def _constraints(self) -> str:
        findings = self._findings
        blamed = (each for each in findings.trials if each.avoidable)
        lines = [f"{_source(each.source)} {wording.verdict(each, findings)}" for each in blamed]
        return "".join(f"<p>{line}</p>" for line in (*lines, wording.acquittal(findings.trials)) if line)

    def _step(self) -> str:
        step, estimate = self._survey.step, self._findings.estimate
        if step is None or estimate is None:
            return ""
        notes = [escape(wording.by_axis(estimate))] * bool(estimate.exposed_by_axis)
        notes += [
            f"Saved {duration(each.seconds)} {_place(each.position)}: {escape(each.what)}"
            for each in self._findings.savings[:_MAX_REMARKS]
        ]
        return (
            f'<section id="step"><h2>The simulated step <small>{duration(estimate.seconds)}, '
            f"{wording.time_split(estimate)}</small></h2>{timeline(Events(step), self._describe)}"
            f'<div class="legend">{"".join(f"<p>{note}</p>" for note in notes)}</div></section>'
        )

    def _profile(self) -> str:
        if not (found := self._findings.profile):
            return ""
        at = Paths(each.position for each in found.by_line).at
        by_line = tables.html(profile.rows(found.by_line, _MAX_ROWS, lambda place: at(place).removeprefix(" at ")))
        by_scope = (
            f"<section><h2>By name scope</h2>{tables.html(profile.rows(found.by_scope, _MAX_ROWS, None))}</section>"
        )
        sections = f'<section id="time"><h2>Where the time goes</h2>{by_line}</section>'
        return f'<div class="tables">{sections}{by_scope * (len(found.by_scope) > 1)}</div>'

    def _economies(self) -> str:
        if not (listed := self._findings.economies):
            return ""
        lines = wording.economies(listed, Paths(each.position for each in listed).at, _MAX_ROWS)
        items = "".join(f"<li>{escape(line)}</li>" if line[0] == " " else f"<p>{escape(line)}</p>" for line in lines)
        return f'<section id="economies"><h2>What is done to fit in memory</h2>{items}</section>'

    def _describe(self, event: Event) -> str:
        words = f"{event.name}: {duration(event.end - event.start)}"
        if event.op and event.on_network:
            words += f" over {self._survey.axes(event.op)}, {duration(event.exposed)} exposed"
        site = self._survey.site(event.op) if event.op else None
        return f"{words}\n{site}" if site else words

    def _largest(self, estimate: Estimate) -> str:
        rows = "".join(
            f'<span class="number">{size(each.bytes)}</span><code>{escape(each.type)}</code>'
            f"<span>{escape(wording.maker(each, self._findings))} {_place(each.position)}</span>"
            for each in estimate.largest_values
        )
        return (
            f'<h2>Memory <small>{wording.fit(estimate)}</small></h2><div class="values">{rows}</div>'
            f'<p class="legend">{wording.memory_split(estimate)}</p>'
        )

    def _memory(self) -> str:
        step = self._survey.simulation
        body, profile = step.body, [step.argument_bytes + size for size in step.memory.by_op()]
        index = profile.index(max(profile))
        caption = f"{counted(len(body.ops), 'op')}, in order."
        if index < len(body.ops):
            op = body.ops[index]
            caption += f" The peak is at <code>{escape(op.title)}</code> {_place(self._survey.position(op))}"
        return f'<h2>Memory along the program</h2>{charts.memory(profile)}<p class="legend">{caption}</p>'

    def _row(self, group: Sequence[Collective]) -> str:
        first, received = group[0], group[0].bytes * len(group)
        causes, others = wording.shown_causes(first, self._findings.module_file)
        why = "".join(map(_cause, causes)) or f"written in the program {_place(first.position)}"
        why += f'<p class="quiet">and for {others:,} more</p>' * bool(others)
        if choice := first.next_best:
            way = f"{escape(choice.op)} {_place(choice.position)} {escape(wording.layouts(choice))}"
            why += f'<p class="next">Next best: {way}<br>{wording.price(choice)}</p>'
        links = [_links(*self._lines[id(each)]) for each in group if id(each) in self._lines]
        if len(links) > 1:
            links[1:] = [f"<details><summary>{len(links) - 1:,} more</summary>{''.join(links[1:])}</details>"]
        share, detail = self._findings.share(received), wording.repeats(group).replace(" x ", " &times; ")
        cells = (
            f'<td><i class="swatch {first.kind}"></i>{first.kind}</td>',
            f"<td><code>{escape(wording.over(first.axes))}</code></td>",
            self._exposed(group),
            f'<td class="number" data-value="{received}"><b>{size(received)}</b> {share:.0%}'
            f'<span class="bar"><i class="{first.kind}" style="width:{share:.2%}"></i></span>'
            f"<small>{detail}</small></td>",
            f'<td class="number" data-value="{len(group) * first.runs}">{len(group) * first.runs:,}</td>',
            f'<td class="why">{why}</td>',
            f'<td class="links" data-value="{self._lines.get(id(first), (0, 0))[1]}">{"".join(links)}</td>',
        )
        return f"<tr>{''.join(cells)}</tr>\n"

    def _exposed(self, group: Sequence[Collective]) -> str:
        if not (estimate := self._findings.estimate):
            return ""
        exposed, seconds, _ = dearness(group)
        share = exposed / (estimate.seconds or 1)
        return (
            f'<td class="number" data-value="{exposed}"><b>{duration(exposed)}</b> {share:.0%}'
            f'<span class="bar"><i class="waiting" style="width:{share:.2%}"></i></span>'
            f"<small>of {duration(seconds)}</small></td>"
        )


def _totals(estimate: Estimate, findings: Findings) -> str:
    totals = {
        f"step on {escape(estimate.target)}, simulated": duration(estimate.seconds),
        "exposed communication": f"{estimate.exposed_seconds / (estimate.seconds or 1):.0%}",
    }
    if found := findings.profile:
        totals["of the peak flops (MFU)"] = f"{found.flops_utilization:.0%}"
        totals |= {"tokens a second": quantity(found.tokens_per_second)} if found.tokens_per_second else {}
    return "".join(f"<div><dt>{title}</dt><dd>{figure}</dd></div>" for title, figure in totals.items())


def _cause(cause: Cause) -> str:
    change = escape(wording.change(cause))
    if cause.before and cause.after:
        change = f"<code>{escape(cause.before)}</code> &rarr; <code>{escape(cause.after)}</code>"
    sources = "".join(f"<li>{_source(each)} {escape(wording.deed(each))}</li>" for each in cause.sources)
    return (
        f"<p><b>{escape(wording.user(cause))}</b> {_place(cause.site)}<br>"
        f"{escape(cause.type)} {change}</p><ul>{sources}</ul>"
    )


def _source(source: Source) -> str:
    helper = f" through {_place(source.position)}" if source.position != source.site else ""
    return f"<b>{escape(wording.subject(source))}</b> {_place(source.site)}{helper}"


def _place(position: Position | None) -> str:
    """The file's own name and the line; the whole path shows on hovering."""
    if position is None:
        return ""
    short = re.split(r"[/\\]", position.file)[-1] + (f":{position.line}" if position.line else "")
    return f'<span class="place" title="{escape(str(position))}">{escape(short)}</span>'


def _links(input_line: int, output_line: int) -> str:
    return (
        f'<div><a href="#input" data-line="{input_line}">in {input_line}</a> '
        f'<a href="#output" data-line="{output_line}">out {output_line}</a></div>'
    )
