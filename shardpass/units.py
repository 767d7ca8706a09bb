"""Amounts and places, in few characters."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from shardpass.errors import Position


def size(amount: float) -> str:
    """Like `768 B` or `1.50 MiB`."""
    power = min(max(int(amount).bit_length() - 1, 0) // 10, 5)
    return f"{amount / 1024**power:.2f} {'KMGTP'[power - 1]}iB" if power else f"{amount:.0f} B"


def quantity(amount: float) -> str:
    """Like `512` or `1.07 G`."""
    power = min((len(f"{amount:.0f}") - 1) // 3, 6)
    return f"{amount / 1000**power:.2f} {'kMGTPE'[power - 1]}" if power else f"{amount:.0f}"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    """Like `35.0 us` or `1.21 ms`."""
    scale, unit = next((each for each in ((1, "s"), (1e-3, "ms")) if abs(seconds) >= each[0]), (1e-6, "us"))
    amount = seconds / scale
    return f"{amount:.{(abs(amount) < 100) + (abs(amount) < 10)}f} {unit}" if seconds else "0 s"


class Paths:
    """Writes each file by its own name, with as many folders as tell it from the other files."""

    def __init__(self, positions: Iterable[Position | None]) -> None:
        parts = {file: re.split(r"[/\\]", file) for file in {each.file for each in positions if each}}
        self._short = {}
        for file, own in parts.items():
            rivals = [other for other in parts.values() if other is not own and other[-1] == own[-1]]
            kept = next((n for n in range(1, len(own)) if all(each[-n:] != own[-n:] for each in rivals)), 0)
            self._short[file] = "/".join(own[-kept:]) if kept else file

    def at(self, position: Position | None) -> str:
        return f" at {replace(position, file=self._short.get(position.file, position.file))}" if position else ""
