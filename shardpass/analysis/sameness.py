"""Whether two values are computed in the same way, and so are equal."""

from __future__ import annotations

from collections.abc import Iterable

from shardpass.graph.ops import Block, Op, Value, is_mergeable, type_of


class Sameness:
    """The values of each of the `pairs` are taken to be equal. Dimensions of length 1 make no difference."""

    def __init__(self, pairs: Iterable[tuple[Value, Value]]) -> None:
        self._known = dict.fromkeys(pairs, True)

    def __call__(self, first: Value, second: Value) -> bool:
        pair = first, second = behind_views(first), behind_views(second)
        if first is not second and pair not in self._known:
            one, other = first.op, second.op
            is_alike = one and other and one.results.index(first) == other.results.index(second)
            self._known[pair] = bool(one and other and is_alike and self._ops(one, other))
        return first is second or self._known[pair]

    def _ops(self, one: Op, other: Op) -> bool:
        if _outline(one) != _outline(other) or not (is_mergeable(one) and is_mergeable(other)):
            return False
        return all(map(self, one.operands, other.operands)) and all(map(self._regions, one.regions, other.regions))

    def _regions(self, one: Block, other: Block) -> bool:
        """By induction over a loop's trips."""
        inner = Sameness((*(pair for pair, same in self._known.items() if same), *zip(one.arguments, other.arguments)))
        return one is other or all(map(inner, one.results, other.results))


def _outline(op: Op) -> tuple[object, ...]:
    """An attribute may be MLIR's or its text, but a tensor's text could be long."""
    attrs = (
        op.attrs
        if op.name == "stablehlo.constant" and op.result.shape
        else {n: op.attrs.text(n) for n, _ in op.attrs.items}
    )
    return op.name, attrs, op.manual, op.details, len(op.regions), *map(type_of, (*op.operands, *op.results))


def behind_views(value: Value) -> Value:
    """The value from which this one differs only in dimensions of length 1."""
    while (op := value.op) and op.name in ("stablehlo.reshape", "stablehlo.broadcast_in_dim"):
        source, places = op.operands[0], op.attrs.ints("broadcast_dimensions")
        if _squeezed(source) != _squeezed(value) or list(places) != sorted(places):
            break
        value = source
    return value


def _squeezed(value: Value) -> list[int]:
    return [size for size in value.shape if size != 1]
