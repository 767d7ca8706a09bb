"""Specs by name, as Python. Entries that repeat with a number in their names are written once."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

_NUMBER = re.compile(r"((?<!\d)(?:0|[1-9]\d{0,8})(?!\d))")
_LONGEST_PERIOD, _FEWEST_REPEATS = 64, 3  # entries of one layer; layers that are worth a loop

Entry = tuple[str | int, str]  # a name, or else a position, and a spec


class _Run(NamedTuple):
    """For each of the `numbers`, the next entries are the `lines`, in which it is `i`."""

    lines: list[str]
    numbers: list[int]

    @property
    def length(self) -> int:
        return len(self.lines) * len(self.numbers)


def comment(text: str) -> str:
    """One line that Python skips. In a file's first comment, it would take `coding:` for the file's encoding."""
    line = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return "# " + re.sub(r"coding(?=[:=])", "coding ", line)


def dictionary(title: str, entries: Sequence[Entry]) -> Iterator[str]:
    """It has every entry, in order."""
    yield f"{title} = {{"
    pieces, start = [_NUMBER.split(str(key)) for key, _ in entries], 0
    while start < len(entries):
        runs = (_run(entries, pieces, start, period) for period in range(1, _LONGEST_PERIOD + 1))
        run = max(filter(None, runs), key=lambda each: each.length - len(each.lines), default=None)
        if run is None:
            yield f"    {entries[start][0]!r}: {entries[start][1]},"
        else:
            yield f"    **{{name: spec for i in {_sequence(run.numbers)} for name, spec in {{"
            yield from (f"        {line}," for line in run.lines)
            yield "    }.items()},"
        start += run.length if run else 1
    yield "}"


def _run(entries: Sequence[Entry], pieces: Sequence[list[str]], start: int, period: int) -> _Run | None:
    def changed(first: int, other: int) -> tuple[int, int] | None:
        """The one piece in which two entries differ, which is a number, and by how much."""
        one, two = pieces[first], pieces[other]
        if entries[first][1] != entries[other][1] or one[::2] != two[::2]:
            return None
        places = [place for place in range(1, len(one), 2) if one[place] != two[place]]
        is_alike = len(places) == 1 and type(entries[first][0]) is type(entries[other][0])
        return (places[0], int(two[places[0]]) - int(one[places[0]])) if is_alike else None

    places: list[int] = []
    shifts = [0]
    for block in range(start + period, len(entries) - period + 1, period):
        changes: list[tuple[int, int]] = []
        while len(changes) < period and (change := changed(start + len(changes), block + len(changes))):
            changes.append(change)
        own = [place for place, _ in changes]
        if len(changes) < period or len({shift for _, shift in changes}) > 1 or own != (places or own):
            break
        places = own
        shifts.append(changes[0][1])
    if len(shifts) < _FEWEST_REPEATS:
        return None
    base, lines = int(pieces[start][places[0]]), []
    for (key, spec), own_pieces, place in zip(entries[start:], pieces[start:], places):
        offset = int(own_pieces[place]) - base
        number = f"i {'+-'[offset < 0]} {abs(offset)}" if offset else "i"
        texts = [piece.replace("{", "{{").replace("}", "}}") for piece in own_pieces]
        template = "".join([*texts[:place], f"{{{number}}}", *texts[place + 1 :]])
        lines.append(f"{number if isinstance(key, int) else f'f{template!r}'}: {spec}")
    return _Run(lines, [base + shift for shift in shifts])


def _sequence(numbers: list[int]) -> str:
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    if len(steps) > 1:
        return str(numbers)
    start, step = numbers[0], steps.pop()
    stop = numbers[-1] + (1 if step > 0 else -1)
    return f"range({start}, {stop}, {step})" if step != 1 else f"range({start}, {stop})" if start else f"range({stop})"
