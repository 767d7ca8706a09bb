"""What a collective does, apart from the several ways in which StableHLO numbers its devices."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardpass.errors import ShardpassError
from shardpass.graph.attrs import Attrs, i64, i64_matrix
from shardpass.graph.ops import COLLECTIVES, Op
from shardpass.graph.writer import CHANNEL

Rows = tuple[tuple[int, ...], ...]
RAGGED_ALL_TO_ALL = "ragged_all_to_all"  # a custom call, with its groups in its `backend_config`

# The attributes of the dimension that a kind cuts in the operand, and of the one that it joins in the result.
DIMENSIONS = {
    "all_reduce": (None, None),
    "all_gather": (None, "all_gather_dim"),
    "reduce_scatter": ("scatter_dimension", None),
    "all_to_all": ("split_dimension", "concat_dimension"),
    "collective_permute": (None, None),
    "collective_broadcast": (None, None),
}
_HAVE_GLOBAL_IDS = ("all_gather", "all_reduce", "reduce_scatter")


class Exchange(NamedTuple):
    """A device's number is `replica * partitions + partition`. A permute's `groups` are (sender, receiver) pairs.

    `reduction` is a name such as `add`; it is empty for any other body, and None where nothing is reduced.
    """

    kind: str
    groups: Rows
    split_dimension: int | None = None
    concat_dimension: int | None = None
    reduction: str | None = None

    @staticmethod
    def of(kind: str, attrs: Attrs, reduction: str | None, replicas: int, partitions: int) -> Exchange:
        if "has_dynamic_root" in attrs:
            raise ShardpassError(f"a {kind} whose root is an operand can only be left as it is, for the back end")
        has_channel, global_ids = attrs.field("channel_handle", "handle") > (0,), "use_global_device_ids" in attrs
        lists_partitions = has_channel and kind not in _HAVE_GLOBAL_IDS
        rows: Sequence[Sequence[int]] = partners(attrs)
        if not rows and kind != "collective_permute":
            rows = [range(replicas * partitions if global_ids else partitions if lists_partitions else replicas)]
        if lists_partitions:
            rows = _in_each_replica(rows, replicas, partitions)
        elif not has_channel:
            rows = _in_each_partition(rows, partitions)
        elif not global_ids:
            rows = [[replica * partitions + each for replica in row for each in range(partitions)] for row in rows]
        cut, joined = (name and attrs.integer(name) for name in DIMENSIONS[kind])
        return Exchange(kind, as_rows(rows), cut, joined, reduction)  # type: ignore[arg-type]

    def attrs(self, replicas: int, partitions: int) -> Attrs | None:
        """Those of an op that does this; None if it crosses both replicas and partitions, and its kind cannot."""
        own, rows = {}, self.groups
        first_replica = [row for row in rows if max(row) < partitions]
        first_partition = [[each // partitions for each in row] for row in rows if row[0] % partitions == 0]
        if self.kind in _HAVE_GLOBAL_IDS and partitions > 1:
            own = {"channel_handle": CHANNEL, "use_global_device_ids": "unit"}
        elif partitions > 1 and set(rows) == set(_in_each_replica(first_replica, replicas, partitions)):
            own, rows = {"channel_handle": CHANNEL}, as_rows(first_replica)
        elif set(rows) == set(_in_each_partition(first_partition, partitions)):
            rows = as_rows(first_partition)
        else:
            return None
        own["source_target_pairs" if self.kind == "collective_permute" else "replica_groups"] = i64_matrix(rows)
        for name, dim in zip(DIMENSIONS[self.kind], (self.split_dimension, self.concat_dimension)):
            own |= {name: i64(dim)} if name and dim is not None else {}
        return Attrs(own | ({"split_count": i64(len(rows[0]))} if self.kind == "all_to_all" else {}))

    @property
    def senders(self) -> dict[int, int]:
        """By receiver, for a permute or a broadcast. Any other device gets zeros."""
        skipped = self.kind == "collective_permute"
        return {receiver: row[0] for row in self.groups for receiver in row[skipped:]}


def as_rows(rows: Iterable[Iterable[int]]) -> Rows:
    return tuple(map(tuple, rows))


def is_ragged_exchange(op: Op) -> bool:
    """Its first operand has the rows to send, and its second is the buffer for those that arrive."""
    if op.name != "stablehlo.custom_call" or op.attrs.string("call_target_name") != RAGGED_ALL_TO_ALL:
        return False
    return len(op.operands) > 1 and all(value.shape for value in op.operands[:2])


def group_attributes(op: Op) -> Attrs:
    """Those that hold the groups and the channel of a collective, or of a ragged all-to-all."""
    return op.attrs if op.name in COLLECTIVES else op.attrs.nested("backend_config")


def partners(attrs: Attrs) -> Rows:
    """The groups or pairs of a collective as it lists them, without the negative entries that pad short groups."""
    name = "source_target_pairs" if "source_target_pairs" in attrs else "replica_groups"
    listed = attrs.by_name.get(name, i64_matrix([]))
    ids = attrs.ints(name) if isinstance(listed, str) else list(listed)
    width = int(listed.split("x")[-2]) if isinstance(listed, str) else listed.type.shape[-1]
    return as_rows((each for each in ids[i : i + width] if each >= 0) for i in range(0, len(ids), width or 1))


def _in_each_replica(rows: Sequence[Sequence[int]], replicas: int, partitions: int) -> Rows:
    return as_rows((replica * partitions + each for each in row) for replica in range(replicas) for row in rows)


def _in_each_partition(rows: Sequence[Sequence[int]], partitions: int) -> Rows:
    return as_rows((each * partitions + partition for each in row) for partition in range(partitions) for row in rows)
