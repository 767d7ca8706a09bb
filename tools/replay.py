"""Shows that a change left the output alone.

    python tools/replay.py record /tmp/before [FILE_OR_FOLDER ...]    # before the change
    python tools/replay.py check /tmp/before                          # after it; exit status 1 if anything differs

`record` copies the corpus, so later edits to it do not matter. By default it is testdata/, every piece of the lit
tests, and the small workloads in both dialects. The output, remarks and errors are kept for -O0 and -O1.
"""

from __future__ import annotations

import argparse
import difflib
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from workloads import cache

import shardpass

_ROOT = Path(__file__).parents[1]


def outcome(text: str) -> str:
    parts = []
    for optimize in (0, 1):
        parts.append(f"// -O{optimize}")
        try:
            partitioned = shardpass.partition(text, optimize=optimize)
            parts += [*map(str, partitioned.remarks), str(partitioned)]
        except shardpass.ShardpassError as error:
            parts.append(str(error))
        except Exception as failure:  # a bug, but one that should not hide the other cases
            parts.append(f"internal error: {type(failure).__name__}: {failure}")
    return "\n".join(parts) + "\n"


def pieces(places: Sequence[Path]) -> Iterator[tuple[str, str]]:
    for place in places:
        for path in sorted(place.rglob("*.mlir")) if place.is_dir() else [place]:
            texts = re.split(r"(?m)^// -----$", path.read_text(errors="replace"))
            for index, text in enumerate(texts):
                yield f"{path.parent.name}-{path.stem}" + f".{index}" * (len(texts) > 1), text


def record(folder: Path, places: Sequence[Path]) -> int:
    if folder.exists() and any(folder.iterdir()):
        sys.exit(f"error: {folder} is not empty")
    if not places:
        from workloads.small import SMALL

        generated = cache.modules([f"{name}.{dialect}" for name in SMALL for dialect in cache.DIALECTS])
        places = [_ROOT / "testdata", _ROOT / "lit_tests", *generated]
    corpus = list(pieces(places))
    folder.mkdir(parents=True, exist_ok=True)
    for number, (name, text) in enumerate(corpus):
        (folder / f"{number:04}-{name}.out").write_text(outcome(text))
        (folder / f"{number:04}-{name}.mlir").write_text(text)
    print(f"recorded {len(corpus)} modules in {folder}")
    return 0


def check(folder: Path, diff_lines: int) -> int:
    inputs, changed = sorted(folder.glob("*.mlir")), 0
    if not inputs:
        sys.exit(f"error: nothing is recorded in {folder}")
    for path in inputs:
        before, after = path.with_suffix(".out").read_text(), outcome(path.read_text())
        if before != after:
            changed += 1
            diff = difflib.unified_diff(before.splitlines(), after.splitlines(), str(path), "now", n=1, lineterm="")
            print(*(line[:200] for line in itertools.islice(diff, 2 + diff_lines)), sep="\n")
    print(f"{changed} of {len(inputs)} modules changed")
    return int(changed > 0)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording, checking = commands.add_parser("record"), commands.add_parser("check")
    for command in (recording, checking):
        command.add_argument("folder", type=Path)
    recording.add_argument("corpus", nargs="*", type=Path, metavar="FILE_OR_FOLDER")
    checking.add_argument("--diff-lines", type=int, default=12, metavar="N", help="shown for each module (default 12)")
    flags = parser.parse_args(argv)
    try:
        if flags.command == "record":
            return record(flags.folder, flags.corpus)
        return check(flags.folder, max(flags.diff_lines, 0))
    except OSError as failure:
        sys.exit(f"error: {failure}")


if __name__ == "__main__":
    sys.exit(main())
