"""What a back end can run, and which of its collectives does the work of one that it lacks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from shardpass.graph.types import Type
from shardpass.target.wiring import Wiring

COLLECTIVES = (
    "all_gather",
    "all_reduce",
    "reduce_scatter",
    "all_to_all",
    "collective_permute",
    "collective_broadcast",
)
REDUCING = ("all_reduce", "reduce_scatter")
REDUCTIONS = ("add", "multiply", "maximum", "minimum", "and", "or")
INDEX_TYPES = ("i8", "i16", "i32", "i64", "ui8", "ui16", "ui32", "ui64")
CARRIED_TYPES = ("i1", *INDEX_TYPES, "f8E4M3FN", "f8E5M2", "f16", "bf16", "f32", "f64", "complex<f32>", "complex<f64>")
CONTROL_FLOW = ("if", "while")

# The collectives from which each can be made, best first. Failing those, any can be made from an all_gather.
_STAND_INS = {
    "all_gather": ("all_to_all", "collective_permute", "all_reduce"),
    "all_reduce": ("reduce_scatter",),
    "reduce_scatter": ("all_to_all", "all_reduce", "all_gather", "collective_permute"),
    "all_to_all": ("all_gather", "collective_permute"),
}
# What a reduction of booleans is on the numbers 0 and 1.
ON_BITS = {"or": "maximum", "add": "maximum", "and": "minimum", "multiply": "minimum"}
EXTREMA = ("maximum", "minimum")
# Integers into which a float is cut, best first. NCCL has no i16, so XLA would send twice its bytes.
_DIGITS = ("i64", "i32", "i8", "i16")
# The widest integers that each float holds exactly.
_WHOLE_NUMBERS = {"f64": "i32", "f32": "i16", "f16": "i8", "bf16": "i8"}


@dataclass(frozen=True, slots=True)
class Capabilities:
    """The keys of a target's `[backend]` table that limit the ops. None stands for any."""

    collectives: tuple[str, ...] = COLLECTIVES
    reductions: tuple[str, ...] | None = None
    collective_types: tuple[str, ...] | None = None
    index_types: tuple[str, ...] = INDEX_TYPES
    dynamic_offsets: bool = True
    out_of_range_indices: bool = True
    interior_padding: bool = True
    missing_ops: tuple[str, ...] = ()
    fenced_ops: tuple[str, ...] = ()
    added_control_flow: tuple[str, ...] = CONTROL_FLOW
    composites: tuple[str, ...] = ()
    identity_calls: tuple[str, ...] = ()
    pointwise_calls: tuple[str, ...] = ()
    wiring: Wiring = Wiring()  # noqa: RUF009 (it is frozen)

    @property
    def limits_collectives(self) -> bool:
        if len(self.collectives) < len(COLLECTIVES) or self.wiring.limits_groups:
            return True
        return (self.reductions, self.collective_types) != (None, None)

    def misses(self, name: str) -> bool:
        """`name` is that of an op, or the target of a custom call."""
        return matches(name, self.missing_ops)

    def fences(self, name: str) -> bool:
        return matches(name, self.fenced_ops)

    def may_add(self, control_flow: str) -> bool:
        return control_flow in self.added_control_flow and not self.misses(f"stablehlo.{control_flow}")

    def keeps(self, composite: str) -> bool:
        return matches(composite, self.composites) and not (
            self.misses(composite) or self.misses("stablehlo.composite")
        )

    def unwired(self) -> Capabilities:
        """What is left among devices that no one collective joins: permutes, or else gathers among more devices."""
        kind = "collective_permute" if "collective_permute" in self.collectives else "all_gather"
        return replace(self, collectives=(kind,))

    def index_type(self, bits: int) -> str:
        """The narrowest type for numbers of so many bits, none of them negative; i64 if there is none."""
        roomy = [each for name in self.index_types if (each := Type((), name)).integer_range[1] >= 2**bits - 1]
        return min(roomy, key=lambda each: (each.bits, not each.is_unsigned), default=Type((), "i64")).element

    def carrier(self, type: Type, reduction: str | None = None) -> Type | None:
        """The type as which a value crosses the network, without losing a bit. It may gain a last dimension.

        `reduction` is None for a collective that only moves data, and empty for a body that has no name.
        """
        listed = self.collective_types
        named = reduction is None or self.reductions is None or reduction in self.reductions
        if named and (listed is None or type.element in listed):
            return type
        if type.is_bool:
            others = (Type((), each) for each in listed or ("i8",) if each != "i1" and "complex" not in each)
            number = min(others, key=lambda each: each.bits, default=None)
            return number and self.carrier(type.with_element(number.element), reduction and ON_BITS.get(reduction))
        if not named or reduction == "" or type.opaque or type.is_quantized:
            return None
        if type.is_complex:
            parts = type.part.with_shape((*type.shape, 2))
            return self.carrier(parts, reduction) if reduction in (None, "add") else None
        scalars = [Type((), each) for each in listed or () if each != "i1" and "complex" not in each]
        fitting = [type.with_element(each.element) for each in scalars if holds(each, type)]
        if reduction is None:  # any type will do for the bits alone
            for each in scalars:
                if type.bits % each.bits == 0:
                    parts_of_one = [type.bits // each.bits] * (type.bits > each.bits)
                    fitting.append(Type((*type.shape, *parts_of_one), each.element))
        return min(fitting, key=lambda each: (each.bytes, each.rank, not each.is_integer), default=None)

    def digits(self, type: Type) -> tuple[str, str] | None:
        """The integer type into which a float is cut to be added to zeros, and the type in which that is done."""
        usable = [each for each in _DIGITS if each != "i64" or each in self.index_types]
        fitting = [each for each in usable if type.bits % Type((), each).bits == 0]
        ways = [(each, added.element) for each in fitting if (added := self.carrier(Type((), each), "add"))]
        for number, whole in _WHOLE_NUMBERS.items():
            if whole in fitting and self.carrier(Type((), number), "add") is Type((), number):
                ways.append((whole, number))
        return min(ways, key=lambda way: Type((), way[1]).bits / Type((), way[0]).bits, default=None)

    def key(self, type: Type, extremum: str) -> str | None:
        """The integer type in which collectives can take the maximum or minimum of floats; None if there is none."""
        for key in ("i64",) if type.bits > 32 else ("i16", "i32") if type.bits == 16 else ("i32",):
            if key in self.index_types and self.carrier(Type((), key), extremum):
                return key
        return None

    def without_extrema(self) -> Capabilities:
        named = REDUCTIONS if self.reductions is None else self.reductions
        return replace(self, reductions=tuple(each for each in named if each not in EXTREMA))

    def reducing(self, element: str, reduction: str) -> Capabilities:
        """What is left for a reduction of this kind."""
        if self.carrier(Type((), element), reduction):
            return self
        return replace(self, collectives=tuple(kind for kind in self.collectives if kind not in REDUCING))

    def stand_in(self, kind: str) -> str | None:
        """The collective from which one that is missing is made; None if there is none."""
        found = next((other for other in _STAND_INS.get(kind, ()) if other in self.collectives), None)
        if (kind, found) == ("reduce_scatter", "collective_permute"):
            return "all_to_all"  # which is made of those
        return found or (None if kind == "all_gather" else "all_gather")

    def launches(self, kind: str, group: int) -> list[tuple[str, float]]:
        """The collectives that are emitted for one, each with its operand's size as a multiple of the original's."""
        other = None if kind in self.collectives else self.stand_in(kind)
        if other is None:
            return [(kind, 1.0)]
        if kind == "all_gather":
            return [(other, 1.0)] * (group - 1) if other == "collective_permute" else [(other, float(group))]
        if other == "collective_permute":
            return [(other, 1 / group)] * (group - 1)
        if other == "reduce_scatter":
            return [(other, 1.0), *((each, size / group) for each, size in self.launches("all_gather", group))]
        return self.launches(other, group)


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def holds(wide: Type, narrow: Type) -> bool:
    """Whether converting to `wide` and back changes no value."""
    if wide.is_integer and narrow.is_integer:
        return wide.bits > narrow.bits and (narrow.is_unsigned or not wide.is_unsigned)
    return wide.element in ("f32", "f64") and narrow.is_float and wide.bits > narrow.bits


EVERYTHING = Capabilities()
