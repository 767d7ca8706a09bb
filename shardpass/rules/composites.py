"""The factors of a composite that the back end keeps. They follow from the rules of the ops in its decomposition.

    composite @norm(%x, %gain)    // mean over the last dimension, rsqrt, two products
    =>
    (batch, row, feature), (feature) -> (batch, row, feature), of which only `feature` needs communication

The back end's kernel sees a tile as if it were the whole. So a dimension along which the decomposition counts, or whose
size an attribute holds, is never split while the composite stays.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from enum import Flag, auto

from shardpass.analysis.constants import splat_of
from shardpass.analysis.loops import passed_values
from shardpass.analysis.uses import dependents
from shardpass.graph.attrs import quoted
from shardpass.graph.ops import BARRIER, CONTROL_FLOW, Op, Value, walk
from shardpass.rules.rule import (
    Arithmetic,
    Dim,
    Factor,
    Moved,
    MovedAndReduced,
    Parallel,
    Reduced,
    Rule,
    Site,
    Whole,
)
from shardpass.rules.traps import may_trap

_ATTRIBUTES = "composite_attributes"
_NUMBER = re.compile(r"(?<![\w.])\d+(?:\.\d*)?(?:[eE][-+]?\d+)?(?![\w.])|\d+(?=x)")
_NAMES_DIMENSIONS = re.compile(r"(.*_)?(axis|axes|dims|dimensions|permutation)|dim|dimension")


class _Trait(Flag):
    NONE = 0
    SUMMED = auto()
    EXCHANGED = auto()  # a split of it takes communication of another kind
    FIXED = auto()  # the kernel must see all of it


class _Index:
    """Part of a dimension. Once it is found to be another, or several, those are its `parts`."""

    __slots__ = ("parts", "size", "traits")

    def __init__(self, size: int, traits: _Trait = _Trait.NONE) -> None:
        self.size, self.traits = size, traits
        self.parts: list[_Index] = []


def _leaves(indices: Sequence[_Index]) -> list[_Index]:
    found: list[_Index] = []
    for index in indices:
        if index.parts:
            index.parts = _leaves(index.parts)
        found += index.parts or [index] * (index.size > 1)
    return found


def _mark(indices: Sequence[_Index], trait: _Trait) -> None:
    for index in _leaves(indices):
        index.traits |= trait


def _tie(first: Sequence[_Index], second: Sequence[_Index]) -> None:
    """Two spellings of one dimension, major first."""
    while (first := _leaves(first)) and (second := _leaves(second)):
        small, large = sorted((first[0], second[0]), key=lambda index: index.size)
        if large.size % small.size:
            _mark([*first, *second], _Trait.EXCHANGED)
            return
        if small is large:
            first, second = first[1:], second[1:]
        else:
            small.traits |= large.traits
            large.parts = [small, _Index(large.size // small.size, large.traits)]


class Factors:
    """`rule` has no lowering: that takes a partitioner for the decomposition."""

    def __init__(self, op: Op, rule_of: Callable[[Op], Rule]) -> None:
        self._op, self._body, self._rule_of = op, op.regions[0], rule_of
        self._ports = [*self._body.arguments, *self._body.results]
        self._dims = functools.cache(lambda value: [[_Index(size)] for size in value.shape])
        self._sums: list[Value] = []
        for inner in walk(self._body):
            self._follow(inner)
        self._shapes = dict(self._shape_attributes())
        for inner in walk(self._body):
            for value in inner.results:
                self._mark_repeats(value)
        self._fixed: set[Factor] = set()
        self.rule = self._rule()

    def attributes(self, site: Site) -> dict[str, str] | None:
        """Those that differ for the tiles; None if the kernel cannot run on them."""
        if any(site.axes(factor) for factor in self._fixed):
            return None
        if not self._shapes:
            return {}
        stated, tiles = self._op.attrs.nested(_ATTRIBUTES), [*(each.type for each in site.operands), *site.types]
        entries = []
        for key in stated.by_name:
            numbers, colon, type = stated.text(key).partition(" : tensor<")
            if key in self._shapes:
                sizes = iter(tiles[self._shapes[key]].shape)
                numbers = _NUMBER.sub(lambda _, sizes=sizes: str(next(sizes)), numbers)  # type: ignore[misc]
            entries.append(f"{quoted(key)} = {numbers}{colon}{type}")
        return {_ATTRIBUTES: f"{{{', '.join(entries)}}}"}

    def _indices(self, value: Value) -> list[_Index]:
        return _leaves([index for dim in self._dims(value) for index in dim])

    def _follow(self, op: Op) -> None:
        if op.name in CONTROL_FLOW or op.name == BARRIER:
            for (first, *others), made in passed_values(op):
                for other in (*others, *made):
                    for pair in zip(self._dims(first), self._dims(other)):
                        _tie(*pair)
            return
        rule = self._rule_of(op)
        indices = [_Index(factor.size, _traits(factor, rule)) for factor in rule.factors]
        if any(_Trait.SUMMED in index.traits for index in indices):
            self._sums += op.results
        for value, dims in zip((*op.operands, *op.results), rule.ports):
            for own, size, factors in zip(self._dims(value), value.shape, dims):
                shared = [indices[factor] for factor in factors]
                if math.prod(index.size for index in shared) == size:
                    _tie(own, shared)
                else:
                    _mark([*own, *shared], _Trait.EXCHANGED if op.operands else _Trait.FIXED)
        if op.name == "stablehlo.iota":
            _mark(self._dims(op.result)[op.attrs.integer("iota_dimension")], _Trait.FIXED)

    def _mark_repeats(self, value: Value) -> None:
        """One axis cannot split two dimensions."""
        indices = self._indices(value)
        _mark([index for index in indices if indices.count(index) > 1], _Trait.EXCHANGED)

    def _shape_attributes(self) -> Iterator[tuple[str, int]]:
        """Those that are the shape of a port, with its number. Whatever another could be the size of is fixed."""
        stated = self._op.attrs.nested(_ATTRIBUTES)
        for key in stated.by_name:
            text = stated.text(key).partition(" : tensor<")[0]
            numbers = tuple(map(float, _NUMBER.findall(text)))
            if _NAMES_DIMENSIONS.fullmatch(key) and all(n < max(v.type.rank for v in self._ports) for n in numbers):
                continue
            is_list = text.startswith(("[", "array<", "dense<[")) and numbers
            ends = [value for value in self._ports if is_list and value.shape[-len(numbers) :] == numbers]
            tails = [[_leaves(dim) for dim in self._dims(value)[-len(numbers) :]] for value in ends]
            if len(numbers) > 1 and ends and ends[0].shape == numbers and all(each == tails[0] for each in tails):
                yield key, self._ports.index(ends[0])
            elif ends:
                _mark([index for tail in tails for dim in tail for index in dim], _Trait.FIXED)
            else:
                self._fix_sizes(numbers)

    def _fix_sizes(self, numbers: Sequence[float]) -> None:
        for value in self._ports:
            indices = self._indices(value)
            for start in range(len(indices)):
                for stop in range(start + 1, len(indices) + 1):
                    if math.prod(index.size for index in indices[start:stop]) in numbers:
                        _mark(indices[start:stop], _Trait.FIXED)

    def _ends_in_sums(self) -> bool:
        """Whether the kernel gives a term of each result if it gets part of a sum. A constant could be a count."""
        ops, after = self._body.ops, dependents(self._body.ops, self._sums)
        if any(op.name in CONTROL_FLOW or (not op.operands and splat_of(op.result) != 0) for op in ops):
            return False
        readers = (op for op in ops if not after.isdisjoint(op.operands))
        moves = all(len(op.operands) == 1 and self._rule_of(op).arithmetic is Arithmetic.NONE for op in readers)
        return moves and after.issuperset(self._body.results)

    def _rule(self) -> Rule:
        op, ends_in_sums = self._op, self._ends_in_sums()
        kept = {index for value in self._body.results for index in self._indices(value)}

        @functools.cache
        def factor(index: _Index) -> Factor:
            if not index.traits:
                return Parallel(index.size, even=may_trap(op))
            if index.traits is _Trait.FIXED or op.manual:
                return Whole(index.size)
            if index.traits is _Trait.SUMMED and ends_in_sums and index not in kept:
                return MovedAndReduced(index.size, even=True)
            self._fixed.add(opening := Moved(index.size))
            return opening

        def dims(value: Value) -> list[Dim]:
            indices, every = map(_leaves, self._dims(value)), self._indices(value)
            return [
                tuple(factor(index) if every.count(index) == 1 else Whole(index.size) for index in dim) or None
                for dim in indices
            ]

        return Rule(list(map(dims, self._body.arguments)), list(map(dims, self._body.results)))


def _traits(factor: Factor, rule: Rule) -> _Trait:
    if isinstance(factor, Parallel):
        return _Trait.NONE
    is_sum = type(factor) is Reduced and rule.combiner == "add" and rule.arithmetic is not Arithmetic.NONE
    return _Trait.SUMMED if is_sum else _Trait.EXCHANGED
