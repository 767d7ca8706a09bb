"""The page's pictures, as HTML and SVG: traffic by axis, memory along the program, and the layouts of the ports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape

from shardpass.errors import ShardpassError
from shardpass.explain import wording
from shardpass.explain.findings import Collective
from shardpass.graph.types import Type
from shardpass.placement.notation import hlo
from shardpass.placement.sharding import Sharding
from shardpass.toolkit import TensorLayout
from shardpass.units import size

_WIDTH, _HEIGHT = 600, 150  # of a chart, in its own units
_MAX_PICTURES = 48  # more make the page slow to open, and say nothing new


def traffic_by_axis(collectives: Iterable[Collective]) -> str:
    """A bar for each set of axes that some collective crosses, cut up by kind."""
    received: dict[tuple[str, ...], dict[str, float]] = {}
    for each in collectives:
        kinds = received.setdefault(each.axes, {})
        kinds[each.kind] = kinds.get(each.kind, 0) + each.bytes
    if not received:
        return '<p class="quiet">No device receives anything.</p>'
    rows = sorted(received.items(), key=lambda row: -sum(row[1].values()))
    longest, parts = sum(rows[0][1].values()) or 1, []
    for axes, kinds in rows:
        pieces = "".join(
            f'<i class="{kind}" style="width:{amount / longest:.2%}" title="{kind}: {size(amount)}"></i>'
            for kind, amount in sorted(kinds.items())
        )
        name, total = escape(wording.over(axes)), size(sum(kinds.values()))
        parts.append(f'<code>{name}</code><span class="bar">{pieces}</span><span class="number">{total}</span>')
    used = sorted({kind for kinds in received.values() for kind in kinds})
    legend = "".join(f'<span><i class="swatch {kind}"></i>{kind}</span>' for kind in used)
    return f'<div class="bars">{"".join(parts)}</div><p class="legend">{legend}</p>'


def memory(profile: Sequence[int]) -> str:
    """Each column shows the most that is alive during the ops that it covers, so no peak is lost."""
    columns, peak = min(len(profile), _WIDTH), max(profile)
    steps = []
    for i in range(columns):
        most = max(profile[i * len(profile) // columns : (i + 1) * len(profile) // columns])
        steps.append(f"V{_HEIGHT * (1 - most / (peak or 1)):.1f}H{(i + 1) * _WIDTH / columns:.1f}")
    middle = _WIDTH * (profile.index(peak) + 0.5) / len(profile)
    scale = "".join(f"<span>{size(amount)}</span>" for amount in (peak, peak / 2, 0))
    return (
        f'<div class="memory"><div class="scale">{scale}</div>'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none" role="img" aria-label="Memory by op">'
        f'<path class="area" d="M0 {_HEIGHT}{"".join(steps)}V{_HEIGHT}Z"/>'
        f'<path class="peak" d="M{middle:.1f} 0V{_HEIGHT}"/></svg></div>'
    )


def ports(named: Iterable[tuple[str, Type, Sharding]]) -> str:
    """One picture for all ports of the same type and sharding, the largest first."""
    names: dict[tuple[Type, Sharding], list[str]] = {}
    for name, type, sharding in named:
        names.setdefault((type, sharding), []).append(name)
    weights = Counter({key: key[0].bytes * len(each) for key, each in names.items()})
    cards = []
    for rank, (key, _) in enumerate(weights.most_common()):
        first, *others = map(escape, names[key])
        heading = f"<p>{first}</p>"
        if others:
            heading = f"<details><summary>{first} and {len(others):,} more</summary>{'<br>'.join(others)}</details>"
        picture = _picture(*key) if rank < _MAX_PICTURES else None
        spelled = picture or f"<code>{escape(f'{key[0]!r} {hlo.format(key[1])}')}</code>"
        cards.append(f'<div class="port">{heading}{spelled}</div>')
    return f'<div class="ports">{"".join(cards)}</div>'


def _picture(type: Type, sharding: Sharding) -> str | None:
    try:
        return TensorLayout(type.element, type.shape, sharding)._repr_html_()
    except ShardpassError:  # tokens, quantised elements and manual axes have no picture
        return None
