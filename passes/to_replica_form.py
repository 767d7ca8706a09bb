"""The form for a back end that runs replicas but knows no partitions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxlib.mlir import ir

from shardpass.graph.ops import COLLECTIVES
from shardpass.per_device import PARTITIONS, REPLICAS, Emitter, PerDevice, channel_of, dense, find, replace
from shardpass.pipeline import Pass

if TYPE_CHECKING:
    from shardpass.program import Program

# With a channel and no use_global_device_ids, the groups of these ops list replicas, each with all its partitions.
_SPAN_PARTITIONS = {"stablehlo.all_gather", "stablehlo.all_reduce", "stablehlo.reduce_scatter"}


@dataclass(frozen=True)
class ToReplicaForm(Pass, name="to-replica-form"):
    """Make each partition of a per-device module a replica: replica_id, and collectives without channels."""

    def run(self, program: Program) -> None:
        local = PerDevice(program)
        if local.partitions == 1:
            return
        if local.replicas > 1:
            raise local.error(f"the replica form needs one replica, and this program has {local.replicas}")
        ids = {"stablehlo.partition_id", "stablehlo.replica_id"}
        with local.module.context, local.module.operation.location:
            for op in find(local.module.operation, COLLECTIVES | ids):
                emit = Emitter(local.module, ir.InsertionPoint(op), op.location)
                if op.name == "stablehlo.partition_id":
                    replace(op, [emit.op("replica_id", [], op.results[0].type)])
                elif op.name == "stablehlo.replica_id":
                    replace(op, [emit.constant(0, np.uint32)])
                else:
                    _cross_replicas(op, local.partitions)
        local.set_count(REPLICAS, local.partitions)
        local.set_count(PARTITIONS, 1)


def _cross_replicas(op: ir.Operation, count: int) -> None:
    attributes, devices = op.attributes, np.arange(count)
    if channel_of(op) <= 0:  # it spanned the one replica, so each device was alone
        if "replica_groups" in attributes:
            attributes["replica_groups"] = dense(devices[:, None])
        elif len(ir.DenseElementsAttr(attributes["source_target_pairs"])):
            attributes["source_target_pairs"] = dense(np.stack([devices, devices], axis=1))
    elif op.name in _SPAN_PARTITIONS and "use_global_device_ids" not in attributes:
        attributes["replica_groups"] = dense(devices[None, :])
    for name in ("channel_handle", "use_global_device_ids"):
        if name in attributes:
            del attributes[name]
