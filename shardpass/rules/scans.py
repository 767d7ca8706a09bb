"""Running reductions: each shard scans its own tile, and adds what the shards before it come to."""

from __future__ import annotations

from collections.abc import Sequence

from shardpass.graph.attrs import Attrs, i64_array
from shardpass.graph.constants import combiner_of
from shardpass.graph.ops import Block, Op, Value
from shardpass.graph.types import Type
from shardpass.layout import Axes, count
from shardpass.rules.reduction import flagged_body
from shardpass.rules.site import Site
from shardpass.rules.windows import POINT, Window, padding_attribute
from shardpass.spmd.builder import DeviceBuilder


def running_dim(windows: Sequence[Window], shape: Sequence[int]) -> int | None:
    """The dimension that a reduce_window scans, if it is a cumulative sum or the like."""
    moved = [d for d, window in enumerate(windows) if window != POINT]
    if len(moved) != 1:
        return None
    size = shape[moved[0]]
    return moved[0] if windows[moved[0]] in (Window(size, low=size - 1), Window(size, high=size - 1)) else None


class _Monoid:
    """An op's body, with an element that it ignores. If none is known, a flag beside the values says if they count."""

    def __init__(self, op: Op) -> None:
        self.types = [value.type.with_shape(()) for value in op.results]
        self.combiner = combiner_of(op.regions[0]) or ""
        self.identity = self.types[0].identity(self.combiner)
        self.body: Block = flagged_body(op.regions[0]) if self.identity is None else op.regions[0]

    def nothing(self, b: DeviceBuilder) -> list[Value]:
        if self.identity is not None:
            return [b.constant(self.identity, self.types[0])]
        return [b.constant(0, type) for type in (*self.types, Type((), "i1"))]

    def lift(self, b: DeviceBuilder, values: Sequence[Value], counts: Value | None = None, dim: int = 0) -> list[Value]:
        """The values as elements. `counts` says which of them count: a scalar for all, or a vector along `dim`."""
        shape = values[0].shape
        mask = None if counts is None else b.broadcast(counts, shape, (dim,) if counts.shape else ())
        if self.identity is None:
            return [*values, mask or b.constant(True, Type(shape, "i1"))]
        return [values[0] if mask is None else b.select(mask, values[0], self.identity)]

    def values(self, elements: Sequence[Value]) -> Sequence[Value]:
        return elements[: len(self.types)]

    def reduce(self, b: DeviceBuilder, elements: Sequence[Value], dim: int) -> list[Value]:
        return b.reduce(elements, self.nothing(b), (dim,), self.body)

    def combine(self, b: DeviceBuilder, left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        if self.identity is not None:
            return [b.binary(self.combiner, left[0], right[0])]
        stacked = [b.concatenate([b.reshape(each, (1, *each.shape)) for each in pair], 0) for pair in zip(left, right)]
        return self.reduce(b, stacked, 0)


def scan(site: Site, dim: int, backwards: bool) -> Sequence[Value]:
    """A cumulative reduce_window. The body need not commute, and the initial value counts once."""
    b, op, axes = site.b, site.op, site.result_layouts[0].dims[dim]
    monoid, shape, size = _Monoid(op), site.types[0].shape, op.result.shape[dim]
    converted = [b.convert(value, type.element) for value, type in zip(site.operands, monoid.types * 2)]
    inputs, inits, tile = converted[: len(op.results)], converted[len(op.results) :], shape[dim]

    # Padding lies at the end, where only a backward scan meets it.
    real = b.compare("LT", b.positions(axes, tile), size) if backwards and size < tile * count(axes) else None
    elements = monoid.lift(b, inputs, real, dim)
    running = Window(tile, high=tile - 1) if backwards else Window(tile, low=tile - 1)
    windows = [running if d == dim else POINT for d in range(len(shape))]
    attrs = Attrs(window_dimensions=i64_array(each.size for each in windows), padding=padding_attribute(windows))
    operands, types = [*elements, *monoid.nothing(b)], [each.type for each in elements]
    local = b.emit(op.name, operands, types, attrs, (monoid.body,))

    last = 0 if backwards else tile - 1
    totals = [b.slice(value, {dim: range(last, last + 1)}) for value in monoid.values(local)]
    shards = _Shards(monoid, dim, axes, -(-size // tile), backwards)
    others = [d for d in range(len(shape)) if d != dim]
    carry = [b.broadcast(value, shape, others) for value in b.cheapest(totals, shards.gathered, shards.doubled)]
    start = monoid.lift(b, [b.broadcast(init, shape, ()) for init in inits])
    return monoid.values(monoid.combine(b, start, shards.joined(b, carry, local)))


class _Shards:
    """Two ways to combine the totals of the shards that a scan passes before this one. The first `used` hold data."""

    def __init__(self, monoid: _Monoid, dim: int, axes: Axes, used: int, backwards: bool) -> None:
        self.monoid, self.dim, self.axes, self.used, self.backwards = monoid, dim, axes, used, backwards

    def joined(self, b: DeviceBuilder, passed: Sequence[Value], nearer: Sequence[Value]) -> list[Value]:
        """Combine in the order of the dimension, whichever way the scan runs."""
        return self.monoid.combine(b, *((nearer, passed) if self.backwards else (passed, nearer)))

    def gathered(self, b: DeviceBuilder, *totals: Value) -> list[Value]:
        """One collective, of a total from every shard."""
        every = [b.window(b.all_gather(total, self.dim, self.axes), self.dim, 0, self.used) for total in totals]
        passed = b.compare("GT" if self.backwards else "LT", b.positions((), self.used), b.coordinate(self.axes))
        return self.monoid.reduce(b, self.monoid.lift(b, every, passed, self.dim), self.dim)

    def doubled(self, b: DeviceBuilder, *totals: Value) -> list[Value]:
        """A logarithmic number of rounds of one total each. After each, a shard has combined twice as many."""
        monoid, here, shape = self.monoid, b.coordinate(self.axes), list(totals[0].shape)
        del shape[self.dim]
        own = monoid.lift(b, [b.reshape(total, shape) for total in totals])
        carry = [b.broadcast(value, shape, ()) for value in monoid.nothing(b)]
        for level in range((self.used - 1).bit_length()):
            gap = 2**level
            pairs = [(j + gap, j) if self.backwards else (j, j + gap) for j in range(self.used - gap)]
            receives = b.compare("LT", here, self.used - gap) if self.backwards else b.compare("GE", here, gap)
            arrived = monoid.lift(b, [b.permute(value, self.axes, pairs) for value in monoid.values(own)], receives)
            own, carry = self.joined(b, arrived, own), self.joined(b, arrived, carry)
        return carry
