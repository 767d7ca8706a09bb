"""Bytes, collectives, flops and memory of one device, beside XLA's for the same annotations.

    python tools/benchmark_traffic.py              # every workload
    python tools/benchmark_traffic.py 'train_*'    # some
    python tools/benchmark_traffic.py --write      # also update the table and the chart in docs/

docs/benchmarks.md gives the method.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

from benchmarking import meter, peers, tables
from workloads import cache

import shardpass
from shardpass.mlir import source
from shardpass.options import DECLARATIONS
from shardpass.units import quantity, size


class Figures(NamedTuple):
    bytes: float
    collectives: float
    flops: float
    memory: float


class Result(NamedTuple):
    ours: Figures
    xla: Figures

    def ratios(self) -> list[float | None]:
        """None where XLA has nothing to divide by, as with the flops of a stencil."""
        return [ours / xla if xla else None for ours, xla in zip(self.ours, self.xla)]


def of_shardpass(path: Path, optimize: int = 1) -> Figures:
    module = shardpass.partition(path, optimize=optimize).module
    memory = peers.memory_of(peers.compile_for_cpu(module, partition=False))
    return Figures(*meter.measure(module), memory)


def of_xla(path: Path) -> Figures:
    module, executable = peers.partition_with_xla(source.read(path))
    return Figures(*meter.measure(module), peers.memory_of(executable))


def compare(paths: Sequence[Path], optimize: int = 1) -> Result:
    """Of the dialects of one workload, shardpass is held to its dearer result and XLA to its cheaper one."""
    return Result(max(of_shardpass(path, optimize) for path in paths), min(map(of_xla, paths)))


def table(results: Mapping[str, Result]) -> str:
    rows = [["Workload", "Bytes", "XLA's", "Ratio", "Collectives", "XLA's", "Flops ratio", "Memory", "XLA's", "Ratio"]]
    for name, result in results.items():
        (ours, xla), ratios = result, ["" if ratio is None else f"{ratio:.2f}" for ratio in result.ratios()]
        traffic = [size(ours.bytes), size(xla.bytes), ratios[0], quantity(ours.collectives), quantity(xla.collectives)]
        rows.append([name, *traffic, ratios[2], size(ours.memory), size(xla.memory), ratios[3]])
    columns = [[ratio for ratio in column if ratio] for column in zip(*(each.ratios() for each in results.values()))]
    overall = [
        ["shardpass / XLA", "Geometric mean", "Median", "Worst"],
        *(
            [label, *(f"{summary(column):.2f}" for summary in (geometric_mean, median, max))]
            for label, column in zip(Figures._fields, columns)
            if column
        ),
    ]
    return f"{tables.table(rows)}\n\n{tables.table(overall)}"


def chart(results: Mapping[str, Result]) -> str:
    """A bar for each workload's bytes, as a share of XLA's."""
    shares = sorted((share, name) for name, result in results.items() if (share := result.ratios()[0]) is not None)
    left, top, step, height = 190, 52, 22, 64 + 22 * len(shares)
    unit = 440 / math.ceil(max([1, *(share for share, _ in shares)]) * 4) * 4
    halo = 'stroke="#fff" stroke-width="5" paint-order="stroke"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 690 {height}" width="690" font-family="sans-serif" '
        'font-size="12" fill="#1c2330">',
        f'<rect width="690" height="{height}" rx="6" fill="#fff"/>',
        '<text x="14" y="24" font-size="14" font-weight="bold">Bytes that one device receives, over XLA\'s</text>',
        f'<path d="M{left + unit:.1f} {top - 4}V{height - 10}" stroke="#5d6678" stroke-dasharray="4 3"/>',
        f'<text x="{left + unit:.1f}" y="{top - 9}" text-anchor="middle" fill="#5d6678">XLA</text>',
    ]
    for row, (share, name) in enumerate(shares):
        y, colour = top + row * step, "#e0792b" if share > 1.005 else "#3b7dd8"
        parts += [
            f'<text x="{left - 8}" y="{y + 12}" text-anchor="end">{name}</text>',
            f'<rect x="{left}" y="{y}" width="{share * unit:.1f}" height="16" fill="{colour}"/>',
            f'<text x="{left + share * unit + 6:.1f}" y="{y + 12}" {halo}>{share:.2f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    from workloads.small import SMALL

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="the workloads to run (default: all)")
    levels = DECLARATIONS["optimize"].choices
    parser.add_argument("-O", dest="optimize", type=int, choices=levels, default=1, help="as for shardpass-opt")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md and docs/traffic.svg")
    flags = parser.parse_args()
    if flags.write and (flags.patterns or flags.optimize != 1):
        parser.error("--write publishes all workloads with the default pipeline")
    names = tables.selected(list(SMALL), flags.patterns)
    cache.modules([f"{name}.{dialect}" for name in names for dialect in cache.DIALECTS])
    results = {}
    for name in names:
        print(name, file=sys.stderr)
        results[name] = compare(cache.modules([f"{name}.{dialect}" for dialect in cache.DIALECTS]), flags.optimize)
    print(table(results))
    if flags.write:
        (tables.DOCS / "traffic.svg").write_text(chart(results))
        picture = "![Bytes received, as a share of XLA's](traffic.svg)"
        overall = table(results).partition("\n\n")[2]
        tables.fill("traffic", f"{picture}\n\n{overall}\n\nMeasured with {tables.setting()}.")


if __name__ == "__main__":
    main()
