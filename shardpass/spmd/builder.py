"""A builder that knows which device it is on, and can talk to the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from shardpass.analysis.loops import trip_count
from shardpass.graph.attrs import Attrs, i64, i64_matrix
from shardpass.graph.builder import Builder
from shardpass.graph.exchange import Exchange
from shardpass.graph.ops import CONTROL_FLOW, WHILE, Block, Traffic, Value, remove_dead_ops
from shardpass.graph.types import INDEX, Scalar, Type
from shardpass.graph.writer import CHANNEL
from shardpass.placement.devices import Devices, groups
from shardpass.placement.layout import Axes, Axis, count
from shardpass.spmd.encodings import PICK, extremum, picked
from shardpass.spmd.reshard_planner import ReshardPlanner
from shardpass.spmd.routing import in_groups, permute_steps
from shardpass.spmd.substitutes import LackingError, Substitutes, own_id
from shardpass.target.target import Target

_LONGEST_LISTED = 64  # entries; a longer table by coordinate is computed instead, if it can be


class DeviceContext:
    """The devices and the target that per-device code is built for, and what is worked out once for them."""

    def __init__(self, devices: Devices, target: Target, planner: ReshardPlanner | None = None) -> None:
        self.devices, self.target = devices, target
        self.planner = planner or ReshardPlanner(devices, target)
        self._groups: dict[tuple[Axes, bool], str] = {}
        self._bodies: dict[tuple[str, str], Block] = {}

    def groups(self, axes: Axes, global_ids: bool) -> str:
        """The replica groups of a collective. Global ids count the devices of all replicas."""
        if (axes, global_ids) not in self._groups:
            bases = range(0, self.devices.size * (self.devices.replicas if global_ids else 1), self.devices.size)
            within = groups(axes)
            self._groups[axes, global_ids] = i64_matrix(
                [[base + d for d in group] for base in bases for group in within]
            )
        return self._groups[axes, global_ids]

    def combiner_body(self, combiner: str, element: str) -> Block:
        if (combiner, element) not in self._bodies:
            scalars = [Type((), element)] * 2
            self._bodies[combiner, element] = Builder.body(scalars, lambda b, x, y: [b.binary(combiner, x, y)])
        return self._bodies[combiner, element]


class DeviceBuilder(Builder):
    """`manual` names the axes that a manual region has taken."""

    def __init__(self, context: DeviceContext, manual: Axes = ()) -> None:
        super().__init__()
        self.context, self.manual = context, manual

    # Where this device is

    def device_id(self) -> Value:
        return own_id(self, "partition_id")

    def coordinate(self, axes: Axes) -> Value:
        """This device's joint coordinate on the axes, as an i32 scalar."""
        if not axes:
            return self.constant(0)
        grid, position = axes[0].grid, self.device_id()
        if not grid.natural:
            position = self._entry(grid.positions, position)
        joint = None
        for run in _adjacent_runs(axes):
            digit = self.binary("divide", position, run[-1].stride)
            if run[0] is not grid.axes[0]:
                digit = self.binary("remainder", digit, count(run))
            joint = digit if joint is None else self.binary("add", self.binary("multiply", joint, count(run)), digit)
        assert joint is not None
        return joint

    def offset(self, axes: Axes, tile: int) -> Value:
        """Where this device's tile of a dimension starts: an i32 scalar, or i64 if the dimension is too long."""
        element = INDEX.element if tile * count(axes) < 2**30 else "i64"
        return self.binary("multiply", self.convert(self.coordinate(axes), element), tile)

    def positions(self, axes: Axes, tile: int, length: int | None = None) -> Value:
        """The global indices of this device's tile of a dimension, or of `length` positions from its start."""
        offset = self.offset(axes, tile)
        iota = self.iota(offset.type.with_shape((tile if length is None else length,)))
        return self.binary("add", iota, offset) if axes and tile else iota

    def lookup(self, axes: Axes, table: Sequence[int | None]) -> Value | int:
        """This device's entry in a table by coordinate; a plain number if all are equal. None is any number."""
        known = [entry for entry in table if entry is not None] or [0]
        if len(set(known)) == 1:
            return known[0]
        if len(table) > _LONGEST_LISTED and (formula := _formula(table, axes)):
            base, weights = formula
            terms = (self.binary("multiply", self.coordinate((axis,)), weight) for axis, weight in weights)
            return self.binary("add", functools.reduce(functools.partial(self.binary, "add"), terms), base)
        return self._entry([known[0] if entry is None else entry for entry in table], self.coordinate(axes))

    def _entry(self, table: Sequence[int], index: Value) -> Value:
        element = INDEX.element if max(map(abs, table)) < 2**30 else "i64"
        return self.reshape(self.dynamic_slice(self.table(table, element), {0: index}, (1,)), ())

    def is_first(self, axes: Axes) -> Value:
        return self.compare("EQ", self.coordinate(axes), 0)

    def where(self, condition: Value, dim: int, yes: Value, no: Value | Scalar) -> Value:
        """Select by a condition with one entry for each index of a dimension."""
        return self.select(self.broadcast(condition, yes.shape, (dim,)), yes, no)

    def mask_padding(self, value: Value, dim: int, size: int, axes: Axes, fill: Value | Scalar) -> Value:
        """Overwrite the garbage at the end of a dimension whose global length is `size`."""
        tile = value.shape[dim]
        if tile * count(axes) == size:
            return value
        return self.where(self.compare("LT", self.positions(axes, tile), size), dim, value, fill)

    # Collectives

    def _collective(
        self, name: str, value: Value, type: Type, axes: Axes, combiner: str | None = None, **attrs: str
    ) -> Value:
        attrs["channel_handle"] = CHANNEL
        if name != "collective_permute":
            attrs["replica_groups"] = self.context.groups(axes, global_ids=name != "all_to_all")
        if name in ("all_gather", "all_reduce", "reduce_scatter"):
            attrs["use_global_device_ids"] = "unit"
        devices, has = self.context.devices, self.context.target.capabilities
        if self.context.target.may_lose_nan(value.type, combiner):  # it has no keys, so each device compares
            has = has.without_extrema()
        is_joined = (
            name == "collective_permute" or not has.wiring.limits_groups or has.wiring.joins(groups(axes), devices.size)
        )
        if name not in has.collectives or has.carrier(value.type, combiner) is not value.type or not is_joined:
            exchange = Exchange.of(name, Attrs(attrs), combiner, devices.replicas, devices.size)
            with suppress(LackingError):  # this may be a mere trial; `legalize` refuses it if it stays
                return Substitutes(self, devices, has, axes, self.coordinate).run(exchange, value)
        regions = (self.context.combiner_body(combiner, type.element),) if combiner else ()
        return self.emit(f"stablehlo.{name}", (value,), (type,), Attrs(attrs), regions, Traffic(axes))[0]

    def all_gather(self, value: Value, dim: int, axes: Axes) -> Value:
        for run in reversed(self.context.target.spans(axes)):
            type = value.type.with_dim(dim, value.shape[dim] * count(run))
            value = self._collective("all_gather", value, type, run, all_gather_dim=i64(dim))
        return value

    def all_reduce(self, value: Value, axes: Axes, combiner: str = "add") -> Value:
        """`combiner` is the name of an op, or PICK."""

        def reduce(terms: Value, name: str) -> Value:
            for run in self.context.target.spans(tuple(sorted(axes))):
                terms = self._collective("all_reduce", terms, terms.type, run, name)
            return terms

        return self._reduced(value, combiner, reduce) if axes else value

    def reduce_scatter(self, value: Value, dim: int, axes: Axes, combiner: str = "add") -> Value:
        def reduce(terms: Value, name: str) -> Value:
            for run in self.context.target.spans(axes):
                type = terms.type.with_dim(dim, terms.shape[dim] // count(run))
                terms = self._collective("reduce_scatter", terms, type, run, name, scatter_dimension=i64(dim))
            return terms

        return self._reduced(value, combiner, reduce) if axes else value

    def _reduced(self, value: Value, combiner: str, reduce: Callable[[Value, str], Value]) -> Value:
        """Runs a reduction in the type in which it gives one device's result."""
        target, type = self.context.target, value.type
        if combiner == PICK:
            return picked(self, target.capabilities, value, lambda digits: reduce(digits, "add"))
        if target.may_lose_nan(type, combiner) and (key := target.capabilities.key(type, combiner)):
            return extremum(self, value, combiner, key, lambda keys: reduce(keys, combiner))
        if target.sum_in_f32 and combiner == "add" and type.element in ("bf16", "f16"):
            value = self.convert(value, "f32")
        return self.convert(reduce(value, combiner), type.element)

    def all_to_all(self, value: Value, split: int, concat: int, axes: Axes) -> Value:
        if (
            len(runs := self.context.target.spans(axes)) > 1
        ):  # the pieces get a dimension for each run, which is exchanged in place
            before, rest = value.shape[:split], (value.shape[split] // count(axes), *value.shape[split + 1 :])
            value = self.reshape(value, (*before, *map(count, runs), *rest))
            for dim, run in enumerate(runs, split):
                value = self.all_to_all(value, dim, dim, run)
            order, shape = [d for d in range(len(before + rest) + 1) if d != split], [*before, *rest]
            order.insert(concat, split)
            shape[concat] *= count(axes)
            return self.reshape(self.transpose(self.reshape(value, (*before, count(axes), *rest)), order), shape)
        n, shape = count(axes), list(value.shape)
        shape[split] //= n
        if 1 in shape and value.op and value.op.name == "stablehlo.pad":
            # XLA 0.10.2 on a CPU would cut the pieces from the pad's operand, lay them out differently, and fail.
            value = self.op("optimization_barrier", [value], value.type)
        shape[concat] *= n
        attrs = {"split_dimension": i64(split), "concat_dimension": i64(concat), "split_count": i64(n)}
        return self._collective("all_to_all", value, value.type.with_shape(shape), axes, None, **attrs)

    def permute_devices(self, value: Value, pairs: Iterable[tuple[int, int]], axes: Axes) -> Value:
        """`pairs` are (sender, receiver) device ids. A device that is no receiver gets zeros."""
        for crossed, hop in permute_steps(list(pairs), axes, self.context.target):
            listed = i64_matrix(sorted(hop))
            value = self._collective("collective_permute", value, value.type, crossed, source_target_pairs=listed)
        return value

    def permute(self, value: Value, axes: Axes, pairs: Sequence[tuple[int, int]]) -> Value:
        """`pairs` are (sender, receiver) coordinates on the axes."""
        return self.permute_devices(value, in_groups(pairs, axes), axes)

    # Loops

    def repeat(self, trips: int, initial: Sequence[Value], trip: Callable[..., Sequence[Value]]) -> list[Value]:
        """A counted loop. `trip` takes a builder and the carried values, and may read any other of this builder."""
        types = [INDEX, *(value.type for value in initial)]
        condition = Builder.body(types, lambda b, counter, *_: [b.compare("LT", counter, trips)])
        body = record(self.context, self.manual, types, lambda b, n, *own: [b.binary("add", n, 1), *trip(b, *own)])
        return self.emit(WHILE, [self.constant(0), *initial], types, regions=(condition, body))[1:]

    # Alternatives

    def cheapest(self, inputs: Sequence[Value], *ways: Callable[..., Sequence[Value]]) -> list[Value]:
        """Try each way on a builder of its own, with stand-ins for the inputs, and keep the one with least traffic."""
        types = [value.type for value in inputs]
        tried = [record(self.context, self.manual, types, way) for way in ways]
        return self.inline(min(tried, key=lambda block: traffic_price(block, self.context.target)), inputs)


def record(context: DeviceContext, manual: Axes, types: Iterable[Type], build: Callable[..., Sequence[Value]]) -> Block:
    """What `build` makes of a builder and arguments of these types, kept to be priced and inlined."""
    builder, arguments = DeviceBuilder(context, manual), [Value(type) for type in types]
    block = Block(arguments, builder.ops, list(build(builder, *arguments)))
    remove_dead_ops(block)
    return block


def traffic_price(block: Block, target: Target) -> float:
    price = 0.0
    for op in block.ops:
        if op.traffic:
            size = sum(value.type.bytes for value in op.operands)
            price += target.collective_price(op.name.partition(".")[2], size, op.traffic.axes)
        elif op.regions and op.name in CONTROL_FLOW:
            price += trip_count(op) * sum(traffic_price(region, target) for region in op.regions)
    return price


def _adjacent_runs(axes: Axes) -> list[list[Axis]]:
    runs = [[axes[0]]]
    for axis in axes[1:]:
        if runs[-1][-1].stride == axis.stride * axis.size:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def _formula(table: Sequence[int | None], axes: Axes) -> tuple[int, list[tuple[Axis, int]]] | None:
    """A base and a weight for some of the axes, if each entry is their weighted sum, and small enough for an i32."""
    known = {at: entry for at, entry in enumerate(table) if entry is not None}
    first, weights = next(iter(known)), list[int]()
    sums = [known[first]]
    for i, axis in enumerate(axes):
        place = count(axes[i + 1 :])
        steps = (at for at in known if at + place in known and at // place % axis.size + 1 < axis.size)
        weights.append(next((known[at + place] - known[at] for at in steps), 0))
        sums[0] -= weights[-1] * (first // place % axis.size)
    for axis, weight in zip(axes, weights):
        sums = [each + weight * digit for each in sums for digit in range(axis.size)]
    fits = max(map(abs, sums)) < 2**29 and all(sums[at] == entry for at, entry in known.items())
    return (sums[0], [(axis, weight) for axis, weight in zip(axes, weights) if weight]) if fits else None
