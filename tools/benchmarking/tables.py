"""Markdown tables, and the marked places of docs/benchmarks.md that hold them."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading. Columns line up in a terminal too; all but the first hold numbers."""
    widths = [max(3, *map(len, column)) for column in zip(*rows)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in (rows[0], rule, *rows[1:]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def narrowed(text: str, *columns: int) -> str:
    """The text with only these columns of its first table. The manual has room for fewer than a terminal."""
    first, gap, rest = text.partition("\n\n")
    rows = (line.split("|")[1:] for line in first.splitlines())
    return "\n".join(f"|{'|'.join(row[column] for column in columns)}|" for row in rows) + gap + rest


def fill(marker: str, text: str, page: Path = DOCS / "benchmarks.md") -> None:
    """Put `text` between `<!-- MARKER -->` and `<!-- /MARKER -->`."""
    start, end = f"<!-- {marker} -->", f"<!-- /{marker} -->"
    filled, found = re.subn(f"(?s){start}.*?{end}", lambda _: f"{start}\n{text}\n{end}", page.read_text())
    if not found:
        sys.exit(f"error: {page} has no place marked {start}")
    page.write_text(filled)


def setting() -> str:
    info = Path("/proc/cpuinfo")
    named = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    processor = named[0] if named else platform.machine()
    return f"jaxlib {version('jaxlib')}, Python {platform.python_version()}, {os.cpu_count()} cores of {processor}"


def selected(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The names that match a shell pattern; all, if there is none."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            sys.exit(f"error: no case matches {pattern!r}; the cases are\n" + "\n".join(names))
    return [name for name in names if not patterns or any(fnmatchcase(name, pattern) for pattern in patterns)]
