"""One way to take a plan: a mesh, a sharding for each argument and result, and the step that these give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shardpass.analysis.memory_spaces import MEMORY_KIND
from shardpass.cost.estimate import Estimate
from shardpass.errors import ShardpassError
from shardpass.interpreter import headroom
from shardpass.placement.sharding import Sharding
from shardpass.tune.auto import Rated

if TYPE_CHECKING:
    from shardpass.planning.tracing import Traced


class Shardings:
    def __init__(self, rated: Rated, devices: Sequence[Any] | None, traced: Traced | None) -> None:
        self._rated, self._devices, self._traced = rated, devices and tuple(devices), traced
        with rated.named():
            self._mesh = rated.planner.graph.devices.grids[0].mesh

    def __repr__(self) -> str:
        return f"<shardpass.planning.{type(self).__name__} on the mesh {self.axes}>"

    @property
    def axes(self) -> dict[str, int]:
        """The names and sizes of the mesh's axes, major first."""
        return dict(self._mesh.axes)

    @property
    def mesh(self) -> Any:
        """JAX's mesh, which is abstract unless devices were given."""
        from shardpass.planning.tracing import jax_mesh

        return jax_mesh(self._mesh, self._devices or None)

    @property
    def estimate(self) -> Estimate:
        """The simulated step, as shardpass partitions it."""
        with headroom():
            return self._rated.estimate

    @property
    def in_shardings(self) -> Any:
        """For `jax.jit`: a `NamedSharding` for each leaf of the function's arguments, but for the static ones."""
        return self._tree(0)

    @property
    def out_shardings(self) -> Any:
        return self._tree(1)

    def ports(self, side: int) -> list[Sharding]:
        """Those of the module's arguments (side 0) or results."""
        with headroom(), self._rated.named():
            ports = [port.sharding for port in self._rated.outcome.candidate.code.ports[0][side]]
        if any(port.mesh != self._mesh and any(dim.axes for dim in port.dims) for port in ports):
            raise ShardpassError("specs speak of one mesh, but the module has several; print the annotated module")
        return ports

    def _tree(self, side: int) -> Any:
        if self._traced is None:
            raise ShardpassError("only the plan of a function has pytrees; print that of a module")
        ports, function = self.ports(side), self._rated.outcome.function
        kinds = [attrs.string(MEMORY_KIND) or None for attrs in (function.argument_attrs, function.result_attrs)[side]]
        return self._traced.shardings(side, ports, kinds, self.mesh)
