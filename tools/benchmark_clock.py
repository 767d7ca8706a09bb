"""The time of one step by the clock, on four CPU processes with real collectives, beside XLA's partitioner.

    python tools/benchmark_clock.py             # every workload; run it while nothing else does
    python tools/benchmark_clock.py 'train_*'   # some
    python tools/benchmark_clock.py --write     # also update the table in docs/benchmarks.md

docs/benchmarks.md gives the method.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from benchmarking import cluster, tables

import shardpass
import shardpass.pjrt

_ROUNDS = 9


class Result(NamedTuple):
    """The seconds of each round. The programs took turns, so rounds of one number saw the same load."""

    xla: Sequence[float]
    with_target: Sequence[float]
    without_target: Sequence[float]
    estimated: float

    def ratios(self) -> list[float]:
        sides = self.with_target, self.without_target
        return [median(ours / theirs for ours, theirs in zip(side, self.xla)) for side in sides]

    @property
    def error(self) -> float:
        return self.estimated / median(self.with_target) - 1


def clocked(names: Sequence[str], target: Path | None, rounds: int) -> dict[str, Result]:
    """Each process runs this. Without a `target`, they measure one."""
    with tempfile.TemporaryDirectory() as folder:
        if target is None:
            target = Path(folder, "measured.toml")
            target.write_text(shardpass.measure())
        return {name: _compare(name, target, rounds) for name in names}


def _compare(name: str, target: Path, rounds: int) -> Result:
    import jax
    import numpy as np
    from jax.experimental import multihost_utils
    from workloads.clocked import CLOCKED

    if jax.process_index() == 0:
        print(name, file=sys.stderr)
    workload, random = CLOCKED[name](), np.random.default_rng(0)

    def on_devices(abstract: Any) -> Any:
        devices = np.reshape(jax.devices(), abstract.mesh.axis_sizes)
        return jax.NamedSharding(jax.sharding.Mesh(devices, abstract.mesh.axis_names), abstract.spec)

    def filled(leaf: Any) -> Any:
        whole = np.asarray(random.uniform(1, 2, leaf.shape), leaf.dtype)
        return jax.make_array_from_callback(leaf.shape, on_devices(leaf.sharding), whole.__getitem__)

    arguments = jax.tree.map(filled, workload.arguments)
    step = jax.jit(workload.function, out_shardings=jax.tree.map(on_devices, workload.results))
    programs = []
    for side in contextlib.nullcontext(), shardpass.pjrt.partitioning(target=target), shardpass.pjrt.partitioning():
        with side:
            programs.append(step.lower(*arguments).compile())
    seconds = np.zeros((1 + rounds, len(programs)), np.float32)  # the first round warms up
    for turn, index in np.ndindex(seconds.shape):
        multihost_utils.sync_global_devices("start")
        start = time.perf_counter()
        jax.block_until_ready(programs[index](*arguments))
        seconds[turn, index] = time.perf_counter() - start
    slowest = multihost_utils.process_allgather(seconds).max(axis=0)[1:]
    return Result(*slowest.T.tolist(), shardpass.partition(step.lower(*arguments), target=target).estimate.seconds)


def table(results: Mapping[str, Result]) -> str:
    rows = [["Workload", "XLA's step", "Our step", "Ratio", "No target", "Estimate"]]
    for name, result in results.items():
        times = (f"{median(side) * 1e3:,.0f} ms" for side in (result.xla, result.with_target))
        rows.append([name, *times, *(f"{ratio:.2f}" for ratio in result.ratios()), f"{result.error:+.0%}"])
    overall = [["By the clock", "Geometric mean", "Median", "Worst"]]
    for label, ratios in zip(("measured target", "no target"), zip(*map(Result.ratios, results.values()))):
        overall.append([f"time over XLA's, {label}", *(f"{of(ratios):.2f}" for of in (geometric_mean, median, max))])
    errors = [abs(result.error) for result in results.values()]
    overall.append(["error of the estimate", "", f"{median(errors):.0%}", f"{max(errors):.0%}"])
    return f"{tables.table(rows)}\n\n{tables.table(overall)}"


def main() -> None:
    from workloads.clocked import CLOCKED, PROCESSES

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="the workloads to run (default: all)")
    parser.add_argument("--target", type=Path, metavar="FILE", help="in place of measuring the processes first")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    flags = parser.parse_args()
    if flags.write and (flags.patterns or flags.target):
        parser.error("--write publishes all workloads, for a measured target")
    names = tables.selected(list(CLOCKED), flags.patterns)
    text = table(cluster.on_processes(PROCESSES, clocked, names, flags.target, _ROUNDS))
    print(text)
    if flags.write:
        tables.fill("clock", f"{text}\n\nMeasured with {tables.setting()}.")


if __name__ == "__main__":
    main()
