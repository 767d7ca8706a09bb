"""Partitions random programs and runs them against their one-device form. Each kind of failure is shrunk to a file.

The exit status is 1 if the partitioner failed on any program.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from fuzzing.case import Case
from fuzzing.examination import UNJUDGED, Examiner, Failure
from fuzzing.families import FAMILIES
from fuzzing.generation import MACHINES, aimed, fitted, generate, planned
from fuzzing.shrinking import shrink

from shardpass.errors import ShardpassError
from shardpass.mlir.source import read


def seed_range(text: str) -> range:
    if not (match := re.fullmatch(r"(\d+)(?::(\d+))?", text)):
        raise argparse.ArgumentTypeError("expected a seed, or FIRST:END")
    return range(int(match[1]), int(match[2] or int(match[1]) + 1))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"families: {', '.join(FAMILIES)}")
    parser.add_argument("seeds", type=seed_range, help="one seed, or FIRST:END (without END)")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=[], metavar="NAME", help="use only these")
    parser.add_argument("--target", help=f"optimise all for this target, or for one of {', '.join(MACHINES)}")
    parser.add_argument("--auto", action="store_true", help="strip most annotations, and plan them automatically")
    parser.add_argument("--squeeze", action="store_true", help="recompute, offload and run in microbatches at any cost")
    parser.add_argument("--backend", choices=("xla", "interpreter", "iree"), default="xla", help="what runs them")
    parser.add_argument("--specialize", action="store_true", help="make a module for each device; not on XLA")
    parser.add_argument("--out", type=Path, default=Path("fuzz_failures"), help="where failures go (%(default)s)")
    parser.add_argument(
        "--shrink", type=int, default=3, metavar="N", help="failures to shrink of each kind (%(default)s)"
    )
    parser.add_argument("--timeout", type=float, default=30, help="seconds for one program (%(default)s)")
    parser.add_argument("--print", action="store_true", help="print the programs instead of running them")
    return parser.parse_args()


def report(case: Case, *remarks: str) -> str:
    """The program in MLIR's usual syntax, under comments that say how it was made."""
    text = case.source
    with contextlib.suppress(ShardpassError):
        text = str(read(text))
    options = ", ".join(f"{name}={value!r}" for name, value in case.options.items())
    heading = "\n".join([*remarks, f"seed {case.seed}; options: {options or 'none'}"])
    return "".join(f"// {line}\n" for line in heading.splitlines()) + text


def families_of(case: Case) -> str:
    return "+".join(sorted({step.family for step in case.steps}))


def main() -> int:
    arguments = parse_arguments()
    cases = (generate(seed, arguments.families) for seed in arguments.seeds)
    cases = map(planned, cases) if arguments.auto else cases
    cases = (aimed(case, arguments.target) if arguments.target else case for case in cases)
    cases = (replace(case, is_squeezed=arguments.squeeze) for case in cases)
    cases = (fitted(case, arguments.backend, arguments.specialize) for case in cases)
    if arguments.print:
        print("// -----\n".join(map(report, cases)))
        return 0

    started = time.monotonic()
    groups: dict[str, list[tuple[Case, Failure]]] = defaultdict(list)
    with contextlib.closing(Examiner(arguments.timeout, arguments.backend)) as examine:
        for case in cases:
            if failure := examine(case):
                print(
                    f"seed {case.seed} ({families_of(case)}): {failure.kind}: {failure.message.splitlines()[0]}",
                    flush=True,
                )
                groups[failure.signature].append((case, failure))
        kinds = [failure.kind for group in groups.values() for _, failure in group]
        unjudged, seconds = kinds.count(UNJUDGED), time.monotonic() - started
        print(
            f"{len(arguments.seeds)} programs in {seconds:.0f} s: {len(kinds) - unjudged} failed, {unjudged} unjudged"
        )

        for signature, group in sorted(groups.items(), key=lambda item: -len(item[1])):
            print(f"{len(group):5} {signature}")
            for case, failure in _varied(group)[: arguments.shrink]:
                case, failure = shrink(case, failure, examine)
                path = arguments.out / f"{failure.kind}_{families_of(case)}_{case.seed}.mlir"
                arguments.out.mkdir(parents=True, exist_ok=True)
                path.write_text(
                    report(case, f"{failure.kind}: {failure.message[:600]} {failure.site}"), encoding="utf-8"
                )
                print(f"      {path}", flush=True)
    return int(len(kinds) > unjudged)


def _varied(group: list[tuple[Case, Failure]]) -> list[tuple[Case, Failure]]:
    """Short cases first, but one that has all the families of an earlier one probably shares its cause."""
    seen: list[set[str]] = []
    novel: list[tuple[Case, Failure]] = []
    rest: list[tuple[Case, Failure]] = []
    for member in sorted(group, key=lambda member: (len(member[0].steps), len(member[0].source))):
        families = {step.family for step in member[0].steps}
        (rest if any(earlier <= families for earlier in seen) else novel).append(member)
        seen.append(families)
    return novel + rest


if __name__ == "__main__":
    sys.exit(main())
