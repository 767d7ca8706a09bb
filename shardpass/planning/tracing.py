"""From a JAX function to a module, and from the shardings of its ports back to pytrees and to a function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.tree_util import keystr

from shardpass import jax_compat
from shardpass.errors import ShardpassError
from shardpass.placement.sharding import DimSharding, Mesh, Sharding
from shardpass.toolkit.jax_objects import partition_spec
from shardpass.toolkit.reading import Reading

_LOWERED_FOR = {"gpu": "cuda"}  # by the platform that devices report
# XLA's CPU compiler drops barriers, and by default runs each op as early as it can, which undoes a recomputation.
_LEAN_ON_CPU = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


@dataclass(frozen=True)
class Traced:
    """`static` has the values of the function's static arguments, by position."""

    lowered: Any
    static: Mapping[int, Any] = field(default_factory=dict)
    name: str = "planned"
    platform: str | None = None

    def tree(self, side: int) -> Any:
        """Of the arguments (side 0), as `in_shardings` takes them, or of the results."""
        positional, keywords = self.lowered.args_info
        return self.lowered.out_info if side else (positional, keywords) if keywords else positional

    def leaves(self, side: int, ports: int) -> list[int | None]:
        """The port of each leaf, if it has one. Tokens come before the leaves."""
        count = len(jax.tree.leaves(self.tree(side)))
        kept = range(count) if side else jax_compat.kept_arguments(self.lowered)
        places = {leaf: port for port, leaf in enumerate(kept, ports - len(kept))}
        return list(map(places.get, range(count)))

    def shardings(self, side: int, ports: Sequence[Sharding], kinds: Sequence[str | None], mesh: Any) -> Any:
        """A key hides its last axis."""
        leaves, tree = jax.tree.flatten(self.tree(side))
        made = []
        for leaf, port in zip(leaves, self.leaves(side, len(ports))):
            own = Sharding(Mesh(), (DimSharding(),) * len(leaf.shape)) if port is None else ports[port]
            spec = partition_spec(Reading(replace(own, dims=own.dims[: len(leaf.shape)])))
            made.append(NamedSharding(mesh, spec, memory_kind=None if port is None else kinds[port]))
        return jax.tree.unflatten(tree, made)

    def jitted(self, module_for: Callable[[Sequence[str]], str], arguments: Any, results: Any, is_lean: bool) -> Any:
        """The function with a module's code. Its arguments may have any sharding, in the planned memory.

        If it `is_lean`, it was made to fit.
        """
        expected: Any
        infos, expected = jax.tree.flatten(self.lowered.args_info)
        call, kept = jax_compat.standing_in(self.lowered, module_for), jax_compat.kept_arguments(self.lowered)
        positional, keywords = self.lowered.args_info
        places = [place for place in range(len(positional) + len(self.static)) if place not in self.static]

        def planned(*given: Any, **named: Any) -> Any:
            for place, value in self.static.items():
                if given[place : place + 1] != (value,):
                    raise ShardpassError(f"the plan is for the static argument {value!r} at position {place}")
            dynamic = tuple(each for place, each in enumerate(given) if place not in self.static)
            tree: Any
            leaves, tree = jax.tree.flatten_with_path((dynamic, named))
            if tree != expected:
                raise ShardpassError(f"the plan is for arguments like {expected}, not {tree}")
            for (path, leaf), info in zip(leaves, infos):
                if (leaf.shape, leaf.dtype) != (info.shape, info.dtype):
                    wanted, found = (f"{each.dtype}{list(each.shape)}" for each in (info, leaf))
                    raise ShardpassError(f"the plan is for {wanted} at arguments{keystr(path[1:])}, not {found}")
            return jax.tree.unflatten(self.lowered.out_tree, call(*(leaves[index][1] for index in kept)))

        def is_donated(argument: Any) -> bool:
            return any(each.donated for each in jax.tree.leaves(argument))

        planned.__name__ = self.name
        hosted = jax.tree.map(lambda each: each if each.memory_kind not in (None, "device") else None, arguments)
        options: dict[str, Any] = {"in_shardings": hosted} if jax.tree.leaves(hosted) and not keywords else {}
        mesh = next((each.mesh for each in jax.tree.leaves(results)), None)
        if is_lean and isinstance(mesh, jax.sharding.Mesh) and platform_of(list(mesh.devices.flat)) == "cpu":
            options["compiler_options"] = _LEAN_ON_CPU
        donated = tuple(place for place, argument in zip(places, positional) if is_donated(argument))
        return jax.jit(planned, out_shardings=results, static_argnums=[*self.static], donate_argnums=donated, **options)


def trace(
    function: Any, arguments: Sequence[Any], donated: Any, static: Any, platform: str, *, with_callbacks: bool
) -> Traced:
    jitted = function
    if not isinstance(function, jax.stages.Wrapped):
        jitted = jax.jit(function, donate_argnums=donated, static_argnums=static)
    elif donated != () or static != ():
        raise ShardpassError("a jitted function keeps its own donate_argnums and static_argnums")
    lowered = jax_compat.lower(jitted.trace(*arguments), platform, with_callbacks=with_callbacks)
    places = sorted(place % len(arguments) for place in jax_compat.static_arguments(jitted) if place < len(arguments))
    return Traced(
        lowered, {place: arguments[place] for place in places}, getattr(function, "__name__", "planned"), platform
    )


def platform_of(devices: Sequence[Any] | None) -> str:
    return _LOWERED_FOR.get(devices[0].platform, devices[0].platform) if devices else "cpu"


def devices_for(count: int) -> Sequence[Any] | None:
    """JAX's own, if there are so many."""
    return jax.devices() if jax.device_count() == count else None


def uses_shardy() -> bool:
    return bool(jax.config.values.get("jax_use_shardy_partitioner", True))


@functools.lru_cache(maxsize=16)
def jax_mesh(mesh: Mesh, devices: tuple[Any, ...] | None) -> Any:
    names, shape = tuple(dict(mesh.axes)), tuple(dict(mesh.axes).values())
    kinds = (AxisType.Auto,) * len(names)
    if devices is None:
        return AbstractMesh(shape, names, kinds)
    return jax.sharding.Mesh(np.array(devices).reshape(shape), names, axis_types=kinds)
