"""Advice in words: the plans side by side, and the changes that gain most."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape

from shardpass.explain import tables, wording
from shardpass.explain.findings import Advice
from shardpass.units import duration, size

_HEADING = "Plans, simulated"
_MAX_ARGUMENTS = 6  # rows; the plans must stay a few lines


def lines(advice: Advice) -> list[str]:
    return [f"{_HEADING}:", *(f"  {line}" for line in tables.aligned(_rows(advice))), *_verdicts(advice)]


def section(advice: Advice) -> str:
    verdicts = "".join(f"<p>{escape(line)}</p>" for line in _verdicts(advice))
    return f'<section id="plans"><h2>{_HEADING}</h2>{tables.html(_rows(advice))}{verdicts}</section>'


def _rows(advice: Advice) -> tables.Rows:
    """Arguments that each plan treats alike share a row. Those on which the plans differ come first."""
    plans, alike = advice.plans, dict[tuple[str, ...], list[int]]()
    for index, layouts in enumerate(zip(*(plan.layouts for plan in plans))):
        alike.setdefault(layouts, []).append(index)
    meshes, counts = [wording.mesh(plan.mesh) for plan in plans], [plan.microbatches for plan in plans]
    ranked = sorted(alike, key=lambda key: (len(set(key)) == 1, -sum(advice.argument_bytes[i] for i in alike[key])))
    return [
        ["", *(plan.title for plan in plans)],
        *([["mesh", *meshes]] if len(set(meshes)) > 1 else []),
        *([["microbatches", *map(str, counts)]] if max(counts) > 1 else []),
        ["step", *(duration(plan.seconds) for plan in plans)],
        ["exposed", *(duration(plan.exposed_seconds) for plan in plans)],
        ["memory", *(size(plan.peak_bytes) + ", too much" * (not plan.fits) for plan in plans)],
        *([_named(advice, alike[layouts]), *layouts] for layouts in ranked[:_MAX_ARGUMENTS]),
    ]


def _verdicts(advice: Advice) -> Iterator[str]:
    if advice.changes is None:
        return
    own, best = advice.plans[0], min(advice.plans, key=lambda plan: (not plan.fits, plan.seconds))
    if best is own:
        yield "No plan that was found on this mesh is better than the annotations."
    elif best.fits and not own.fits:
        yield f"The annotations do not fit, and {best.title} does."
    else:
        ratio, less = own.seconds / (best.seconds or 1), duration(own.seconds - best.seconds)
        yield f"As written, a step takes {ratio:.2f} times as long as with {best.title}: {less} more."
    for change in advice.changes:
        gain = f"{duration(abs(change.seconds))} {'less' if change.seconds > 0 else 'more'}"
        yield (
            f"Split {_named(advice, change.arguments)} as {change.after}, not {change.before}: {gain}, "
            f"with {size(change.peak_bytes)} at the peak"
        )
    if best is not own and not advice.changes:
        yield "No single change to an argument that was tried gains by itself."


def _named(advice: Advice, indices: Sequence[int]) -> str:
    first = max(indices, key=advice.argument_bytes.__getitem__)
    return (advice.argument_names[first] or f"argument {first}") + f" and {len(indices) - 1} alike" * (len(indices) > 1)
