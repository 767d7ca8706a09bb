"""A rule says how the dimensions of an op relate. Propagation, cost, masking and lowering all follow from it.

Dimensions that share a *factor* are split together. A matrix product is

    i, j, k = Parallel(m), Parallel(n), Reduced(depth)
    Rule(operands=[(i, k), (k, j)], results=[(i, j)], linear=[{0}, {1}], flops=2 * m * n * depth)

A dimension may be several factors, major first, or None if it stays whole and relates to nothing.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from operator import attrgetter

from shardpass.graph.attrs import Attrs
from shardpass.graph.ops import SHARDING_RULE, Op, Value
from shardpass.graph.types import Scalar, Type
from shardpass.placement.layout import Annotation, Axes, Layout
from shardpass.spmd.builder import DeviceBuilder


@dataclass(eq=False, slots=True)
class Factor:
    size: int
    _: KW_ONLY
    even: bool = False  # only axes that divide `size` may split it
    propagates: bool = True


class Parallel(Factor):
    """Each index is computed apart from the others, so a split costs nothing. Padding stays garbage."""

    __slots__ = ()


class Reduced(Factor):
    """Results that lack it are combined over it, so a split leaves them partial."""

    __slots__ = ()


class Moved(Factor):
    """If it is split, the rule's own lowering exchanges data. Its dimensions may differ in length."""

    __slots__ = ()


class MovedAndReduced(Moved, Reduced):
    """The lowering exchanges data, and leaves the results partial."""

    __slots__ = ()


class Whole(Factor):
    """The op cannot work on a part of it. Axes that arrive on it move elsewhere, or are gathered with a remark."""

    __slots__ = ()


@dataclass(eq=False, slots=True)
class Pinned(Factor):
    """Always split by exactly these axes."""

    axes: Axes = ()


Dim = Factor | tuple[Factor, ...] | None
FactorsByDim = tuple[tuple[int, ...], ...]
Lowering = Callable[["Site"], Sequence[Value]]


class Flow(Enum):
    """How eagerly shardings propagate through an op."""

    FIRST = "first"  # elementwise ops, reshapes and transposes
    FORWARD_FIRST = "forward first"  # dynamic slices and updates
    NORMAL = "normal"
    BACKWARD_FIRST = "backward first"  # broadcasts
    FORWARD_ONLY = "forward only"
    BACKWARD_ONLY = "backward only"
    NEVER = "never"


class Arithmetic(Enum):
    """What an op does to the elements of its `linear` operands, and over its `Reduced` factors."""

    NONE = "none"  # it moves or picks them, and zero bits stay zero bits
    SUMS = "sums"
    SCALING = "scaling"  # each by itself, by one factor
    PRODUCTS = "products"  # or anything else


class InfeasibleError(Exception):
    """Raised by a lowering that cannot do a split of its `Moved` factors; the strategy is then never chosen."""


@dataclass(eq=False)
class Rule:
    operands: Sequence[Sequence[Dim]]
    results: Sequence[Sequence[Dim]]
    _: KW_ONLY
    # Builds one device's code. By default: mask the padding of reduced factors, and run the op on the tiles.
    lower: Lowering | None = None
    flow: Flow = Flow.NORMAL
    # Each set of operands in which the op is jointly linear: pending sums may pass, where `is_safe` says so.
    linear: Sequence[Collection[int]] = ()
    arithmetic: Arithmetic = Arithmetic.PRODUCTS
    # The op that combines the terms of `Reduced` factors, and the operands that are one more term, such as an init.
    combiner: str = "add"
    accumulates: Collection[int] = ()
    # The operand that divides. The default lowering fills its padding with ones.
    divisor: int | None = None
    # Heavy compute, which is never spread over fewer devices to save traffic.
    flops: float = 0.0
    # Whether those run on the units for products, and at which share of a large product's rate.
    is_product: bool = True
    pace: float = 1.0
    # A call whose code is not in the module, and of whose work nothing is known.
    hides_work: bool = False
    # Nor is an op that holds a caller's memory, though it computes nothing.
    stays_spread: bool = False
    # It is a collective itself, so its traffic falls with its tile.
    sends: bool = False
    # Cheap enough to recompute in every wanted layout, if its operands are constants.
    cheap: bool = False
    # Other ways to see the op, which the choice of layouts weighs beside this one. Shardings propagate by this one.
    alternatives: Sequence[Rule] = ()
    # What to tell the user if the op makes a result whole that propagation has split.
    advice: str = ""
    # Only for the ops that carry annotations and effects.
    annotation: Annotation | None = None
    unreduced: tuple[Axes, Axes] = ((), ())  # fixed pending axes of the operands, and of the results
    once: bool = False  # one device runs it, so its results are terms that all others fill with zeros

    factors: list[Factor] = field(init=False)
    # For each port (the operands, then the results) and dimension, indices into `factors`.
    ports: list[FactorsByDim] = field(init=False)
    compounds: list[tuple[int, ...]] = field(init=False)  # the dimensions of several factors
    even: list[bool] = field(init=False)
    # For each port, the one factor of each dimension; None unless all have one, which takes any axes.
    plain: list[tuple[int, ...] | None] = field(init=False)
    moves: bool = field(init=False)  # it sends, or some factor is `Moved`
    needs_whole: bool = field(init=False)  # some factor is `Whole`
    is_heavy: bool = field(init=False)  # it computes much, or needs a dimension whole

    def __post_init__(self) -> None:
        index: dict[Factor, int] = {}
        if self.annotation:
            self.combiner = self.annotation.layout.combiner

        def numbered(dim: Dim) -> tuple[int, ...]:
            if isinstance(dim, Factor):
                return (index.setdefault(dim, len(index)),)
            return tuple([index.setdefault(factor, len(index)) for factor in dim or ()])

        self.ports = [tuple(map(numbered, dims)) for dims in (*self.operands, *self.results)]
        self.factors = list(index)
        kinds = set(map(type, index))
        self.moves = self.sends or any(issubclass(kind, Moved) for kind in kinds)
        self.needs_whole = Whole in kinds
        self.is_heavy = bool(self.flops) or (self.needs_whole and not self.cheap)
        self.compounds, self.even, self.plain = _structure(tuple(self.ports), tuple([f.even for f in index]))

    @property
    def likeness(self) -> Hashable:
        """Equal for rules that differ in nothing but the code of `lower`."""
        factors = [(type(f), f.size, f.even, f.propagates, isinstance(f, Pinned) and f.axes) for f in self.factors]
        sets = tuple(map(frozenset, (self.accumulates, *self.linear)))
        others = tuple([rule.likeness for rule in self.alternatives]) if self.alternatives else ()
        return len(self.operands), tuple(self.ports), *factors, sets, others, self.lower is None, _PLAIN_FIELDS(self)

    def without_code(self) -> Rule:
        """A copy that can outlive its program, to which a lowering refers. It is not for lowering."""
        if self.lower is None and not self.alternatives:
            return self
        bare = copy.copy(self)
        bare.lower, bare.alternatives = self.lower and _no_code, ()
        return bare


