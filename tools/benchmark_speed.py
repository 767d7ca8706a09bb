"""Time and peak memory of partitioning, beside XLA's and Shardy's, each in a fresh process.

    python tools/benchmark_speed.py                                       # every case
    python tools/benchmark_speed.py 'train_4_*' startup --passes          # some, with the time of each pass
    python tools/benchmark_speed.py --write                               # also update docs/benchmarks.md

docs/benchmarks.md gives the method.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarking import stopwatch, tables
from benchmarking.stopwatch import Run
from workloads import cache

_SIZES = ((4, 8), (32, 8), (320, 8), (32, 256), (32, 4096))
CASES = [
    *(
        f"{model}_{layers}_layers_{devices}_devices.{dialect}"
        for model in ("train", "decode")
        for dialect in cache.DIALECTS
        for layers, devices in _SIZES
    ),
    *(f"varied_32_layers_8_devices.{dialect}" for dialect in cache.DIALECTS),
    "constants.sdy",
    "startup",
]
# These also run with a machine, and again in the same process.
_WITH_VARIANTS = [name for name in CASES if name.endswith("devices.sdy") and "_320_" not in name and "4096" not in name]
_EVERY_TOOL = (*stopwatch.TOOLS, *stopwatch.VARIANTS)
_ENOUGH_SECONDS = 60  # a case that has run for this long is not repeated

Runs = Mapping[str, Run]


def measure(path: Path, tools: Sequence[str], repeats: int, timeout: float) -> Runs:
    """The tools take turns, so that a busy spell slows them alike. Each one's median run counts."""
    runs: dict[str, list[Run]] = {tool: [] for tool in tools if tool != "Shardy" or ".sdy." in path.name}
    started = time.perf_counter()
    for _ in range(repeats):
        for tool, own in runs.items():
            if not any(run.failure for run in own):
                own.append(stopwatch.run(tool, path, timeout))
        if time.perf_counter() - started > _ENOUGH_SECONDS:
            break
    return {
        tool: own[-1] if own[-1].failure else sorted(own, key=lambda run: run.seconds)[len(own) // 2]
        for tool, own in runs.items()
    }


def summary(results: Mapping[str, Runs]) -> str:
    rows = [["Case", *stopwatch.TOOLS, "Over XLA", "-O0 over XLA", "Printing", "Memory", "XLA's", "Shardy's"]]
    for name, runs in results.items():
        good = {tool: run for tool, run in runs.items() if not run.failure}
        ours, xla = good.get("shardpass"), good.get("XLA")
        times = [str(runs.get(t, "")) for t in stopwatch.TOOLS]
        ratios = [f"{good[t].seconds / xla.seconds:.2f}" if t in good and xla else "" for t in stopwatch.TOOLS[:2]]
        peaks = [_megabytes(good[t].peak_bytes) if t in good else "" for t in ("shardpass", "XLA", "Shardy")]
        rows.append([name, *times, *ratios, f"{ours.steps[-1].seconds:.2f} s" if ours else "", *peaks])
    return tables.table(rows)


def variants(results: Mapping[str, Runs]) -> str:
    rows = [["Case", "No target", "Again", "Over the first", "With `h100`", "Over no target"]]
    for name, runs in results.items():
        first = runs["shardpass"]
        row = [name, str(first)]
        for run in map(runs.__getitem__, stopwatch.VARIANTS):
            row += [str(run), "" if run.failure or first.failure else f"{run.seconds / first.seconds:.2f}"]
        rows.append(row)
    return tables.table(rows)


def by_pass(name: str, runs: Runs) -> str:
    rows = [[name, "Time", "Peak memory so far"]]
    for tool, run in runs.items():
        rows += [[f"{tool}: {step.name}", f"{step.seconds:.3f} s", _megabytes(step.peak_bytes)] for step in run.steps]
    return tables.table(rows)


def startup(repeats: int) -> str:
    """A whole run of the command on a one-op module, beside a process that only imports what it cannot do without."""
    sine = Path(__file__).parents[1] / "testdata" / "sine.mlir"
    commands = (
        [str(Path(sysconfig.get_path("scripts"), "shardpass-opt")), str(sine)],
        [sys.executable, "-c", "import jaxlib.mlir.ir, jaxlib.mlir.dialects.stablehlo"],
    )
    times: tuple[list[float], ...] = ([], [])
    for _ in range(5 * repeats):
        for command, own in zip(commands, times):
            started = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            own.append(time.perf_counter() - started)
    ours, bare = map(statistics.median, times)
    return (
        f"`shardpass-opt testdata/sine.mlir` takes {ours:.2f} s, {ours / bare:.2f} times the {bare:.2f} s of a process "
        "that only imports jaxlib's MLIR bindings and the StableHLO dialect."
    )


def _megabytes(amount: float | None) -> str:
    return f"{amount / 1e6:,.0f} MB" if amount else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="PATTERN", help="the cases to run (default: all)")
    add("--list", action="store_true", help="only name the cases")
    add("--generate", action="store_true", help="only generate the modules, which are then cached")
    add("--tool", action="append", choices=_EVERY_TOOL, help="run only this partitioner; repeatable")
    add("--runs", type=int, default=3, help="of each tool, where a case takes under a minute (default 3)")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="of one run (default 600)")
    add("--passes", action="store_true", help="also print the time and memory of each pass")
    add("--write", action="store_true", help="put the figures of these cases into docs/benchmarks.md")
    flags = parser.parse_args()
    if flags.runs < 1 or not 0 < flags.timeout < 1e6:
        parser.error("--runs and --timeout must be positive, and the timeout below a million seconds")
    chosen = tables.selected(CASES, flags.patterns)
    if flags.list:
        return print("\n".join(chosen))
    names = [name for name in chosen if name != "startup"]
    paths = cache.modules(names)
    if flags.generate:
        return print(*paths, sep="\n")

    results, figures = {}, {}
    for name, path in zip(names, paths):
        tools = flags.tool or (_EVERY_TOOL if name in _WITH_VARIANTS else stopwatch.TOOLS)
        results[name] = runs = measure(path, tools, flags.runs, flags.timeout)
        print(name, *(f"{tool} {run}" for tool, run in runs.items()), sep=", ", file=sys.stderr)
        if flags.passes:
            print(by_pass(name, runs), end="\n\n", flush=True)
    if results:
        figures["speed"] = f"{summary(results)}\n\nMeasured with {tables.setting()}."
    if varied := {name: runs for name, runs in results.items() if runs.keys() >= {"shardpass", *stopwatch.VARIANTS}}:
        figures["variants"] = variants(varied)
    if "startup" in chosen:
        figures["startup"] = startup(flags.runs)
    print(*figures.values(), sep="\n\n")
    if results:
        figures["speed"] = tables.narrowed(figures["speed"], 0, 1, 5)
    if varied:
        figures["variants"] = tables.narrowed(figures["variants"], 0, 4, 5)
    for marker, text in figures.items() if flags.write else ():
        tables.fill(marker, text)


if __name__ == "__main__":
    main()
