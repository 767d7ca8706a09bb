"""Finds the loops that step along a dimension, and what each of their carried values is for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardpass.analysis.bounds import bounds_of
from shardpass.analysis.constants import combiner_of
from shardpass.analysis.loops import Carried, Induction, carried_by, counted, induction_of
from shardpass.analysis.uses import Uses, dependents
from shardpass.graph.ops import BARRIER, WHILE, Op, Value, captures, walk
from shardpass.graph.types import INDEX
from shardpass.placement.layout import Axes, Shape, count
from shardpass.rules.index_maps import index_element
from shardpass.rules.scans import is_inexact_product
from shardpass.rules.traps import may_trap
from shardpass.transforms.logical.rebuilding import Solution, can_be_manual

SLICE = "stablehlo.dynamic_slice"
UPDATE = "stablehlo.dynamic_update_slice"
_MAX_TRIPS = 1 << 20  # the starts of all are worked out
_COMBINERS = {f"stablehlo.{name}": name for name in ("add", "multiply", "maximum", "minimum", "and", "or")}


class Stride(NamedTuple):
    """A slice or update whose trips cover a dimension, `width` positions each, from its start or else `backwards`."""

    dim: int
    width: int
    backwards: bool


@dataclass
class Roles:
    """With the trips dealt out along the `axes`, the windows in `strides` read and write only a device's own part.

    A carried value that is no counter is an invariant, a stack of which each trip writes a part, a sum by its
    combiner, or else state.
    """

    axes: Axes
    backwards: bool
    strides: dict[Op, Stride]
    invariants: list[Carried] = field(default_factory=list)
    stacks: dict[Carried, Stride] = field(default_factory=dict)
    sums: dict[Carried, str] = field(default_factory=dict)
    states: list[Carried] = field(default_factory=list)


class Stepping:
    """A counted loop, and the windows that its counters move."""

    def __init__(self, op: Op, trips: int) -> None:
        self.op, self.trips = op, trips
        self.body = op.regions[1]
        self.carried = carried_by(op)
        self.counters = {each: counter for each in self.carried if (counter := self._counter(each))}

    @staticmethod
    def of_loop(op: Op) -> Stepping | None:
        return Stepping(op, trips) if (trips := _trips_of(op)) else None

    def _counter(self, carried: Carried) -> Induction | None:
        counter = induction_of(carried) if carried.argument.type.is_integer else None
        if counter is None:
            return None
        low, high = carried.argument.type.integer_range
        return counter if low <= counter.after(self.trips) <= high else None

    def stride(self, window: Op) -> Stride | None:
        whole = window.operands[0].shape
        if index_element(whole) != INDEX.element:
            return None
        numbers = np.arange(self.trips, dtype=float)
        cases = {each.argument: counter.start + counter.step * numbers for each, counter in self.counters.items()}
        for dim, (size, width, start) in enumerate(zip(whole, _part(window), window.operands[-len(whole) :])):
            if size and size == width * self.trips and (bounds := bounds_of(start, cases)) and bounds.exact:
                starts = np.clip(bounds.low, 0, size - width)
                for backwards in (False, True):
                    if np.array_equal(starts[::-1] if backwards and starts.ndim else starts, numbers * width):
                        return Stride(dim, width, backwards)
        return None


def _trips_of(op: Op) -> int | None:
    found = counted(op) if op.name == WHILE and not op.manual else None
    return found.trips if found and 1 < found.trips <= _MAX_TRIPS else None


class SteppingLoop(Stepping):
    def __init__(self, op: Op, trips: int, solution: Solution) -> None:
        super().__init__(op, trips)
        self._solution = solution
        self._windows = [each for each in self.body.ops if each.name in (SLICE, UPDATE)]
        self._uses = Uses(self.body)

    @staticmethod
    def of(op: Op, solution: Solution) -> SteppingLoop | None:
        return SteppingLoop(op, trips, solution) if (trips := _trips_of(op)) else None

    def split_axes(self) -> Axes:
        """Those of a dimension that the loop steps along, as far as there are trips for them."""
        for window in self._windows:
            source = window.operands[0]
            split = self._solution.layout(source).dims
            is_cut = any(axes and size != width for axes, size, width in zip(split, source.shape, _part(window)))
            if is_cut and (stride := self.stride(window)):
                axes = split[stride.dim]
                while count(axes) > self.trips:
                    axes = axes[:-1]
                if axes:
                    return axes
        return ()

    def roles(self, axes: Axes) -> Roles | None:
        """None unless the devices can run their own trips, and should try."""
        if not axes or not can_be_manual(self.op, axes):
            return None
        strides = {window: stride for window in self._windows if (stride := self.stride(window))}
        if not strides:
            return None
        backwards = next(iter(strides.values())).backwards
        strides = {window: stride for window, stride in strides.items() if stride.backwards == backwards}
        outside = set(captures(self.body))
        reads = {op: stride for op, stride in strides.items() if op.name == SLICE and op.operands[0] in outside}
        roles = Roles(axes, backwards, reads)
        for each in self.carried:
            if each in self.counters:
                continue
            if _unchanged(each.yielded) is each.argument:
                roles.invariants.append(each)
            elif windows := self._windows_of_stack(each, strides):
                roles.stacks[each] = next(iter(windows.values()))
                roles.strides |= windows
            elif combiner := self._combiner(each):
                roles.sums[each] = combiner
            else:
                roles.states.append(each)
        return roles if roles.strides and self._is_sound(roles) else None

    def _is_sound(self, roles: Roles) -> bool:
        # Trips from a wrong state, or past the end, compute on garbage.
        if (roles.states or self.trips % count(roles.axes)) and may_trap(self.op):
            return False
        if not roles.states:
            return True
        unknown = dependents(self.body.ops, (each.argument for each in (*roles.stacks, *roles.sums)))
        if any(each.yielded in unknown for each in roles.states):
            return False
        # With state, every device goes through as many trips as before. It must not lose its share of their work.
        plain = (op for op in walk(self.body) if op.results and not op.regions and op.name != BARRIER)
        heavy = (op for op in plain if self._solution.rule(op).flops)
        return not any(self._solution.splits((*op.operands, *op.results), roles.axes) for op in heavy)

    def _windows_of_stack(self, carried: Carried, strides: dict[Op, Stride]) -> dict[Op, Stride]:
        """If only windows read it, which all step alike, and what one of them writes is yielded and no more."""
        counts = self._uses.counts
        readers = self._uses.readers[carried.argument]
        windows = {op: strides[op] for op, port in readers if op in strides and port == 0}
        writers = [op for op in windows if op.name == UPDATE]
        is_alike = len(windows) == counts[carried.argument] and len(set(windows.values())) == 1
        return windows if is_alike and writers == [carried.yielded.op] and counts[carried.yielded] == 1 else {}

    def _combiner(self, carried: Carried) -> str | None:
        """The one op that combines terms into the value, if nothing else reads it and they may be regrouped."""
        total = carried.argument
        found: set[str | None] = set()
        while self._uses.counts[total] == 1 and self._uses.readers[total]:
            ((op, port),) = self._uses.readers[total]
            if _is_identity(op):
                total = op.results[port]
                continue
            if port == 0 and op.name == "stablehlo.scatter" and len(op.results) == 1 and op.result.type is total.type:
                found.add(combiner_of(op.regions[0]))
            elif op.name in _COMBINERS or (port == 0 and op.name == "stablehlo.subtract"):
                found.add(_COMBINERS.get(op.name, "add"))
            else:
                return None
            total = op.result
        if total is not carried.yielded or self._uses.counts[total] != 1 or len(found) != 1:
            return None
        combiner = found.pop()
        if combiner is None or total.type.identity(combiner) is None or is_inexact_product(total.type, combiner):
            return None
        return combiner if combiner != "add" or total.type.is_integer or self._solution.reassociate else None


def _part(window: Op) -> Shape:
    return (window.result if window.name == SLICE else window.operands[1]).shape


def _is_identity(op: Op) -> bool:
    return op.name == BARRIER or (op.name == "stablehlo.convert" and op.operands[0].type is op.result.type)


def _unchanged(value: Value) -> Value:
    while value.op is not None and _is_identity(value.op):
        value = value.op.operands[value.op.results.index(value)]
    return value
