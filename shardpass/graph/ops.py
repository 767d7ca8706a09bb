"""Values, ops, blocks and functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, Self

from shardpass.graph.attrs import NO_ATTRS, Attrs
from shardpass.graph.types import Type
from shardpass.placement.layout import Annotation, Axes, Layout

# Ops whose regions are part of the program around them. All other regions are scalar bodies.
WHILE = "stablehlo.while"
BRANCHES = frozenset({"stablehlo.case", "stablehlo.if"})
CALL = "shardpass.call"  # a call that must stay one; its region is the callee, which reads its arguments from outside
CONTROL_FLOW = BRANCHES | {WHILE, CALL}
COMPOSITE = "stablehlo.composite"  # one that stays; like a scalar body, its region is its decomposition, and shared
BARRIER = "stablehlo.optimization_barrier"

# What is left of the annotations after import: see ConstraintOp and BoundaryOp.
CONSTRAINT = "sdy.sharding_constraint"
TO_LOCAL, TO_GLOBAL = "shardpass.to_local", "shardpass.to_global"
SHARDING_RULE = "sdy.sharding_rule"  # the attribute of a custom call that states its factors

FRONTEND = "mhlo.frontend_attributes"
PLACEMENT = "annotate_device_placement"  # the custom call with which JAX moves a value between memories

COLLECTIVES = frozenset(
    f"stablehlo.{name}"
    for name in (
        "all_gather",
        "all_reduce",
        "all_to_all",
        "reduce_scatter",
        "collective_permute",
        "collective_broadcast",
        "collective_reduce",
    )
)
_EFFECTS = frozenset(f"stablehlo.{name}" for name in ("infeed", "outfeed", "send", "recv", "rng"))
_COPIES = frozenset({PLACEMENT, "MoveToHost", "MoveToDevice", "Unpin"})
_CALL_CONTENTS = ("mhlo.attributes", "mhlo.backend_config")
_KNOWN_DIALECTS = ("stablehlo.", "chlo.", "mhlo.", "sdy.", "shardpass.", "shape.", "tensor.", "arith.")

# Keys in `Op.attrs` that are not written.
TUPLES = "shardpass.tuples"  # the Nesting of the operands and of the results
CAPTURED = "shardpass.captured"  # how many trailing operands are values that the bodies use from outside
DEVICE_ID = "shardpass.device"  # the device of a maximal sharding, which alone may run the op
FILLED = "shardpass.filled"  # the share of a ragged product's rows that are expected to be in a group
ORIGINAL = "shardpass.original"  # clones the MLIR op, as the bindings cannot hold a complex dense attribute
POSITIONS = "shardpass.positions"  # the operand of an argmax that counts along the reduced dimension
PLACE_ONLY = "shardpass.place_only"  # on an argmax of which nothing reads the maximum itself
ACTS_AS = "shardpass.acts_as"  # what the target says of a custom call: "identity" or "pointwise"
MARKS = "shardpass.marks"  # the number of the argument that such an identity is applied to
IN_TURN = "shardpass.in_turn"  # on a loop whose trips must not overlap, as each fills the memory
UNWRITTEN = frozenset({IN_TURN, TUPLES, CAPTURED, DEVICE_ID, FILLED, ORIGINAL, POSITIONS, PLACE_ONLY, ACTS_AS, MARKS})

# Tuples are flattened on reading. A nesting is None for a leaf, and a tuple of nestings for a tuple.
Nesting = tuple["Nesting", ...] | None


class Value:
    __slots__ = ("op", "type")

    def __init__(self, type: Type, op: Op | None = None) -> None:
        self.type, self.op = type, op

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape


type_of: Callable[[Value], Type] = attrgetter("type")
_allocate = object.__new__


class Op:
    """`manual` lists the axes along which the op is already per-device code. `loc` is an `ir.Location`.

    Only added collectives have `traffic`.
    """

    __slots__ = ("attrs", "loc", "manual", "name", "operands", "regions", "results", "traffic")
    details: Any = None  # what else two ops must agree in to be alike

    def __init__(
        self,
        name: str,
        operands: Sequence[Value],
        types: Iterable[Type],
        attrs: Attrs = NO_ATTRS,
        regions: tuple[Block, ...] = (),
        loc: Any = None,
        manual: Axes = (),
        traffic: Traffic | None = None,
    ) -> None:
        self.name, self.operands, self.attrs, self.regions = name, operands, attrs, regions
        self.loc, self.manual, self.traffic = loc, manual, traffic
        self.results: list[Value] = []
        for type in types:
            self.results.append(Value(type, self))

    def making(self, results: Sequence[Value]) -> Self:
        """Take over these values from the op that made them, which must go."""
        for value in results:
            value.op = self
        return self.standing_for(results)

    def standing_for(self, results: Sequence[Value]) -> Self:
        """For an op that is in no graph, such as one of a draft: the values stay those of their own op."""
        self.results = list(results)
        return self

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def title(self) -> str:
        """The op as messages name it."""
        target = self.attrs.string("call_target_name")
        return f"{self.name} @{target}" if target else self.name


def plain_op(name: str, operands: Sequence[Value], type: Type, attrs: Attrs, loc: Any) -> Op:
    """An op with one result and no regions. Nearly all are such, and this takes half the time of the constructors."""
    op, result = _allocate(Op), _allocate(Value)
    op.name, op.operands, op.attrs = name, operands, attrs
    op.results, op.loc, op.traffic = [result], loc, None
    op.regions = op.manual = ()
    result.type, result.op = type, op
    return op


@dataclass(eq=False, slots=True)
class Block:
    """A region's one block; `results` are its terminator's operands. Scalar bodies are shared and never changed."""

    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    terminator: str = "stablehlo.return"


class Constraint(NamedTuple):
    """An identity that says something of layouts. Shardings pass it only in the directions allowed."""

    annotation: Annotation | None = None
    forward: bool = True
    backward: bool = True
    group: int | None = None
    binds_operand: bool = False  # it stood on the op that makes the operand, not between that op and its users
    is_planned: bool = False  # the automatic plan's, not the user's


class ConstraintOp(Op):
    """Without a result it only steers propagation."""

    __slots__ = ("constraint",)

    def __init__(
        self, constraint: Constraint, operands: Sequence[Value], loc: Any, manual: Axes, name: str = CONSTRAINT
    ) -> None:
        super().__init__(name, operands, map(type_of, operands), loc=loc, manual=manual)
        self.constraint = constraint

    @property
    def details(self) -> Constraint:
        return self.constraint


class BoundaryOp(Op):
    """The edge of a manual region: `annotation` has the global value's manual axes; `outer` was manual already.

    With `picks`, the terms that it leaves pending are all zero bits but one.
    """

    __slots__ = ("annotation", "outer", "picks")
    annotation: Annotation
    outer: Axes
    picks: bool

    @property
    def details(self) -> tuple[Annotation, Axes, bool]:
        return self.annotation, self.outer, self.picks


class Reason(NamedTuple):
    """Why a collective exists: `user` wants `value` in another layout, or, without one, its own algorithm needs it."""

    user: Op
    value: Value | None = None
    source: Layout | None = None
    target: Layout | None = None


class Traffic(NamedTuple):
    """The axes that a collective crosses, and the reasons that it is there."""

    axes: Axes
    reasons: tuple[Reason, ...] = ()


class ManualRegion(NamedTuple):
    """Ops that the source spelled as one manual region, as they were imported; `outer` was manual around it."""

    outer: Axes
    ops: list[Op]


@dataclass(eq=False, slots=True)
class Function:
    """An entry point. Annotations are per leaf of the signature; attribute dictionaries per argument and result."""

    name: str
    body: Block
    attrs: Attrs
    argument_attrs: list[Attrs]
    result_attrs: list[Attrs]
    nesting: tuple[tuple[Nesting, ...], tuple[Nesting, ...]]
    loc: Any
    argument_locs: list[Any]
    return_loc: Any
    argument_annotations: list[Annotation | None] = field(default_factory=list)
    result_annotations: list[Annotation | None] = field(default_factory=list)
    manual_regions: list[ManualRegion] = field(default_factory=list)

    @staticmethod
    def around(
        body: Block, loc: Any, arguments: Iterable[Annotation | None], results: Iterable[Annotation | None]
    ) -> Function:
        """One that is only solved, and never written."""
        taken, given = len(body.arguments), len(body.results)
        ports = [NO_ATTRS] * taken, [NO_ATTRS] * given, ((None,) * taken, (None,) * given)
        return Function("", body, NO_ATTRS, *ports, loc, [loc] * taken, loc, list(arguments), list(results))

    @property
    def annotations(self) -> list[Annotation | None]:
        return self.argument_annotations + self.result_annotations


def notes_of(op: Op) -> dict[str, Any]:
    """The attributes that say nothing of what the op computes, and that whatever stands in for it must keep."""
    return {
        name: value
        for name, value in op.attrs.items
        if "." in name and not name.startswith(("shardpass.", "sdy.")) and name not in _CALL_CONTENTS
    }


def inherit_notes(source: Op, made: Iterable[Op], results: Sequence[Value]) -> None:
    """Ops of the source's own kind get all its notes, and those that make its results its frontend attributes."""
    notes = notes_of(source)
    frontend = {FRONTEND: notes[FRONTEND]} if FRONTEND in notes else {}
    for op in made if notes else ():
        gives_result = not op.traffic and any(value in results for value in op.results)
        op.attrs = Attrs((notes if op.name == source.name else frontend if gives_result else {}) | op.attrs.by_name)


