"""From a JAX function to a module, and from the shardings of its ports back to pytrees."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from shardpass import jax_compat
from shardpass.placement.sharding import Mesh, Sharding
from shardpass.toolkit.jax_objects import partition_spec
from shardpass.toolkit.reading import Reading


class Traced:
    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], donated: int | Sequence[int], platform: str
    ) -> None:
        # Unused arguments are kept, so that the ports are the leaves.
        jitted = jax.jit(function, donate_argnums=donated, keep_unused=True)
        self.lowered = jax_compat.lower(jitted.trace(*arguments), platform, with_callbacks=True)
        self._trees = self.lowered.args_info[0], self.lowered.out_info

    def shardings(self, side: int, ports: Sequence[Sharding], mesh: Any) -> Any:
        """Of the arguments (side 0) or the results. Tokens come before the leaves, and a key hides its last axis."""
        leaves, tree = jax.tree.flatten(self._trees[side])
        own = zip(ports[len(ports) - len(leaves) :], leaves)
        visible = (replace(port, dims=port.dims[: len(leaf.shape)]) for port, leaf in own)
        return jax.tree.unflatten(tree, [NamedSharding(mesh, partition_spec(Reading(each))) for each in visible])


def jax_mesh(mesh: Mesh, devices: Sequence[Any] | None) -> Any:
    names, shape = tuple(dict(mesh.axes)), tuple(dict(mesh.axes).values())
    kinds = (AxisType.Auto,) * len(names)
    if devices is None:
        return AbstractMesh(shape, names, kinds)
    return jax.sharding.Mesh(np.array(devices).reshape(shape), names, axis_types=kinds)
