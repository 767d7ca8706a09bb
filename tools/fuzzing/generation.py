"""From a seed to a program, its annotations and the options to partition it with."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fuzzing.annotations import Topology
from fuzzing.builder import Builder, Draft
from fuzzing.case import NAME, Case, Port, Step
from fuzzing.families import FAMILIES
from fuzzing.tensors import UnfitError
from shardpass.target.capabilities import EVERYTHING
from shardpass.target.files import load

_COMMON = ("elementwise", "reshape", "slice", "reduce", "dot", "gather", "scatter", "convolution", "manual")
_SLOW_TO_COMPILE = ("random_bits", "cholesky", "triangular_solve", "ill_conditioned")
MACHINES = {path.stem: str(path) for path in sorted(Path(__file__).with_name("machines").glob("*.toml"))}


def generate(seed: int, families: Sequence[str] = ()) -> Case:
    """With `families`, the program consists of those, and of constraints."""
    rng = random.Random(seed)
    while True:
        with contextlib.suppress(UnfitError):
            return _attempt(seed, rng, families)


def aimed(case: Case, target: str) -> Case:
    """The case, optimised for one of the `MACHINES`, a built-in target or a file."""
    options = {name: value for name, value in case.options.items() if name != "optimize"}
    return replace(case, options=_possible(options | {"target": MACHINES.get(target, target)}))


def planned(case: Case) -> Case:
    """The case for `auto=True`. Two in three lose the annotations of their ports and ops; the others must keep them."""
    options = case.options | {"auto": True, "target": MACHINES["quick_network"]}
    if case.seed % 3 == 0:
        return replace(case, options=options)
    arguments, results = (
        tuple(port if port.sharding and port.sharding.unreduced else Port(port.tensor) for port in side)
        for side in (case.arguments, case.results)
    )
    return replace(case, arguments=arguments, results=results, notes={}, options=options)


def fitted(case: Case, backend: str, specialize: bool = False) -> Case:
    """The case with the options that a back end needs; with `specialize`, as a module for each device."""
    options = case.options | ({"device": 0} if specialize else {})
    if backend == "iree":
        options["target"] = "iree"
    return replace(case, options=_possible(options, backend))


def _possible(options: dict[str, Any], backend: str = "xla") -> dict[str, Any]:
    """Only XLA runs the wrapped form, which adds permutes of its own. Pairs cannot count an odd number of devices."""
    has = load(options["target"]).capabilities if "target" in options else EVERYTHING
    if options.get("form") == "wrapped" and (backend != "xla" or "collective_permute" not in has.collectives):
        del options["form"]
    if "target" in options and load(options["target"]).form != "partition":
        options.setdefault("form", "partition")
    if has.wiring.group_sizes:
        options.pop("partition_id", None)
    return options


def _attempt(seed: int, rng: random.Random, families: Sequence[str]) -> Case:
    topology = Topology.draw(rng)
    count = topology.device_count
    even = [count, count, 2 * count, *(size for _, size in topology.meshes[0].axes), *[3 * count] * (count < 8)]
    sizes = even + rng.choice([[], [1, 2, 3, 5, 7], [*range(1, 14), count + 1, 2 * count - 1]])
    if families:
        names = [*families] * 6 + ["constraint"] * len(families) + ["elementwise"]
    else:
        # Faults hide in how ops meet, so a program keeps returning to a few families.
        names = [name for name in FAMILIES for _ in range(1 if name in _SLOW_TO_COMPILE else 3)] + [*_COMMON] * 3
        names += rng.choices(names, k=rng.randint(1, 3)) * 40 + ["constraint"] * 30
    draft = Draft(rng, topology, [FAMILIES[name] for name in names], sizes)
    main, steps = Builder(draft), []
    for _ in range(rng.choice([1, 2, 2, 3, 3, 4, 5])):
        family, outputs = main.grow()
        steps.append(
            Step(family.__name__.rstrip("_"), tuple(outputs), "\n".join(main.lines), "\n".join(draft.functions))
        )
        main.lines.clear()
        draft.functions.clear()
    if families and not any(step.family in families for step in steps):
        raise UnfitError

    def is_used(name: str, after: int) -> bool:
        return any(name in NAME.findall(step.text) for step in steps[after + 1 :])

    returned = [
        each for i, step in enumerate(steps) for each in step.outputs if not is_used(each.name, i) or main.chance(0.1)
    ]
    results = [
        Port(each, topology.sharding(rng, each, port=True, pending=0.06) if main.chance(0.6) else None)
        for each in returned
    ]
    options = _options(rng)
    if not draft.needs_care and rng.random() < 0.2:
        options["assume_finite"] = True
    if options.get("form") == "wrapped" and any(p.sharding and p.sharding.unreduced for p in draft.arguments + results):
        del options["form"]  # it refuses those that are uneven, or on several meshes
    return Case(seed, topology, tuple(draft.arguments), tuple(steps), tuple(results), draft.notes, options).pruned()


def _options(rng: random.Random) -> dict[str, Any]:
    unusual: list[tuple[float, str, object]] = [
        (0.35, "optimize", 0),
        (0.15, "reassociate", False),
        (0.15, "per_axis_collectives", True),
        (0.1, "open_arguments", False),
        (0.1, "open_results", False),
        (0.05, "combine_bytes", rng.choice([0, 64])),
        (0.04, "partition_id", False),
        (0.08, "form", rng.choice(["replica", "wrapped"])),
    ]
    options = {name: value for chance, name, value in unusual if rng.random() < chance}
    if rng.random() < (0.1 if "optimize" in options else 0.5):  # most of what a target does is optimisation
        options["target"] = rng.choice(list(MACHINES.values()))
    return _possible(options)