def leaf_ranges(nestings: Iterable[Nesting]) -> list[slice]:
    """Where the leaves of each argument or result lie among those of all."""
    ranges, start = [], 0
    for nesting in nestings:
        inner = [slice(1)] if nesting is None else leaf_ranges(nesting)
        ranges.append(slice(start, start := start + (inner[-1].stop if inner else 0)))
    return ranges


def walk(block: Block) -> Iterator[Op]:
    """The ops of a block and of the control flow in it, each after its regions."""
    for op in block.ops:
        if op.regions and op.name in CONTROL_FLOW:
            for region in op.regions:
                yield from walk(region)
        yield op


def blocks(body: Block) -> list[Block]:
    """The block, and then those of the control flow in it, outer ones first."""
    found = [body]
    for block in found:
        for op in block.ops:
            if op.regions and op.name in CONTROL_FLOW:
                found += op.regions
    return found


def uses(op: Op) -> Sequence[Value]:
    """An op's operands, and the values that its control-flow regions read from outside."""
    if op.name not in CONTROL_FLOW:
        return op.operands
    found = dict.fromkeys(op.operands)
    for region in op.regions:
        found.update(dict.fromkeys(captures(region)))
    return list(found)


def captures(block: Block) -> list[Value]:
    own = {*block.arguments, *(value for op in block.ops for value in op.results)}
    read = [*(value for op in block.ops for value in uses(op)), *block.results]
    return [value for value in dict.fromkeys(read) if value not in own]


