"""For back ends that have only collectives."""

from __future__ import annotations

from dataclasses import dataclass

from shardpass.pipeline import Pass
from shardpass.stages import Adapted, PerDevice
from shardpass.transforms.legalize.device_ids import without_ids
from shardpass.tune.evaluation import Context


@dataclass(frozen=True)
class RemovePartitionId(Pass, name="remove-partition-id"):
    """Replace partition_id in a per-device module by one small all_to_all for each mesh axis, and replica_id by one.

    Where the target has no all_to_all, a reduce_scatter does.
    `mesh` gives the sizes of the axes; by default those of the target's mesh, or of the signature's shardings.
    """

    mesh: tuple[int, ...] = ()

    def apply(self, program: PerDevice, context: Context) -> Adapted:
        has = context.target.capabilities
        sizes = self.mesh or has.wiring.wired_shape(program.graph.devices.size)
        graph = without_ids(program.graph, program.ports[0], sizes, has)
        return Adapted(graph, program.ports, program.solved, program.remarks)
