"""Turns a sketch into annotations such as a user would write."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from shardpass.analysis.donation import donations
from shardpass.graph.cloning import Values, clone, draft
from shardpass.graph.ops import Constraint, ConstraintOp, Function, Op, Value
from shardpass.placement.layout import Annotation, Axes, Axis, Layout, clashes, count
from shardpass.placement.sharding import Mesh
from shardpass.rules.rule import Reduced
from shardpass.solve.problem import Edge, Node
from shardpass.target.target import Target
from shardpass.tune.roles import DATA, named_mesh, roles_of
from shardpass.tune.sketches import Sketcher, Styles

_SMALL = 1e-4  # of the arguments' bytes; a smaller argument is not worth a collective to store it split
_NEGLIGIBLE = 0.005  # of a device's memory; a tile of this size is not split along a dimension that would mislead
_MAX_STEPS = 200  # ops between an argument and its first product or look-up; a cast and a slice take a handful


@dataclass(frozen=True, eq=False)
class AutoPlan:
    """Annotations for a function: those of its ports, and `hints` that steer propagation at its products.

    An argument is split along its `working` axes for the work's sake, and along the others only to store it.
    `mesh` is the one that suits the plan, if the program has none of its own.
    """

    arguments: list[Annotation | None]
    results: list[Annotation | None]
    hints: Mapping[Value, Annotation] = field(default_factory=dict)
    working: tuple[Axes, ...] = ()
    mesh: Mesh | None = None
    mixtures: int = 0  # kinds of axes that have several roles

    @property
    def intricacy(self) -> int:
        """The mesh's axes and the mixtures, and one more if a dimension has axes out of their order."""
        stated = (each for each in (*self.arguments, *self.hints.values()) if each)
        dims = {dim for each in stated for dim in each.layout.dims}
        return len(self.mesh.axes if self.mesh else ()) + self.mixtures + any(list(dim) != sorted(dim) for dim in dims)

    def applied(self, function: Function, values: Values | None = None) -> Function:
        """A clone with these annotations."""
        body = clone(draft(function.body, self._hinted), values)
        return replace(function, body=body, argument_annotations=self.arguments, result_annotations=self.results)

    def _hinted(self, ops: list[Op]) -> list[Op]:
        hinted: list[Op] = []
        for op in ops:
            hinted.append(op)
            for value in filter(self.hints.__contains__, op.results):
                hint = Constraint(self.hints[value], binds_operand=True, is_planned=True)
                hinted.append(ConstraintOp(hint, [value], op.loc, op.manual).making(()))
        return hinted


def with_donors_alike(function: Function, arguments: list[Annotation | None]) -> list[Annotation | None]:
    """The annotations of the results. A donated argument and its result get one, which may change `arguments`."""
    results = list(function.result_annotations)
    for argument, result in donations(function).items():
        if (own := results[result]) is not None and not any(own.open):
            arguments[argument] = own if function.argument_annotations[argument] is None else arguments[argument]
        elif own is None or own.says_nothing:
            results[result] = arguments[argument]
    return results


