"""The best plan for each of several device counts or memory budgets: as a table, and as a page with plots."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from html import escape
from importlib.resources import files
from typing import NamedTuple

from jaxlib.mlir import ir

from shardpass.cost.estimate import Estimate
from shardpass.explain import tables, wording
from shardpass.mlir.source import clone
from shardpass.options import Options
from shardpass.pipeline import Phase, default_passes
from shardpass.program import Program
from shardpass.tune.refusal import NothingFitsError
from shardpass.units import duration, size

_WIDTH, _HEIGHT, _MARGIN = 480, 260, 36  # of a plot, in its own units
_COLUMNS = {"simulated step": 14, "exposed": 8, "memory": 10, "efficiency": 10}  # with widths, as rows come one by one


class _Point(NamedTuple):
    """Without an `estimate`, the `note` says why there is no plan; with one, it has the mesh and the economies."""

    setting: int
    estimate: Estimate | None
    note: str


class Sweep:
    """The `settings` are counts of devices, or else budgets `of_memory`."""

    def __init__(self, settings: Sequence[int], of_memory: bool) -> None:
        self.settings, self._of_memory = settings, of_memory
        self._title = "allowed" if of_memory else "devices"
        self._spell: Callable[[int], str] = size if of_memory else str
        self._widths = [max(map(len, (self._title, *map(self._spell, settings)))), *_COLUMNS.values(), 0]
        self._points: list[_Point] = []

    def heading(self) -> str:
        return self._line(self._rows()[0])

    def row(self, module: ir.Module, options: Options, setting: int) -> str:
        options = (
            replace(options, memory_budget=setting) if self._of_memory else replace(options, num_partitions=setting)
        )
        program, (*passes, planning) = Program(clone(module), options), default_passes(options, last=Phase.ANNOTATE)
        try:
            program.run([*passes, replace(planning, advise=False)])  # type: ignore[type-var]
        except NothingFitsError as error:
            self._points.append(_Point(setting, None, error.message.partition(". ")[0]))
        else:
            assert program.planned is not None
            mesh = wording.mesh(dict(program.planned.graph.devices.grids[0].mesh.axes))
            means = dict.fromkeys(each.what for each in program.economies if each.bytes or each.seconds)
            self._points.append(_Point(setting, program.planned.plans[0].estimate, ", ".join((mesh, *means))))
        return self._line(self._rows()[-1])

    def _line(self, cells: Sequence[str]) -> str:
        return "  ".join(map(str.ljust, cells, self._widths)).rstrip()

    def _rows(self) -> tables.Rows:
        """Efficiency is the device time of the first that fits, over that of this one."""
        rows = [[self._title, *_COLUMNS, "mesh"]]
        spent = {n: step.seconds * (1 if self._of_memory else n) for n, step, _ in self._points if step}
        for setting, step, note in self._points:
            figures = ["-"] * len(_COLUMNS)
            if step:
                efficiency = f"{next(iter(spent.values())) / spent[setting] if step.seconds else 1:.0%}"
                figures = [duration(step.seconds), duration(step.exposed_seconds), size(step.peak_bytes), efficiency]
            rows.append([self._spell(setting), *figures, note])
        return rows

    def page(self, name: str) -> str:
        """It needs no other file."""
        fitting = {each.setting: each.estimate for each in self._points if each.estimate}
        title, plots = f"{escape(name)} <small>simulated</small>", ""
        if fitting:
            (least, first), times = next(iter(fitting.items())), [each.seconds for each in fitting.values()]
            ideal = [min(times) if self._of_memory else first.seconds * least / each for each in fitting]
            room = [each if self._of_memory else first.memory_bytes for each in fitting]
            guides = ("the quickest", "what is allowed") if self._of_memory else ("perfect scaling", "what it has")
            axis = _Axis(list(fitting), self._spell, "memory allowed" if self._of_memory else "devices")
            seconds = _plot(axis, times, ideal, duration)
            memory = _plot(axis, [each.peak_bytes for each in fitting.values()], room, size)
            title = f"{escape(name)} <small>on {escape(first.target)}, simulated</small>"
            plots = (
                f'<div class="pair"><section><h2>Step time <small>dashed: {guides[0]}</small></h2>{seconds}</section>'
                f"<section><h2>Memory of one device <small>dashed: {guides[1]}</small></h2>{memory}</section></div>"
            )
        style = files("shardpass.explain").joinpath("page.css").read_text("utf-8")
        return (
            f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>{escape(name)}: shardpass sweep'
            f"</title><style>{style}</style></head>\n<body><h1>{title}</h1>{plots}\n"
            f"<section>{tables.html(self._rows())}</section></body></html>\n"
        )


class _Axis(NamedTuple):
    settings: list[int]
    spell: Callable[[int], str]
    title: str


def _plot(axis: _Axis, values: Sequence[float], guide: Sequence[float], spell: Callable[[float], str]) -> str:
    """Settings are on a logarithmic scale, and values on a linear one from 0."""
    counts = axis.settings
    span, top, floor = math.log(counts[-1] / counts[0]) or 1, max(*values, *guide) or 1, _HEIGHT - _MARGIN
    xs = [_MARGIN + (_WIDTH - 2 * _MARGIN) * math.log(count / counts[0]) / span for count in counts]

    def y(value: float) -> float:
        return floor - (floor - _MARGIN / 2) * value / top

    def line(kind: str, own: Sequence[float]) -> str:
        return f'<path class="{kind}" d="M{"L".join(f"{x:.1f} {y(value):.1f}" for x, value in zip(xs, own))}"/>'

    marks = "".join(
        f'<circle cx="{x:.1f}" cy="{y(value):.1f}" r="3"/>'
        f'<text x="{x:.1f}" y="{y(value) - 7:.1f}">{spell(value)}</text>'
        f'<text x="{x:.1f}" y="{floor + 15}">{axis.spell(count)}</text>'
        for x, count, value in zip(xs, counts, values)
    )
    return (
        f'<svg class="plot" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img"><path d="M0 {floor}H{_WIDTH}"/>'
        f"{line('guide', guide)}{line('measured', values)}{marks}"
        f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 4}">{axis.title}</text></svg>'
    )
