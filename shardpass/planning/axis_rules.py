"""A plan as logical axis rules, by which flax, MaxText and Levanter are configured.

The rules are tried in order. One applies to an array that has its name on a dimension which is not yet split, if none
of its mesh axes is taken there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from shardpass.errors import ShardpassError
from shardpass.placement.devices import by_mesh_axis
from shardpass.placement.layout import Annotation, Axes, Layout, count
from shardpass.planning.shardings import Shardings
from shardpass.tune.auto import Rated
from shardpass.tune.drafting import with_donors_alike

if TYPE_CHECKING:
    from shardpass.planning.tracing import Traced

Names = tuple[str | None, ...]
Rule = tuple[str, Axes]
_ELSEWHERE = 0.01  # what it costs that an axis which only stores an array splits another dimension of it


class AxisRules(Shardings):
    """`rules` are pairs of a logical name and its mesh axes. The shardings and the estimate follow from them."""

    rules: tuple[tuple[str, str | tuple[str, ...] | None], ...]


class _Array(NamedTuple):
    names: Names
    shape: tuple[int, ...]
    planned: Layout
    working: Axes


def axis_rules(specs: Rated, trees: Sequence[Any], devices: Sequence[Any] | None, traced: Traced) -> AxisRules:
    function, plan = specs.planner.function, specs.plan
    values = function.body.arguments
    named = _names_by_port(trees, traced, len(values))
    with specs.named():
        arrays, weights = {}, Counter[_Array]()
        for port, names in named.items():
            stated, shape = plan.arguments[port], values[port].shape
            assert stated is not None
            working = plan.working[port] if plan.working else stated.layout.axes
            arrays[port] = _Array(names + (None,) * (len(shape) - len(names)), shape, stated.layout, working)
            weights[arrays[port]] += values[port].type.bytes
        rules, arguments = _closest(weights), list(plan.arguments)
        for port, array in arrays.items():
            arguments[port] = Annotation.closed(_applied(rules, array))
        ruled = replace(plan, arguments=arguments, results=with_donors_alike(function, arguments))
        made = AxisRules(specs if arguments == plan.arguments else Rated(ruled, specs.planner), devices, traced)
        spelled = [(name, tuple(run[0].ref.name for run in by_mesh_axis(axes))) for name, axes in rules]
    unsplit = dict.fromkeys(name for names in named.values() for name in names if name and name not in dict(rules))
    made.rules = (*((name, axes if axes[1:] else axes[0]) for name, axes in spelled), *unsplit.items())
    return made


def _names_by_port(trees: Sequence[Any], traced: Traced, ports: int) -> dict[int, Names]:
    import jax

    def is_names(node: Any) -> bool:
        is_tuple = type(node) is tuple and all(each is None or isinstance(each, str) for each in node)
        return node is None or is_tuple or isinstance(node, jax.sharding.PartitionSpec)

    arguments = traced.lowered.args_info[0]
    if len(trees) > len(arguments):
        raise ShardpassError(f"the function has {len(arguments)} arguments that are not static, not {len(trees)}")
    by_leaf: list[Names | None] = []
    for number, (tree, argument) in enumerate(zip(trees, arguments)):
        structure: Any
        names, structure = jax.tree.flatten(tree, is_leaf=is_names)
        try:
            parts = structure.flatten_up_to(argument)
        except ValueError as failure:
            raise ShardpassError(f"the names of argument {number} do not have its structure: {failure}") from None
        for own, part in zip(names, parts):
            for leaf in jax.tree.leaves(part):
                if not is_names(own) or len(own or ()) > len(leaf.shape):
                    raise ShardpassError(
                        f"{own!r} are not names for an array of shape {leaf.shape} in argument {number}"
                    )
                by_leaf.append(None if own is None else tuple(own))
    found = zip(traced.leaves(0, ports), by_leaf)
    return {port: names for port, names in found if port is not None and names is not None}


def _applied(rules: Sequence[Rule], array: _Array) -> Layout:
    dims: list[Axes] = [()] * len(array.names)
    for name, axes in rules:
        if name in array.names and not dims[dim := array.names.index(name)] and set(axes).isdisjoint(sum(dims, ())):
            dims[dim] = axes
    return Layout(dims)


def _distance(rules: Sequence[Rule], weights: Counter[_Array]) -> float:
    """Where the work is split counts for a small array too, as the tokens decide how all activations lie."""
    total, usual = 0.0, weights.total() / (len(weights) or 1)
    for array, weight in weights.items():
        layout = _applied(rules, array)
        if any(size % count(axes) for size, axes in zip(array.shape, layout.dims)):
            return float("inf")
        has, planned = ({a: d for d, axes in enumerate(each.dims) for a in axes} for each in (layout, array.planned))
        for axis in has.keys() | planned.keys():
            if has.get(axis) != planned.get(axis):
                is_stored = axis in has and axis in planned
                total += max(weight, usual) if axis in array.working else weight * (_ELSEWHERE if is_stored else 1)
    return total


def _closest(weights: Counter[_Array]) -> list[Rule]:
    """Rule after rule is put where it brings the arrays nearest to the plan."""
    offered: dict[Rule, None] = {}
    for array, _ in weights.most_common():
        for name, axes in zip(array.names, array.planned.dims):
            offered |= {(name, own): None for own in (axes, *by_mesh_axis(axes)) if name and own}
    rules: list[Rule] = []
    while True:
        longer = ([*rules[:at], rule, *rules[at:]] for rule in offered for at in reversed(range(len(rules) + 1)))
        best = min((rules, *longer), key=lambda each: _distance(each, weights))
        if best is rules:
            return rules
        rules = best
