"""The ways to run an op. They follow from its rules and types, so ops of many kinds share them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from shardpass.graph.ops import Op, type_of
from shardpass.graph.types import Type
from shardpass.placement.devices import by_mesh_axis, nameable_prefix
from shardpass.placement.layout import Axes, Layout, clashes, count, dividing_prefix, tile_size
from shardpass.rules.layouts import PASSED, PORT
from shardpass.rules.rule import InfeasibleError, Moved, Pinned, Reduced, Rule, Whole
from shardpass.spmd.reshard_planner import ReshardPlanner

Split = tuple[Axes, ...]  # the axes of each factor
_NO_PORTS: frozenset[int] = frozenset()


class Strategy:
    """One way to run an op: a rule, a split of its factors, and a sum that stays `pending` through some operands.

    `layouts` has one entry for each port. `price` is that of the traffic inside the op; `touched` counts the bytes
    that a device reads and writes, and `work` its share of the heavy compute.
    """

    __slots__ = ("carriers", "layouts", "pending", "price", "rule", "split", "touched", "work")
    layouts: tuple[Layout, ...]
    price: float
    touched: int
    work: float

    def __init__(self, rule: Rule, split: Split, pending: Axes, carriers: frozenset[int]) -> None:
        self.rule, self.split, self.pending, self.carriers = rule, split, pending, carriers


def project(rule: Rule, port: int, layout: Layout) -> dict[int, Axes]:
    """The axes that a layout puts on each factor of a port, as far as the factors can take them."""
    if (plain := rule.plain[port]) is not None:
        return dict(zip(plain, layout.dims))
    found = {}
    for factors, axes in zip(rule.ports[port], layout.dims):
        if len(factors) == 1 and not rule.even[factors[0]]:
            found[factors[0]] = axes
            continue
        for index in factors:
            size = rule.factors[index].size
            own = found[index] = dividing_prefix(axes, size) if rule.even[index] else axes
            axes = axes[len(own) :] if count(own) == size else ()
    return found


def joined_dim(rule: Rule, factors: Sequence[int], split: Sequence[Axes]) -> Axes:
    """The axes of a dimension. A minor factor counts only once the major ones are fully split."""
    if len(factors) == 1:
        return split[factors[0]]
    axes: Axes = ()
    for index in factors:
        axes += split[index]
        if count(split[index]) != rule.factors[index].size:
            break
    return axes


def _dims_of(rule: Rule, port: int, split: Split) -> Iterable[Axes]:
    if (plain := rule.plain[port]) is not None:
        return map(split.__getitem__, plain)
    return [joined_dim(rule, factors, split) for factors in rule.ports[port]]


class Outline(NamedTuple):
    """All that the strategies of an op depend on, unless it has `Moved` factors. `role` is PORT, PASSED or nothing."""

    rule: Hashable
    types: tuple[Type, ...]
    manual: Axes
    role: str

    @staticmethod
    def of(op: Op, rule: Rule) -> Outline:
        types = tuple(map(type_of, (*op.operands, *op.results)))
        return Outline(rule.likeness, types, op.manual, op.name if op.name in (PORT, PASSED) else "")


class Found(NamedTuple):
    """Memos of `nearest`, of `adapted`, and of the seeds with their limits. Several `Strategies` may share them."""

    nearest: dict[tuple[object, ...], Strategy | None]
    adapted: dict[tuple[object, ...], list[Strategy]]
    seeds: dict[tuple[object, ...], tuple[Strategy, float]]


class Strategies:
    """It holds nothing of an op: its `rules` are copies without their code.

    `price` gives that of a strategy which splits a `Moved` factor, or raises InfeasibleError.
    """

    def __init__(
        self,
        outline: Outline,
        rules: Sequence[Rule],
        planner: ReshardPlanner,
        found: Found | None = None,
        price: Callable[[Strategy], float] | None = None,
    ) -> None:
        _, self.types, self.manual, self.role = outline
        self.rules = [rule.without_code() for rule in rules]
        self.rule, self.planner, self._price = self.rules[0], planner, price
        self.operands, self.barred = len(self.rule.operands), clashes(self.manual)
        operands = sorted(range(self.operands), key=lambda port: -self.types[port].size)
        self.by_weight = [*range(self.operands, len(self.types)), *operands]
        self.found = found or Found({}, {}, {})

    # Making strategies

    def nearest(self, rule: Rule, split: Split, pending: Axes = (), carriers: Iterable[int] = ()) -> Strategy | None:
        """The valid strategy nearest to this split; None if its lowering refuses it."""
        key, known = (rule, split, pending, frozenset(carriers) if pending else _NO_PORTS), self.found.nearest
        if (strategy := known.get(key)) or key in known:
            return strategy
        valid = self._legalised(*key)
        if valid == key:
            return known.setdefault(key, self._evaluated(Strategy(*key)))
        if valid not in known:
            known.setdefault(valid, self._evaluated(Strategy(*valid)))
        return known.setdefault(key, known[valid])

    @property
    def replicated(self) -> Strategy:
        found = self.nearest(self.rule, ((),) * len(self.rule.factors))
        assert found is not None
        return found

    def _legalised(
        self, rule: Rule, split: Split, pending: Axes, carriers: frozenset[int]
    ) -> tuple[Rule, Split, Axes, frozenset[int]]:
        if rule.annotation is not None:
            allowed = [tuple(axis for axis in axes if not axis.bit & self.barred) for axes in split]
            layout = rule.annotation.nearest(Layout(allowed))
            if self.role == PORT:  # callers need even tiles, over axes that they can name
                even_dims = (dividing_prefix(axes, size or 1) for axes, size in zip(layout.dims, self.types[0].shape))
                layout = rule.annotation.nearest(Layout(map(nameable_prefix, even_dims)))
            return rule, layout.dims, layout.partial, frozenset(range(self.operands) if layout.partial else ())
        axes_of, taken = [], self.barred | clashes(pending)
        for factor, even, axes in zip(rule.factors, rule.even, split):
            if isinstance(factor, Pinned):
                axes, taken = factor.axes, taken | clashes(factor.axes)
            elif axes and isinstance(factor, Whole):
                axes = ()
            elif axes:
                axes, taken = _unclashing(dividing_prefix(axes, factor.size) if even else axes, taken)
            axes_of.append(axes)
        for factors in rule.compounds * len(rule.compounds):  # clearing one factor may block another
            blocked = False
            for index in factors:
                axes_of[index] = () if blocked else axes_of[index]
                blocked = count(axes_of[index]) != rule.factors[index].size or blocked
        return rule, tuple(axes_of), pending, carriers

    def _evaluated(self, strategy: Strategy) -> Strategy | None:
        rule, split = strategy.rule, strategy.split
        layouts: list[Layout] = []
        summed, moves = [], rule.sends
        for index, axes in enumerate(split):
            if axes:
                moves = moves or isinstance(rule.factors[index], Moved)
                if isinstance(rule.factors[index], Reduced):
                    summed.append(index)
        strategy.touched = 0
        for port, dims in enumerate(rule.ports):
            is_result = port >= self.operands
            partial = rule.unreduced[is_result]
            if is_result or port in strategy.carriers:
                partial += strategy.pending
            if summed and (is_result or port in rule.accumulates):
                own = {index for factors in dims for index in factors}
                partial += tuple(axis for index in summed if index not in own for axis in split[index])
            if rule.once and is_result and not self.types[port].opaque:
                partial = self.planner.devices.free_axes(self.manual)
            if not port or dims != rule.ports[port - 1] or partial != layouts[-1].partial:
                layout = Layout(_dims_of(rule, port, split), partial, rule.combiner)
            layouts.append(layout)
            strategy.touched += self.types[port].local(layout).bytes
        strategy.layouts = tuple(layouts)
        strategy.work, strategy.price = rule.flops or float(rule.stays_spread), 0.0
        for factor, axes in zip(rule.factors, split) if strategy.work else ():
            strategy.work *= tile_size(factor.size, axes) / (factor.size or 1)
        if moves:
            assert self._price is not None
            try:
                strategy.price = self._price(strategy)
            except InfeasibleError:
                return None
        return strategy

    # Fitting strategies to layouts

    def merged(
        self, rule: Rule, wishes: Iterable[tuple[int, Layout]], fixed: dict[int, Axes] | None = None, taken: int = 0
    ) -> Split:
        """Grant each port's wish, in order, as far as earlier ones leave room. `fixed` factors are settled."""
        fixed = fixed or {}
        split: list[Axes] = [()] * len(rule.factors)
        for index, axes in fixed.items():
            split[index] = axes
            if axes and not isinstance(rule.factors[index], Whole):
                taken |= clashes(axes)
        for port, layout in wishes if len(fixed) < len(split) else ():
            if layout.bits & ~taken:
                for index, axes in project(rule, port, layout).items():
                    own = split[index]
                    grows = len(axes) > len(own) and index not in fixed and axes[: len(own)] == own
                    if grows and not isinstance(rule.factors[index], Whole):
                        more, taken = _unclashing(axes[len(own) :], taken)
                        split[index] += more
        return tuple(split)

    def rehomed(self, strategy: Strategy, wanted: Iterable[Axes], settled: Iterable[int] = ()) -> Iterator[Strategy]:
        """Variants that put the wanted axes which the strategy leaves idle on one of its other factors."""
        rule, split = strategy.rule, strategy.split
        taken = self.barred | clashes(sum(split, strategy.pending))
        idle, _ = _unclashing(tuple({axis: None for axes in wanted for axis in axes if not axis.bit & taken}), taken)
        homes = [i for i, factor in enumerate(rule.factors) if i not in settled and not isinstance(factor, Whole)]
        for first in homes if idle else ():
            wider, rest = list(split), idle
            for index in (first, *homes):  # what would leave shards empty spills over to the other factors
                room = rule.factors[index].size // count(wider[index]) if rest else 0
                while rest and rest[0].size <= room:
                    wider[index], room, rest = wider[index] + rest[:1], room // rest[0].size, rest[1:]
            variant = self.nearest(rule, tuple(wider), strategy.pending, strategy.carriers)
            if variant is not None and variant is not strategy:
                yield variant

    def adapted(self, current: Strategy, port: int, layout: Layout) -> list[Strategy]:
        """Other strategies that suit `layout` at this port, and are otherwise as like the current one as can be."""
        key = current, port, layout
        found = self.found.adapted.get(key)
        if found is None:
            every: list[Strategy] = []
            for rule in self.rules:
                every += self._adapted_by(rule, current, port, layout)
            found = self.found.adapted[key] = _distinct(every, current)
        return found

    def _adapted_by(self, rule: Rule, current: Strategy, port: int, layout: Layout) -> Iterator[Strategy]:
        others = [(other, current.layouts[other]) for other in self.by_weight if other != port]
        has_sum = layout.partial or current.pending
        for wish, pending, carriers in (
            self._sum_options(rule, current, port, layout) if has_sum else [(layout, (), ())]
        ):
            fixed = project(rule, port, wish)
            made = self.nearest(rule, self.merged(rule, others, fixed, clashes(pending)), pending, carriers)
            if made is not None:
                yield made
                if made.work > current.work or (rule is self.rule and made.layouts[port].tiles < wish.tiles):
                    loose = made.layouts[port].tiles < wish.tiles
                    yield from self.rehomed(made, (*wish.dims, *current.split), () if loose else fixed)
                if (
                    port >= self.operands
                    and rule.lower
                    and not rule.flops
                    and made.layouts[port].partial != wish.partial
                ):
                    # To pick rows out of a gathered table can cost less than to add up what each device picked.
                    unsummed = (() if isinstance(f, Reduced) else axes for f, axes in zip(rule.factors, made.split))
                    yield from filter(None, [self.nearest(rule, tuple(unsummed), pending, carriers)])

    def _sum_options(
        self, rule: Rule, current: Strategy, port: int, layout: Layout
    ) -> Iterator[tuple[Layout, Axes, Iterable[int]]]:
        """What to do about pending sums: the layout to follow, the axes to carry, and the operands that carry them."""
        yield layout, (), ()
        is_result = port >= self.operands
        if layout.partial and layout.combiner == "add":
            made_here = {axis for axes in current.split for axis in axes} if is_result else ()
            for carriers in rule.linear:
                if is_result or port in carriers:
                    yield layout, layout.partial, carriers
                    yield layout, tuple(axis for axis in layout.partial if axis not in made_here), carriers
        elif current.pending and not is_result and rule.linear and not clashes(layout.axes) & clashes(current.pending):
            yield layout, current.pending, current.carriers
        if layout.partial and not is_result:
            for d, (axes, size) in enumerate(zip(layout.dims, self.types[port].shape)):
                if size % count(axes + layout.partial) == 0:
                    yield layout.reduced().with_dim(d, axes + layout.partial), (), ()

    def spread(self, current: Strategy) -> list[Strategy]:
        """Strategies that share out the work along the mesh axes which the current one leaves idle."""
        free = self.planner.devices.free_axes(self.manual, sum(current.split, ()))
        runs = dict.fromkeys((free, *by_mesh_axis(free)))
        return _distinct((each for run in runs for each in self.rehomed(current, [run])), current)

    def neighbours(self, current: Strategy) -> list[Strategy]:
        """Strategies that take the axes off one factor, and perhaps put them on another."""
        found = []
        for rule in self.rules:
            split = self.merged(rule, ((port, current.layouts[port]) for port in self.by_weight))
            found.append(self.nearest(rule, split))
            if rule is not current.rule:
                found.append(self.nearest(rule, self.merged(rule, enumerate(current.layouts))))
            for index, axes in enumerate(split):
                if (
                    axes
                    and rule is current.rule
                    and (fewer := self.nearest(rule, (*split[:index], (), *split[index + 1 :])))
                ):
                    found += [fewer, *self.rehomed(fewer, (axes,), (index,))]
        return _distinct(filter(None, found), current)


def _distinct(strategies: Iterable[Strategy], current: Strategy) -> list[Strategy]:
    """The cheapest for each set of layouts, unless the current one is as good."""
    best = {current.layouts: current}
    for strategy in strategies:
        rival = best.get(strategy.layouts)
        if rival is None or (strategy.price, strategy.work) < (rival.price, rival.work):
            best[strategy.layouts] = strategy
    return [strategy for strategy in best.values() if strategy is not current]


def _unclashing(axes: Axes, taken: int) -> tuple[Axes, int]:
    """The longest prefix that clashes neither with `taken` nor with itself, and what is taken with it."""
    for place, axis in enumerate(axes):
        if axis.bit & taken:
            return axes[:place], taken
        taken |= axis.clash
    return axes, taken
