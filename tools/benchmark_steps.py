"""The simulated time and the memory of one step on H100s, beside XLA's for the same annotations. It needs no GPU.

    python tools/benchmark_steps.py                # every workload
    python tools/benchmark_steps.py 'train_8b_*'   # some
    python tools/benchmark_steps.py --write        # also update the table in docs/benchmarks.md

docs/benchmarks.md gives the method.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

from benchmarking import gpu, simulator, tables
from workloads import cache
from workloads.bare import without_annotations

import shardpass
from shardpass.mlir.worker import WorkerLostError
from shardpass.target.files import load

TARGET = "h100"


class Figures(NamedTuple):
    seconds: float
    memory: float
    waiting: float = 0.0


class Result(NamedTuple):
    """`estimated` is what shardpass says of the program that it made `with_target`. `automatic` had no annotations."""

    xla: Figures
    with_target: Figures
    without_target: Figures
    automatic: Figures
    estimated: Figures

    def ratios(self) -> list[float]:
        ours = (self.with_target, self.without_target, self.automatic)
        return [each.seconds / self.xla.seconds for each in ours] + [each.memory / self.xla.memory for each in ours]

    def errors(self) -> list[float]:
        return [
            self.estimated.seconds / self.with_target.seconds - 1,
            self.estimated.memory / self.with_target.memory - 1,
        ]


def compare(path: Path, keep: Path | None = None) -> Result:
    machine = load(TARGET).machine

    def simulated(side: str, text: str) -> Figures:
        compiled = gpu.compiled(text, cache.root())
        if keep:
            (keep / f"{path.stem}.{side}.hlo").write_text(compiled.hlo)
        clock = simulator.simulate(compiled.hlo, machine)
        return Figures(clock.seconds, compiled.memory, clock.waiting)

    aimed = shardpass.partition(path, form="wrapped", target=TARGET)
    return Result(
        simulated("xla", path.read_text()),
        simulated(TARGET, str(aimed)),
        simulated("no-target", str(shardpass.partition(path, form="wrapped"))),
        simulated(
            "auto", str(shardpass.partition(without_annotations(path), form="wrapped", target=TARGET, auto=True))
        ),
        Figures(aimed.estimate.seconds, aimed.estimate.peak_bytes),
    )


def table(results: Mapping[str, Result]) -> str:
    def timed(figures: Figures) -> list[str]:
        return [f"{figures.seconds * 1e3:,.1f} ms", f"{figures.waiting / figures.seconds:.0%}"]

    times = ["XLA's step", "Waiting", "Our step", "Waiting", "Ratio", "No target", "Auto"]
    rows = [["Workload (simulated)", *times, "Our memory", "Memory", "Time estimate", "Memory estimate"]]
    for name, result in results.items():
        ratios, errors = [f"{ratio:.2f}" for ratio in result.ratios()], [f"{error:+.0%}" for error in result.errors()]
        memory = f"{result.with_target.memory / 1e9:.1f} GB"
        rows.append([name, *timed(result.xla), *timed(result.with_target), *ratios[:3], memory, ratios[3], *errors])
    return f"{tables.table(rows)}\n\n{_overall(list(results.values()))}"


def _overall(results: Sequence[Result]) -> str:
    rows = [["Simulated", "Geometric mean", "Median", "Worst"]]
    labels = [f"{figure} over XLA's, {aim}" for figure in ("time", "memory") for aim in (TARGET, "no target", "auto")]
    for label, ratios in zip(labels, zip(*map(Result.ratios, results))):
        rows.append([label, *(f"{summary(ratios):.2f}" for summary in (geometric_mean, median, max))])
    for figure, errors in zip(("time", "memory"), zip(*map(Result.errors, results))):
        rows.append([f"error of the {figure} estimate", "", *(f"{of(map(abs, errors)):.0%}" for of in (median, max))])
    return tables.table(rows)


def main() -> int:
    from workloads.full_size import FULL_SIZE

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="the workloads to run (default: all)")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="workloads to compile at once (default: 1)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="save XLA's scheduled programs")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    flags = parser.parse_args()
    if flags.write and flags.patterns:
        parser.error("--write publishes all workloads")
    if flags.jobs < 1:
        parser.error("--jobs is at least 1")
    names = tables.selected(list(FULL_SIZE), flags.patterns)
    gpu.require_plugin()
    if flags.keep:
        flags.keep.mkdir(parents=True, exist_ok=True)

    def attempt(name: str, path: Path) -> Result | None:
        print(name, file=sys.stderr)
        try:
            return compare(path, flags.keep)
        except (shardpass.ShardpassError, WorkerLostError, RuntimeError) as failure:
            print(f"{name} failed: {str(failure)[-600:]}", file=sys.stderr)
            return None

    with ThreadPoolExecutor(flags.jobs) as pool:
        outcomes = pool.map(attempt, names, cache.modules([f"{name}.sdy" for name in names]))
        results = {name: result for name, result in zip(names, outcomes) if result}
    print(table(results))
    if failed := [name for name in names if name not in results]:
        print(f"error: the figures leave out {', '.join(failed)}, so they are not written", file=sys.stderr)
    elif flags.write:
        shown = tables.narrowed(table(results), 0, 1, 5, 6, 7, 9)
        tables.fill("steps", f"{shown}\n\nSimulated with {tables.setting()}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
