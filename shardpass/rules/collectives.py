"""Collectives that the program already has: those of manual regions, and those between replicas."""

from __future__ import annotations

from shardpass.graph.ops import Op
from shardpass.rules.registry import rule
from shardpass.rules.rule import Dim, Flow, Parallel, Rule

_OWN_DIMENSIONS = ("all_gather_dim", "scatter_dimension", "split_dimension", "concat_dimension")


@rule("all_gather", "all_reduce", "all_to_all", "reduce_scatter", "collective_permute", "collective_broadcast")
@rule("collective_reduce", "cross-replica-sum")
def collective(op: Op) -> Rule | None:
    """Dimensions that it does not touch may be split by axes that it does not cross."""
    if len(op.operands) != 1 or not _keeps_to_manual_axes(op):
        return None
    touched = {op.attrs.integer(name) for name in _OWN_DIMENSIONS if name in op.attrs}
    dims: list[Dim] = [None if d in touched else Parallel(size) for d, size in enumerate(op.result.shape)]
    return Rule([dims], [dims], flow=Flow.NORMAL if touched else Flow.FIRST)


def _keeps_to_manual_axes(op: Op) -> bool:
    """Whether all devices that it connects have the same coordinates on the other axes."""
    if op.attrs.field("channel_handle", "handle") <= (0,):
        return True  # it connects replicas
    if not op.manual:
        return False
    grid = op.manual[0].grid
    free = [axis for axis in grid.axes if axis not in op.manual]
    if not free:
        return True
    if op.name.endswith(("all_gather", "_reduce", "reduce_scatter")) and "use_global_device_ids" not in op.attrs:
        return False  # its groups list replicas, and it crosses all partitions
    listed = op.attrs.by_name.get("replica_groups") or op.attrs.by_name["source_target_pairs"]
    ids, width = list(listed), listed.type.shape[1]

    def place(device: int) -> list[int]:
        position = grid.positions[device % len(grid.order)]
        return [position // axis.stride % axis.size for axis in free]

    return bool(ids) and all(d < 0 or place(d) == place(ids[i - i % width]) for i, d in enumerate(ids))