class Drafter:
    """What the user annotated holds; only its open dimensions may gain axes."""

    def __init__(self, sketcher: Sketcher, runs: list[Axes], target: Target, names_mesh: bool) -> None:
        assert target.machine is not None
        self._sketcher, self._problem, self._colours = sketcher, sketcher.problem, sketcher.colours
        self._names_mesh, self._negligible = names_mesh, _NEGLIGIBLE * target.machine.memory_bytes
        self._least = _SMALL * sum(node.op.result.type.bytes for node in self._problem.arguments)
        launch = [target.rate("all_gather", axes).launch for axes in runs]
        near = [axes for axes, seconds in zip(runs, launch) if seconds == min(launch)]
        unmultiplied = {node for node in self._problem.arguments if node not in sketcher.feeding}
        # Which arguments are stored split, and along which idle axes: all, none, those that only the update reads, or
        # all within the quickest network.
        every = set(self._problem.arguments)
        self.storages = [(every, runs), (set(), runs), (unmultiplied, runs), (every, near)]
        self._drafted: set[object] = set()
        self._ranks: dict[object, list[int]] = {}
        for node in sorted(self._problem.arguments, key=unmultiplied.__contains__):
            self._ranks.setdefault(self._kin(node), self._storage_ranks(node))

    def plans(self, styles: Styles, storages: slice) -> Iterator[AutoPlan]:
        function, nodes = self._problem.function, self._problem.arguments
        layouts = {node: self._colours.strategy(node, styles).layouts[-1] for node in self._sketcher.products}
        hints = {
            node.op.results[-1]: Annotation.closed(layout.reduced())._replace(open=(True,) * len(layout.dims))
            for node, layout in layouts.items()
        }
        working = [self._colours.strategy(node, styles).layouts[0] for node in nodes]
        roles = roles_of(self._sketcher, styles)
        for split, runs in self.storages[storages]:
            arguments = [
                self._argument(node, stated, layout, runs if node in split else [])
                for node, stated, layout in zip(nodes, function.argument_annotations, working)
            ]
            results = with_donors_alike(function, arguments)
            if (key := (*arguments, *hints.values())) not in self._drafted:
                self._drafted.add(key)
                plan = AutoPlan(arguments, results, hints, tuple(layout.axes for layout in working))
                plan = replace(plan, mixtures=len({own for own in roles.values() if len(own) > 1}))
                yield replace(plan, mesh=_mesh(plan, roles)) if self._names_mesh else plan

    def _argument(self, node: Node, stated: Annotation | None, work: Layout, runs: list[Axes]) -> Annotation | None:
        type, layout = node.op.result.type, work
        if type.opaque or (stated and not any(stated.open)):
            return stated
        ranks = self._ranks[self._kin(node)]
        order = sorted(range(type.rank), key=lambda d: (max(ranks[d], _FREE), bool(work.dims[d]), ranks[d]))
        for axes in runs if type.bytes > self._least else ():
            may_mislead = type.local(layout).bytes > self._negligible
            allowed = (d for d in order if ranks[d] < _LEAKS or may_mislead)
            fits = (d for d in allowed if type.shape[d] % count(layout.dims[d] + axes) == 0)
            if not clashes(axes) & clashes(layout.axes) and (dim := next(fits, None)) is not None:
                layout = layout.with_dim(dim, layout.dims[dim] + axes)
        if stated is None:
            return Annotation.closed(layout)
        return Annotation.closed(stated.nearest(layout))._replace(device=stated.device, manual=stated.manual)

    def _kin(self, node: Node) -> object:
        """An optimiser's state has the colours of its weight, and is stored alike."""
        return node.op.result.shape, *self._colours.of[node]

    def _storage_ranks(self, argument: Node) -> list[int]:
        """For each dimension, what a split that is only for storage does to the op that first works on the argument."""
        ranks = []
        for dim, colour in enumerate(self._colours.of[argument][: argument.op.result.type.rank]):
            reached = _first_use(argument.edges[-1], dim)
            ranks.append(reached if reached is not None else _FREE if colour in self._colours.in_products else _STEPPED)
        return ranks


def _mesh(plan: AutoPlan, roles: Mapping[Axis, tuple[str, ...]]) -> Mesh:
    """A data axis along which arguments are also stored is `fsdp`."""
    ports = zip(plan.arguments, plan.working)
    storing = {axis for port, own in ports if port for axis in port.layout.axes if axis not in own}
    names = {axis: "fsdp" if own[0] == DATA and axis in storing else own[0] for axis, own in roles.items()}
    return named_mesh(names, [each for each in (*plan.arguments, *plan.results, *plan.hints.values()) if each])


# A product or a look-up sums over the dimension, so its split stops there. Or a product keeps it, and its other operand
# has a say. Or a loop steps along it, and each trip would wait for one device. Or a look-up keeps it, and the split
# spreads to the activations unopposed.
_SUMMED, _FREE, _STEPPED, _LEAKS = range(4)


def _first_use(start: Edge | None, dim: int) -> int | None:
    pending = [(start, dim)]
    for edge, dim in pending:
        for node, port in edge.uses if edge and len(pending) < _MAX_STEPS else ():
            rule, operands = node.signature.rule, node.signature.operands
            factor = next(iter(rule.ports[port][dim]), None)
            if factor is None:
                continue
            if rule.flops or (node.op.name == "stablehlo.gather" and port == 0):
                return _SUMMED if isinstance(rule.factors[factor], Reduced) else _FREE if rule.flops else _LEAKS
            for made, dims in zip(node.edges[operands:], rule.ports[operands:]):
                if made and edge and made.type.size <= edge.type.size:
                    pending += (
                        each for d, own in enumerate(dims) if factor in own if (each := (made, d)) not in pending
                    )
    return None