def is_effect(op: Op) -> bool:
    """Whether running the op twice, or not at all, can be told from running it once."""
    if "has_side_effect" in op.attrs.by_name:  # JAX marks a placement so only to keep it from being merged
        return op.attrs.flag("has_side_effect") and op.attrs.string("call_target_name") != PLACEMENT
    return op.name in _EFFECTS


def is_kept_composite(op: Op) -> bool:
    return op.name == COMPOSITE and "decomposition" not in op.attrs


def is_placed(op: Op) -> bool:
    """Whether it is a custom call with a maximal sharding, such as a pure callback. Only that device may run it."""
    return op.name == "stablehlo.custom_call" and DEVICE_ID in op.attrs


def is_pure(op: Op) -> bool:
    for region in op.regions:
        if not all(map(is_pure, region.ops)):
            return False
    return op.name.startswith(_KNOWN_DIALECTS) and not is_effect(op)


def is_mergeable(op: Op) -> bool:
    """Whether one run may serve for two on the same operands. Not if each makes a thing of its own: a buffer, a
    token or a future, whatever a custom call makes from nothing, or a copy in another memory."""
    for value in op.results:
        if value.type.opaque and not value.type.element.startswith("tensor"):
            return False
    if _only_computes(op.name) and not op.regions and "has_side_effect" not in op.attrs.by_name:
        return True
    if op.name == "stablehlo.custom_call" and (not op.operands or op.attrs.string("call_target_name") in _COPIES):
        return False
    return op.name != BARRIER and is_pure(op)


@functools.lru_cache(maxsize=1024)
def _only_computes(name: str) -> bool:
    return name.startswith(_KNOWN_DIALECTS) and name not in (*_EFFECTS, BARRIER, "stablehlo.custom_call")


def remove_dead_ops(block: Block, live: set[Value] | None = None) -> None:
    """A constraint without a result stays: it steers propagation."""
    live = set() if live is None else live
    live.update(block.results)
    kept = []
    for op in reversed(block.ops):
        if not live.isdisjoint(op.results) or (not op.results and op.name == CONSTRAINT) or not is_pure(op):
            if op.regions and op.name in CONTROL_FLOW:
                for region in op.regions:
                    remove_dead_ops(region, live)
            live.update(op.operands)
            kept.append(op)
    block.ops = kept[::-1]
