"""Findings as words, for the terminal and the page alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from shardpass.cost.estimate import Economy, Estimate, LiveValue
from shardpass.errors import Position
from shardpass.explain.findings import Alternative, Cause, Collective, Findings, Role, Source, Trial, likeness
from shardpass.units import counted, duration, size

_MAX_CAUSES = 3  # shown for one combined collective
_DEEDS: dict[Role, str] = {
    "splits": "splits it over {}",
    "sums": "leaves it as terms along {}",
    "scatters": "left terms along {}, since summed and scattered",
    "contracts": "splits the reduced dimension over {}",
    "wants": "wants it split over {}",
    "forbids": "allows no {} on that dimension",
    "occupies": "has {} on another dimension of the op",
    "needs-whole": "needs the dimension along {} whole",
}


def over(axes: Sequence[str]) -> str:
    return "+".join(axes) or "no mesh axis"


def repeats(group: Sequence[Collective]) -> str:
    """How a group's bytes come about, like `32 alike x 10 trips x 1.00 KiB`."""
    first = group[0]
    factors = [f"{len(group)} alike"] * (len(group) > 1) + [f"{first.runs:,} trips"] * (first.runs != 1)
    parts = [" x ".join([*factors, size(first.bytes / (first.runs or 1))])] if factors else []
    parts += [f"{len(first.causes)} combined"] * (len(first.causes) > 1) + ["in a branch"] * first.conditional
    return ", ".join(parts)


def shown_causes(collective: Collective, module_file: str | None) -> tuple[list[Cause], int]:
    """The first few causes that differ, and how many others there are."""
    distinct: dict[object, Cause] = {}
    for cause in collective.causes:
        distinct.setdefault(likeness(cause, module_file), cause)
    shown = list(distinct.values())[:_MAX_CAUSES]
    return shown, len(collective.causes) - len(shown)


def user(cause: Cause) -> str:
    return f"{cause.op} {cause.name}".rstrip()


def change(cause: Cause) -> str:
    return f"from {cause.before} to {cause.after}" if cause.before else "is exchanged by the op itself"


def subject(source: Source) -> str:
    return " ".join(filter(None, (source.what, source.name, source.sharding)))


def deed(source: Source) -> str:
    return _DEEDS[source.role].format(over(source.axes))


def verdict(trial: Trial, findings: Findings) -> str:
    costs = [f"{size(trial.bytes)} ({findings.share(trial.bytes):.0%})"] if trial.bytes else []
    costs += [timed(trial.seconds, findings.estimate)] if findings.estimate else []
    others = f" and {counted(trial.others, 'other')} listed here" if trial.others else ""
    return f"costs {' and '.join(costs)}, which would go away without it{others}"


def acquittal(trials: Sequence[Trial]) -> str:
    cleared = sum(not trial.avoidable for trial in trials)
    constraints = counted(cleared, "other constraint" if cleared < len(trials) else "constraint")
    words = f"Necessary: the traffic at {constraints}, since leaving {'them' if cleared > 1 else 'it'} out"
    return f"{words} gains next to nothing" if cleared else ""


def layouts(choice: Alternative) -> str:
    return f"on {' and '.join(choice.operands) or 'nothing'}, giving {' and '.join(choice.results) or 'nothing'}"


def price(choice: Alternative) -> str:
    parts = ((choice.communication_seconds, "communication"), (choice.compute_seconds, "compute"))
    changes = (f"{duration(abs(own))} {'more' if own > 0 else 'less'} {what}" for own, what in parts if own)
    return f"{' and '.join(changes)} at that op"


def timed(seconds: float, estimate: Estimate) -> str:
    """With its share of the step."""
    return f"{duration(seconds)} ({seconds / (estimate.seconds or 1):.0%})"


def time_split(estimate: Estimate) -> str:
    shares = (estimate.exposed_seconds, estimate.product_seconds, estimate.kernel_seconds)
    exposed, products, kernels = (f"{each / (estimate.seconds or 1):.0%}" for each in shares)
    return f"of which {exposed} is exposed communication, {products} products and {kernels} other kernels"


def by_axis(estimate: Estimate) -> str:
    axes = ", ".join(f"{name} {timed(own, estimate)}" for name, own in estimate.exposed_by_axis.items() if own)
    return f"Exposed by mesh axis: {axes or 'none'}. Hidden: {duration(estimate.hidden_seconds)}"


def maker(value: LiveValue, findings: Findings) -> str:
    return value.op if value.argument is None else f"argument {findings.argument_names[value.argument]}"


def fit(estimate: Estimate) -> str:
    amounts = f"{size(estimate.peak_bytes)} of {size(estimate.memory_bytes)}"
    return f"{'fits' if estimate.fits else 'does not fit'}, with {amounts} at the peak"


def memory_split(estimate: Estimate) -> str:
    arguments, kept, temporary = map(size, (estimate.argument_bytes, estimate.kept_bytes, estimate.temporary_bytes))
    return f"{arguments} arguments, {kept} kept, {temporary} temporary"


def mesh(axes: Mapping[str, int]) -> str:
    return ",".join(f"{name}={length}" for name, length in axes.items())


def gains(seconds: float, freed: float) -> str:
    """Like `1.20 ms less and 3.00 GiB more memory`."""
    time = f"{duration(abs(seconds))} {'less' if seconds > 0 else 'more'}"
    return time + f" and {size(abs(freed))} {'less' if freed > 0 else 'more'} memory" * bool(freed)


def economies(listed: Sequence[Economy], at: Callable[[Position | None], str], most: int) -> Iterator[str]:
    """A line for each kind, with its totals, and under it the `most` source lines that matter most."""
    for what in dict.fromkeys(each.what for each in listed):
        own = [each for each in listed if each.what == what]
        freed, seconds = sum(each.bytes for each in own), sum(each.seconds for each in own)
        if not freed and not seconds:
            places = ",".join(at(each.position) for each in own[:most])
            yield f"{what.capitalize()}{places}" + f", and at {len(own) - most} more" * (len(own) > most)
            continue
        yield f"{what.capitalize()}: {gains(-seconds, freed)}"
        weighed = sorted(own, key=lambda each: -abs(each.bytes / (freed or 1)) - abs(each.seconds) / _spread(own))
        for each in weighed[:most] if len(own) > 1 or what.isalpha() else ():
            yield f" {at(each.position) or ' at an unknown line'}: {gains(-each.seconds, each.bytes)}"


def _spread(listed: Sequence[Economy]) -> float:
    return sum(abs(each.seconds) for each in listed) or 1
