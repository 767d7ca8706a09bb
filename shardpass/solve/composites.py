"""Partitions a composite's decomposition for each of its strategies. It stays whole unless devices must talk."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from shardpass.cost.counts import counts
from shardpass.graph.cloning import clone
from shardpass.graph.ops import SHARDING_RULE, Block, Function, Op, Traffic, Value, walk
from shardpass.placement.layout import Annotation
from shardpass.rules.composites import Factors
from shardpass.rules.lookup import rewrite_for, rule_for
from shardpass.rules.rule import InfeasibleError, Moved, Parallel, Rule, Site
from shardpass.solve.lowering import Lowering
from shardpass.solve.preparation import fused, propagated
from shardpass.solve.searcher import TOUCH_PRICES, Searcher
from shardpass.solve.seed import seed
from shardpass.solve.signature import Signatures
from shardpass.transforms.logical.simplify import simplify


def composite_rule(op: Op, signatures: Signatures) -> Rule:
    flops = counts(op.regions[0], signatures.context.devices).flops
    values = (*op.operands, *op.results, *(value for inner in walk(op.regions[0]) for value in inner.results))
    if any(value.type.opaque or not value.type.size for value in values):
        return replace(rule_for(op), flops=flops)
    factors = Factors(op, lambda inner: composite_rule(inner, signatures) if inner.name == op.name else rule_for(inner))

    def lower(site: Site) -> Sequence[Value]:
        if not any(site.split):
            return site.same()
        exchanges = any(axes and isinstance(factor, Moved) for factor, axes in zip(site.rule.factors, site.split))
        code, attributes = _on_tiles(site, signatures, exchanges), factors.attributes(site)
        ops = list(walk(code))
        if attributes is not None and not any(each.traffic or each.name == "stablehlo.partition_id" for each in ops):
            operands = [site.masked(index, 0, Parallel) for index in range(len(site.operands))]
            attrs = op.attrs.without(SHARDING_RULE).replace(**attributes)
            return site.b.emit(op.name, operands, site.types, attrs, (code,))
        if exchanges and not any(each.traffic for each in ops):
            raise InfeasibleError
        for each in ops:
            each.traffic = each.traffic and Traffic(each.traffic.axes)  # its reason is the composite
        return site.b.inline(code, site.operands)

    return replace(factors.rule, lower=lower, flops=flops)


def _on_tiles(site: Site, signatures: Signatures, searches: bool) -> Block:
    op, body = site.op, clone(site.op.regions[0])
    simplify(body, rewrite_for)
    for inner in walk(body):
        inner.manual = op.manual
        inner.loc = op.loc
    arguments, results = (
        [Annotation.closed(layout)._replace(manual=op.manual) for layout in layouts]
        for layouts in (site.operand_layouts, site.result_layouts)
    )
    problem = fused(propagated(Function.around(body, op.loc, arguments, results), signatures))
    seed(problem)
    if searches:
        searcher = Searcher(problem, keep_signature=True)
        searcher.assign(searcher.searched(TOUCH_PRICES[0]))
    code = Lowering(problem).body()
    for inner in walk(code):
        inner.loc = None  # it takes that of whichever op has this code
    return code
