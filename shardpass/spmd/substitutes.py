"""A collective, made of those that the back end has. `Capabilities.launches` tells the price of the same choices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from shardpass.errors import ShardpassError
from shardpass.graph.attrs import Attrs, i64_array
from shardpass.graph.builder import Builder
from shardpass.graph.exchange import Exchange, Rows, as_rows
from shardpass.graph.ops import Block, Traffic, Value
from shardpass.graph.types import INDEX, Type
from shardpass.placement.devices import Devices, groups
from shardpass.placement.layout import Axes
from shardpass.spmd.encodings import as_complex, as_pairs, picked, unmerged
from shardpass.spmd.routing import axes_between
from shardpass.target.capabilities import ON_BITS, Capabilities, holds


class LackingError(ShardpassError):
    """The message names what the back end would need."""


def own_id(b: Builder, kind: str) -> Value:
    """`partition_id` or `replica_id`, as an i32."""
    return b.convert(b.op(kind, (), Type((), "ui32")), INDEX.element)


@dataclass(frozen=True, slots=True)
class Substitutes:
    """For one collective. If shardpass adds it, it crosses `axes`, and `coordinate` gives a device's place on some."""

    b: Builder
    devices: Devices
    has: Capabilities
    axes: Axes | None = None
    coordinate: Callable[[Axes], Value] | None = None

    def run(self, exchange: Exchange, value: Value, body: Block | None = None) -> Value:
        """`body` is that of a reduction without a name."""
        kind, reduction = exchange.kind, exchange.reduction
        left = self.has if reduction is None else self.has.reducing(value.type.element, reduction)
        is_joined = kind == "collective_permute" or self.has.wiring.joins(exchange.groups, self.devices.size)
        if kind in left.collectives and is_joined:
            return self._carried(exchange, value, body)
        if kind in ("collective_permute", "collective_broadcast"):
            return self._from_senders(exchange.senders, value)
        b, rows, n = self.b, exchange.groups, len(exchange.groups[0])
        if any(len(row) != n for row in rows):
            raise LackingError(f"{kind} in groups of differing sizes")
        if not is_joined:
            if self.has.wiring.joins(ordered := as_rows(map(sorted, rows)), self.devices.size):
                return self._in_order(exchange, ordered, value, body)
            left = self.has.unwired()
            if kind in left.collectives:
                return _joined(b, self._covered(rows, value), exchange.concat_dimension or 0)
        if (other := left.stand_in(kind)) is None:
            raise LackingError(kind + (f" of {value.type.element} by {reduction or 'any body'}") * (left != self.has))
        cut, joined = exchange.split_dimension or 0, exchange.concat_dimension or 0
        if kind == "all_gather":
            return _joined(b, self._stacked_by(other, rows, value), joined)
        if other == "collective_permute":
            return _joined(b, self._dealt(rows, _parted(b, value, cut, n)), joined)
        if kind == "all_to_all":
            return _joined(b, self._own_part(self._stacked(rows, value), cut + 1, rows), joined)
        if other == "reduce_scatter":
            flat = b.window(b.reshape(value, (value.type.size,)), 0, 0, -(-value.type.size // n) * n)
            part = self.run(exchange._replace(kind=other, split_dimension=0), flat, body)
            whole = self.run(Exchange("all_gather", rows, None, 0), part)
            return b.reshape(b.window(whole, 0, 0, value.type.size), value.shape)
        if other == "all_reduce":
            return self._own_part(self.run(Exchange(other, rows, reduction=reduction), value, body), cut, rows)
        if other == "all_to_all":
            terms = self.run(Exchange(other, rows, cut + 1, 0), b.reshape(value, (1, *value.shape)))
        else:
            terms = self._stacked(rows, value)
            terms = terms if kind == "all_reduce" else self._own_part(terms, cut + 1, rows)
        return _folded(b, terms, reduction or "", body)

    def _carried(self, exchange: Exchange, value: Value, body: Block | None) -> Value:
        """A collective that the back end has, on a type that it takes."""
        b, type, reduction = self.b, value.type, exchange.reduction
        carrier = self.has.carrier(type, reduction)
        attrs = exchange.attrs(self.devices.replicas, self.devices.size)
        if carrier is None:
            raise LackingError(f"collectives on {type.element}")
        if attrs is None:
            raise LackingError("all_gather, which alone crosses replicas and partitions at once")
        shape, n = list(type.shape), len(exchange.groups[0]) if exchange.groups else 1
        if exchange.split_dimension is not None:
            shape[exchange.split_dimension] //= n
        if exchange.concat_dimension is not None:
            shape[exchange.concat_dimension] *= n
        if reduction and type.is_bool and not carrier.is_bool:
            reduction = ON_BITS[reduction]
        regions = (_body(reduction, carrier.element),) if reduction else (body,) if body else ()
        result = carrier.with_shape((*shape, *carrier.shape[type.rank :]))
        traffic = None if self.axes is None else Traffic(self.axes)
        made = b.emit(f"stablehlo.{exchange.kind}", [_packed(b, value, carrier)], [result], attrs, regions, traffic)
        return _unpacked(b, made[0], type.with_shape(shape))

    def _stacked(self, rows: Rows, value: Value) -> Value:
        """The values of a device's group, along a new first dimension."""
        stack = self.b.reshape(value, (1, *value.shape))
        return self.run(Exchange("all_gather", rows, None, 0), stack) if len(rows[0]) > 1 else stack

    def _stacked_by(self, kind: str, rows: Rows, value: Value) -> Value:
        b, n = self.b, len(rows[0])
        if kind == "all_to_all":
            copies = b.broadcast(value, (n, *value.shape), range(1, value.type.rank + 1))
            return self.run(Exchange(kind, rows, 0, 0), copies)
        piece, place = b.reshape(value, (1, *value.shape)), self._place(rows)
        if kind == "all_reduce":
            is_number = value.type.is_integer or value.type.is_bool
            part = value.type.part
            if not (self.has.carrier(part, "add") if is_number else part.is_float and self.has.digits(part)):
                raise LackingError(f"all_gather, or all_reduce of {value.type.element} by add")
            terms = b.dynamic_update_slice(b.constant(0, piece.type.with_dim(0, n)), piece, {0: place})
            return picked(b, self.has, terms, functools.partial(self.run, Exchange(kind, rows, reduction="add")))
        pieces = [piece]
        for _ in range(n - 1):
            pieces.append(self._handed_back(rows, pieces[-1], 1))
        return self._from_first(pieces, place)

    def _dealt(self, rows: Rows, stack: Value) -> Value:
        """An all_to_all along the first dimension, by a permute for each distance."""
        b, n, place = self.b, len(rows[0]), self._place(rows)
        pieces = []
        for distance in range(n):
            receiver = b.binary("remainder", b.binary("add", place, n - distance), n) if distance else place
            piece = b.dynamic_slice(stack, {0: receiver}, (1, *stack.shape[1:]))
            pieces.append(self._handed_back(rows, piece, distance) if distance else piece)
        return self._from_first(pieces, place)

    def _handed_back(self, rows: Rows, value: Value, distance: int) -> Value:
        pairs = as_rows((row[i], row[i - distance]) for row in rows for i in range(len(row)))
        return self.run(Exchange("collective_permute", pairs), value)

    def _from_first(self, pieces: list[Value], place: Value) -> Value:
        """The stack of pieces that begin with a device's own, in the order of the group."""
        b, n = self.b, len(pieces)
        start = b.binary("subtract", b.constant(n), place)
        return b.dynamic_slice(b.concatenate(pieces * 2, 0), {0: start}, (n, *pieces[0].shape[1:]))

    def _in_order(self, exchange: Exchange, ordered: Rows, value: Value, body: Block | None) -> Value:
        """The collective among the same devices in the back end's order, with the pieces sorted before and after."""
        b, n, plain = self.b, len(ordered[0]), replace(self, coordinate=None)
        cut, joined = exchange.split_dimension, exchange.concat_dimension
        if cut is not None:
            value = _joined(b, self._picked(_parted(b, value, cut, n), exchange.groups, ordered), cut)
        value = plain.run(exchange._replace(groups=ordered), value, body)
        if joined is not None:
            value = _joined(b, self._picked(_parted(b, value, joined, n), ordered, exchange.groups), joined)
        return value

    def _covered(self, rows: Rows, value: Value) -> Value:
        """The values of a device's group, out of those that gathers along whole axes bring."""
        b, size, plain = self.b, self.devices.size, replace(self, coordinate=None)
        stack = b.reshape(value, (1, *value.shape))
        held: dict[int, tuple[int, ...]] = {device: (device,) for row in rows for device in row}
        for lines in self.has.wiring.cover(rows, size):
            lines = as_rows((base + each for each in line) for base in range(0, len(held), size) for line in lines)
            if not self.has.wiring.joins(lines, size):
                raise LackingError(f"collective_permute, and no collective among {len(rows[0])} of these devices")
            stack = plain.run(Exchange("all_gather", lines, None, 0), stack)
            held = {device: sum((held[each] for each in line), ()) for line in lines for device in line}
        return self._picked(stack, as_rows(set(held.values())), rows)

    def _picked(self, stack: Value, held: Rows, wanted: Rows) -> Value:
        """From a stack with a piece for each member of a device's `held` group, that for its `wanted` group."""
        b, places = self.b, {device: place for row in held for place, device in enumerate(row)}
        own = {device: row for row in wanted for device in row}
        pieces = []
        for member in range(len(wanted[0])):
            table = [places[own.get(device, wanted[0])[member]] for device in range(self._count)]
            if len(set(table)) == 1:
                pieces.append(b.slice(stack, {0: range(table[0], table[0] + 1)}))
            else:
                pieces.append(b.dynamic_slice(stack, {0: self._by_device(table)}, (1, *stack.shape[1:])))
        return b.concatenate(pieces, 0)

    @property
    def _count(self) -> int:
        return self.devices.size * self.devices.replicas

    def _from_senders(self, senders: dict[int, int], value: Value) -> Value:
        """Gather along the axes on which any sender differs from its receiver, and pick the sender's value."""
        b, size, count = self.b, self.devices.size, self._count
        grid = self.axes[0].grid if self.axes else self.devices.grids[0]
        axes = axes_between([(s % size, r % size) for r, s in senders.items()], grid)
        within, bases = groups(axes) if axes else [[each] for each in range(size)], range(0, count, size)
        teams = [bases] if any(s // size != r // size for r, s in senders.items()) else [[base] for base in bases]
        rows = as_rows((base + each for base in team for each in row) for team in teams for row in within)
        places = {device: place for row in rows for place, device in enumerate(row)}
        stack = Substitutes(b, self.devices, self.has, self.axes and axes, self.coordinate)._stacked(rows, value)
        start = self._by_device([places[senders.get(device, device)] for device in range(count)])
        sent = b.reshape(b.dynamic_slice(stack, {0: start}, (1, *value.shape)), value.shape)
        if len(senders) == count:
            return sent
        return b.select(b.compare("NE", self._by_device([int(each in senders) for each in range(count)]), 0), sent, 0)

    def _own_part(self, value: Value, dim: int, rows: Rows) -> Value:
        part = value.type.with_dim(dim, value.shape[dim] // len(rows[0]))
        start = self.b.binary("multiply", self._place(rows), part.shape[dim])
        return self.b.dynamic_slice(value, {dim: start}, part.shape)

    def _place(self, rows: Rows) -> Value:
        """That of this device in its group."""
        if self.axes and self.coordinate:
            return self.coordinate(self.axes)
        places = {device: place for row in rows for place, device in enumerate(row)}
        return self._by_device([places.get(device, 0) for device in range(self._count)])

    def _by_device(self, table: Sequence[int]) -> Value:
        b, size = self.b, self.devices.size
        if len(set(table)) == 1:
            return b.constant(table[0])
        if table[size:] == table[:-size]:
            table, index = table[:size], own_id(b, "partition_id")
        else:
            index = b.binary("multiply", own_id(b, "replica_id"), size)
            index = b.binary("add", index, own_id(b, "partition_id")) if size > 1 else index
        return b.reshape(b.dynamic_slice(b.table(table), {0: index}, (1,)), ())


@functools.cache
def _body(reduction: str, element: str) -> Block:
    return Builder.body([Type((), element)] * 2, lambda b, x, y: [b.binary(reduction, x, y)])


def _parted(b: Builder, value: Value, dim: int, n: int) -> Value:
    """The stack of the equal pieces of a dimension."""
    pieces = b.reshape(value, (*value.shape[:dim], n, value.shape[dim] // n, *value.shape[dim + 1 :]))
    return b.transpose(pieces, [dim, *range(dim), *range(dim + 1, pieces.type.rank)])


def _joined(b: Builder, stack: Value, dim: int) -> Value:
    """The pieces of a stack, laid end to end along one of their own dimensions."""
    n, *shape = stack.shape
    shape[dim] *= n
    return b.reshape(b.transpose(stack, [*range(1, dim + 1), 0, *range(dim + 1, stack.type.rank)]), shape)


def _folded(b: Builder, terms: Value, reduction: str, body: Block | None) -> Value:
    """Every device combines the terms in the same order, so that all get the same bits."""
    type, identity = terms.type.with_shape(terms.shape[1:]), terms.type.identity(reduction)
    if identity is not None:
        return b.reduce([terms], [b.constant(identity, type.with_shape(()))], [0], _body(reduction, type.element))[0]

    def combined(x: Value, y: Value) -> Value:
        if reduction or body is None:
            return b.binary(reduction, x, y)
        return b.emit("stablehlo.map", [x, y], [type], Attrs(dimensions=i64_array(range(type.rank))), (body,))[0]

    pieces = (b.reshape(b.slice(terms, {0: range(i, i + 1)}), type.shape) for i in range(terms.shape[0]))
    return functools.reduce(combined, pieces)


def _packed(b: Builder, value: Value, carrier: Type) -> Value:
    if value.type.is_complex and not carrier.is_complex:
        value = as_pairs(b, value)
    return _recast(b, value, carrier, value.type.is_bool or holds(carrier, value.type))


def _unpacked(b: Builder, value: Value, type: Type) -> Value:
    if not type.is_complex or value.type.is_complex:
        return _recast(b, value, type, type.is_bool or holds(value.type, type))
    return as_complex(b, _unpacked(b, value, type.part.with_shape((*type.shape, 2))))


def _recast(b: Builder, value: Value, type: Type, by_value: bool) -> Value:
    if value.type is type:
        return value
    if type.rank > value.type.rank:
        value = unmerged(b, value)
    recast = b.op("convert" if by_value else "bitcast_convert", [value], type)
    return unmerged(b, recast) if type.rank < value.type.rank else recast
