"""Batch normalisation. It is spelled out in sums and arithmetic, so that only the statistics cross devices."""

from __future__ import annotations

from collections.abc import Sequence

from shardpass.graph.builder import Builder
from shardpass.graph.ops import Op, Value
from shardpass.graph.types import Type
from shardpass.rules.registry import rewrite, rule
from shardpass.rules.rule import Parallel, Rule, Whole

_NAMES = ("batch_norm_inference", "batch_norm_training", "batch_norm_grad")


@rule(*_NAMES)
def batch_norm(op: Op) -> Rule:
    """Rewritten as sums and arithmetic: any dimension may be split, and only statistics of the features travel."""
    feature, pointwise = op.attrs.integer("feature_index"), op.name.endswith("inference")
    dims = [(Parallel if pointwise or d == feature else Whole)(size) for d, size in enumerate(op.result.shape)]
    operands, results = (
        [dims if value.type.rank == len(dims) else [dims[feature]] for value in values]
        for values in (op.operands, op.results)
    )
    return Rule(operands, results)


@rewrite(*_NAMES)
def spell_out(b: Builder, op: Op) -> Sequence[Value] | None:
    source, feature = op.operands[0].type, op.attrs.integer("feature_index")
    if not (source.size and all(value.type.is_float for value in (*op.operands, *op.results))):
        return None
    scalar = Type((), "f64" if source.element == "f64" else "f32")  # narrower types cannot even count a batch
    x, scale, *rest = (b.convert(value, scalar.element) for value in op.operands)
    samples = source.size // source.shape[feature]
    adding = b.body([scalar] * 2, lambda inner, p, q: [inner.binary("add", p, q)])

    def total(value: Value) -> Value:
        return b.reduce([value], [b.constant(0, scalar)], [d for d in range(source.rank) if d != feature], adding)[0]

    def average(summed: Value) -> Value:
        return b.binary("divide", summed, samples)

    def by_feature(name: str, value: Value, statistic: Value) -> Value:
        return b.binary(name, value, b.broadcast(statistic, source.shape, (feature,)))

    if op.name.endswith("training"):
        mean = average(total(x))
        centred = by_feature("subtract", x, mean)
        variance = average(total(b.binary("multiply", centred, centred)))
    else:
        mean, variance = rest[:2] if op.name.endswith("grad") else rest[1:]
        centred = by_feature("subtract", x, mean)
    softened = b.binary("add", variance, float(op.attrs.by_name["epsilon"].value))
    inverse = b.op("rsqrt", (softened,), softened.type)
    normal = by_feature("multiply", centred, inverse)

    if op.name.endswith("grad"):
        gradient = rest[2]
        of_scale, of_offset = total(b.binary("multiply", gradient, normal)), total(gradient)
        residue = by_feature("subtract", gradient, average(of_offset))
        residue = b.binary("subtract", residue, by_feature("multiply", normal, average(of_scale)))
        results = [by_feature("multiply", residue, b.binary("multiply", scale, inverse)), of_scale, of_offset]
    else:
        results = [by_feature("add", by_feature("multiply", normal, scale), rest[0]), mean, variance]
    return [b.convert(value, original.type.element) for value, original in zip(results, op.results)]
