"""The page's picture of the simulated step: compute, network and memory along one axis of time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from itertools import groupby, pairwise

from shardpass.explain.events import CONTROL, FOLDED, WAITING, Event, Events
from shardpass.units import duration, size

_COLUMNS, _HEIGHT = 1200, 100  # of a lane, in its own units: about a pixel a column
_TICKS = 4
_LEGEND = {"product": "products", "kernel": "other kernels", WAITING: "waiting", FOLDED: "more trips of a loop"}


def timeline(events: Events, describe: Callable[[Event], str]) -> str:
    """A column is cut up by the share of its time that each kind takes, so short events are not lost."""
    scale = _COLUMNS / (events.seconds or 1)
    compute = [each for each in events.events if not each.on_network and each.kind != CONTROL]
    network = [each for each in events.events if each.on_network or each.kind == FOLDED]
    peak = max(held for _, held in events.memory)
    ticks = "".join(f"<span>{duration(events.seconds * i / _TICKS)}</span>" for i in range(_TICKS + 1))
    kinds = sorted({each.kind for each in (*compute, *network)}, key=lambda kind: (kind not in _LEGEND, kind))
    legend = "".join(f'<span><i class="swatch {kind}"></i>{_LEGEND.get(kind, kind)}</span>' for kind in kinds)
    return (
        f'<div class="lanes"><span>compute</span>{_svg("Compute", _lane(compute, scale, describe))}'
        f"<span>network</span>{_svg('Network', _lane(network, scale, describe))}"
        f'<div class="scale"><span>{size(peak)}</span><span>memory</span><span>0 B</span></div>'
        f"{_svg('Memory', _curve(events.memory, scale, peak))}"
        f'<span></span><div class="ticks">{ticks}</div></div><p class="legend">{legend}</p>'
    )


def _svg(label: str, shapes: Iterable[str]) -> str:
    box = f'viewBox="0 0 {_COLUMNS} {_HEIGHT}" preserveAspectRatio="none"'
    return f'<svg {box} role="img" aria-label="{label} in time">{"".join(shapes)}</svg>'


def _columns(start: float, end: float) -> range:
    return range(min(int(start), _COLUMNS - 1), min(int(end) + 1, _COLUMNS))


def _lane(events: Sequence[Event], scale: float, describe: Callable[[Event], str]) -> Iterator[str]:
    shares: dict[str, list[float]] = defaultdict(lambda: [0.0] * _COLUMNS)
    for event in events:
        start, end = event.start * scale, event.end * scale
        for column in _columns(start, end):
            shares[event.kind][column] += max(0.0, min(end, column + 1) - max(start, column))
    stacked, paths = [0.0] * _COLUMNS, []
    for kind in sorted(shares, key=lambda kind: (kind == WAITING, kind != "product", kind)):
        stacked = [min(1.0, below + own) for below, own in zip(stacked, shares[kind])]
        paths.append(_area(kind, stacked))
    yield from reversed(paths)  # each covers the foot of the one above it
    for event in events:
        if (width := (event.end - event.start) * scale) >= 1:  # it can be pointed at
            place = f'x="{event.start * scale:.1f}" width="{width:.1f}" height="{_HEIGHT}"'
            yield f"<rect {place}><title>{escape(describe(event))}</title></rect>"


def _curve(memory: Sequence[tuple[float, int]], scale: float, peak: int) -> Iterator[str]:
    """Each column shows the most that is alive during it, so no peak is lost."""
    most = [0] * _COLUMNS
    for (start, held), (end, _) in pairwise([*memory, (_COLUMNS / scale, 0)]):
        for column in _columns(start * scale, max(start, end) * scale):
            most[column] = max(most[column], held)
    yield _area("area", [held / (peak or 1) for held in most])
    yield f'<path class="peak" d="M{most.index(peak) + 0.5} 0V{_HEIGHT}"/>'


def _area(name: str, heights: Sequence[float]) -> str:
    runs = groupby(round(_HEIGHT * (1 - height)) for height in heights)
    return f'<path class="{name}" d="M0 {_HEIGHT}{"".join(f"V{y}h{len(list(run))}" for y, run in runs)}V{_HEIGHT}Z"/>'
