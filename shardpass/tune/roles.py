"""Names the axes of a plan's mesh for what they split. A weight is an operand that no product has had a part in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise

from shardpass.placement.layout import Annotation, Axis, count
from shardpass.placement.sharding import Mesh
from shardpass.rules.rule import Moved
from shardpass.solve.problem import Node
from shardpass.tune.sketches import Sketcher, Styles

DATA = "data"
_LEAST_SHARE = 0.1  # of the flops that an axis splits, for a role to count


def roles_of(sketcher: Sketcher, styles: Styles) -> dict[Axis, tuple[str, ...]]:
    """In the mesh's order. An axis may split some of the work in one way and some in another; data comes last."""
    votes: dict[Axis, Counter[str]] = {axis: Counter() for axes, _ in styles for axis in axes}
    kinds = _colour_roles(sketcher)
    classes = Counter((node.signature, *sketcher.colours.of[node]) for node in sketcher.products)
    for node in sketcher.products or sketcher.problem.nodes:
        alike = classes.pop((node.signature, *sketcher.colours.of[node]), 0) if sketcher.products else 1
        for factor, axes in enumerate(sketcher.colours.strategy(node, styles).split if alike else ()):
            for axis in filter(votes.__contains__, axes):
                role = kinds.get(sketcher.colours.of[node][factor], DATA)
                votes[axis][role] += round(alike * node.weight * (node.signature.rule.flops or 1))
    roles = {
        axis: [role for role, flops in own.most_common() if flops >= _LEAST_SHARE * own.total()]
        for axis, own in votes.items()
    }
    return {axis: tuple(sorted(own, key=DATA.__eq__) or [DATA]) for axis, own in roles.items()}


def _colour_roles(sketcher: Sketcher) -> dict[int, str]:
    """A colour that weights have splits tensors or experts. Any other splits data, which may need its neighbours."""
    votes: dict[int, Counter[str]] = {}
    coupled: dict[int, str] = {}
    for node in sketcher.problem.nodes:
        rule, colours = node.signature.rule, sketcher.colours.of[node]
        for factor, colour in enumerate(colours):
            if isinstance(rule.factors[factor], Moved) and rule.factors[factor].size > 1 and _shifts(node):
                coupled.setdefault(colour, "space")
            elif rule.flops and colours.count(colour) > 1:
                coupled[colour] = "context"
        if rule.flops and (weight := _weight_port(sketcher, node)) is not None:
            for factor, colour in enumerate(colours):
                has = [any(factor in dim for dim in dims) for dims in rule.ports]
                role = "expert" if all(has) else "tensor" if has[weight] else DATA
                votes.setdefault(colour, Counter())[role] += round(rule.flops * node.weight)
    roles = {colour: own.most_common(1)[0][0] for colour, own in votes.items()}
    return roles | {colour: role for colour, role in coupled.items() if roles.get(colour, DATA) == DATA}


def _shifts(node: Node) -> bool:
    """Not of indices, such as the tokens that are shifted to be the labels."""
    is_window = node.op.name.partition(".")[2] in ("slice", "pad", "reduce_window", "fft")
    return bool(node.signature.rule.flops) or (is_window and not node.op.result.type.is_integer)


def _weight_port(sketcher: Sketcher, product: Node) -> int | None:
    edges = product.edges[: min(product.signature.operands, 2)]
    unfed = [port for port, edge in enumerate(edges) if edge and edge.source not in sketcher.fed]
    return unfed[-1] if unfed and product.signature.operands == 2 else None


def named_mesh(roles: Mapping[Axis, str], stated: Sequence[Annotation]) -> Mesh:
    """Neighbours of one role are one axis, if every annotation uses them whole and in order."""
    axes = tuple(roles)
    dims = {dim for each in stated for dim in (*each.layout.dims, each.layout.partial, each.manual)}
    starts = [0]
    for index, pair in enumerate(pairwise(axes), 1):
        is_kept_together = all(pair in pairwise(dim) for dim in dims if not set(pair).isdisjoint(dim))
        if not is_kept_together or roles[pair[0]] != roles[pair[1]]:
            starts.append(index)
    seen, named = Counter[str](), []
    for start, stop in pairwise([*starts, len(axes)] if axes else ()):
        seen[role := roles[axes[start]]] += 1
        named.append((role if seen[role] == 1 else f"{role}_{seen[role]}", count(axes[start:stop])))
    return Mesh(tuple(named))