_PLAIN_FIELDS = attrgetter(
    *("flow", "arithmetic", "combiner", "divisor", "flops", "is_product", "pace", "hides_work", "stays_spread"),
    *("cheap", "advice", "annotation", "unreduced", "once", "sends"),
)


def _no_code(site: Site) -> Sequence[Value]:
    raise AssertionError(f"the rule of {site.op.title} is a copy without its code")


@functools.lru_cache(maxsize=1024)
def _structure(
    ports: tuple[FactorsByDim, ...], stated_even: tuple[bool, ...]
) -> tuple[list[tuple[int, ...]], list[bool], list[tuple[int, ...] | None]]:
    compounds = [dim for dims in ports for dim in dims if len(dim) > 1]
    even = [stated or any(i in dim for dim in compounds) for i, stated in enumerate(stated_even)]
    plain = [sum(dims, ()) if all(len(dim) == 1 and not even[dim[0]] for dim in dims) else None for dims in ports]
    return compounds, even, plain


def parallel(shape: Sequence[int]) -> list[Factor]:
    return [Parallel(size) for size in shape]


def unrelated(values: Sequence[Value]) -> list[list[Dim]]:
    """Dimensions that stay whole, for values that are small or have no bearing on the op's work."""
    return [[None] * value.type.rank for value in values]


@dataclass(slots=True)
class Site:
    """One op under one strategy. `op` has the global types, and `operands` are this device's tiles.

    What the lowering builds serves every op with the same name, attributes, bodies and types. So it may depend on
    nothing else, except for constant operands where the rule was registered with `constants=True`.
    """

    b: DeviceBuilder
    op: Op
    rule: Rule
    split: Sequence[Axes]  # by factor
    operands: Sequence[Value]
    operand_layouts: Sequence[Layout]
    result_layouts: Sequence[Layout]

    def axes(self, factor: Factor) -> Axes:
        return self.split[self.rule.factors.index(factor)] if factor in self.rule.factors else ()

    @property
    def types(self) -> list[Type]:
        """The types of this device's results."""
        return [value.type.local(layout) for value, layout in zip(self.op.results, self.result_layouts)]

    def same(self, operands: Sequence[Value] | None = None, types: Sequence[Type] = (), **attrs: str) -> list[Value]:
        """The op itself, on the tiles, with some attributes changed."""
        op = self.op
        changed = (
            Attrs(op.attrs.without(SHARDING_RULE).by_name, **attrs) if attrs or SHARDING_RULE in op.attrs else None
        )
        operands = self.operands if operands is None else operands
        return self.b.emit(op.name, operands, types or self.types, changed or op.attrs, op.regions)

    def masked(self, index: int, fill: Value | Scalar, kind: type[Factor] = Reduced) -> Value:
        """An operand with `fill` in the padding of its factors of this kind."""
        value, shape = self.operands[index], self.op.operands[index].shape
        for dim, factors in enumerate(self.rule.ports[index]):
            if any(isinstance(self.rule.factors[factor], kind) for factor in factors):
                value = self.b.mask_padding(value, dim, shape[dim], self.operand_layouts[index].dims[dim], fill)
        return value

    def neutral_operands(self) -> list[Value]:
        """The operands, with padding that does no harm."""
        if self.rule.divisor is not None:
            return [
                self.masked(i, 1, Factor) if i == self.rule.divisor else tile for i, tile in enumerate(self.operands)
            ]
        if not any(axes and isinstance(factor, Reduced) for factor, axes in zip(self.rule.factors, self.split)):
            return list(self.operands)
        fills = (value.type.identity(self.rule.combiner) or -0.0 for value in self.operands)
        return [self.masked(index, fill) for index, fill in enumerate(fills)]
