"""Copies a function with its calls inlined and every annotation turned into a constraint or a boundary."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from shardpass.errors import ShardpassError
from shardpass.frontend import manual
from shardpass.frontend.bodies import ScalarBodies
from shardpass.frontend.boundaries import Boundaries
from shardpass.frontend.constraints import Constraints
from shardpass.frontend.decoder import INPUTS, OUTPUTS, Decoder, frontend, is_annotated, stripped, with_frontend
from shardpass.frontend.frame import Frame, Handler
from shardpass.graph.attrs import NO_ATTRS, Attrs, quoted
from shardpass.graph.ops import (
    CALL,
    COLLECTIVES,
    COMPOSITE,
    CONTROL_FLOW,
    DEVICE_ID,
    FRONTEND,
    SHARDING_RULE,
    Block,
    Constraint,
    Function,
    ManualRegion,
    Op,
    Value,
    is_effect,
    leaf_ranges,
    type_of,
)
from shardpass.mlir.editing import CALLEE
from shardpass.mlir.locations import position_of
from shardpass.placement.layout import Annotation

_REGION_EDGES = (
    "SPMDFullToShardShape",
    "SPMDShardToFullShape",
    "xla.sdy.GlobalToLocalShape",
    "xla.sdy.LocalToGlobalShape",
)


def all_ops(block: Block) -> Iterator[Op]:
    """Those of scalar bodies too."""
    for op in block.ops:
        yield op
        for region in op.regions:
            yield from all_ops(region)


def callee_of(op: Op) -> str | None:
    return op.attrs.string(CALLEE[op.name]) if op.name in CALLEE else None


def _stays_a_call(op: Op, frame: Frame) -> bool:
    """XLA's own inliner holds back from these: the back end runs the callee as a whole, elsewhere or in its own way."""
    marks = op.attrs.nested(FRONTEND)
    elsewhere = "_xla_stream_annotation" in marks or "_xla_compute_type" in marks
    configured = "mhlo.backend_config" in op.attrs or "backend_config" in op.attrs
    return not frame.scalar and (elsewhere or configured or marks.string("inlineable") in ("false", "xla_late"))


def _inherited(call: Op, frame: Frame) -> Attrs | None:
    if FRONTEND not in call.attrs or frame.scalar:
        return frame.inherited
    own = with_frontend(stripped(call.attrs), frame.inherited or NO_ATTRS)
    return own if FRONTEND in own else None


def _check_marker(op: Op) -> None:
    """MLIR's verifier accepts any types on a custom call, also on one that only marks a sharding."""
    target = op.attrs.string("call_target_name")
    given, made = [value.type for value in op.operands], [value.type for value in op.results]
    if target.endswith("ShardingGroup"):
        fits, rule = len(given) == 1 and made in ([], given), "take one operand"
    elif target.endswith("Shape"):
        fits = [type.element for type in given] == [type.element for type in made]
        fits, rule = fits and (len(given) == 1 or not target.startswith("SPMD")), "change nothing but a shape"
    else:
        fits, rule = given == made, "return the types that it is given"
    if not fits:
        spelled = (", ".join(map(str, side)) for side in (given, made))
        raise ShardpassError("@{} must {}, but its type is ({}) -> ({})".format(target, rule, *spelled))


def _shell(source: Function) -> Function:
    """The function without its ops and annotations."""
    return replace(
        source,
        body=Block([Value(argument.type) for argument in source.body.arguments], terminator="func.return"),
        attrs=stripped(source.attrs),
        argument_attrs=list(map(stripped, source.argument_attrs)),
        result_attrs=list(map(stripped, source.result_attrs)),
    )


class Inliner:
    """`regions` has what is stated of the manual regions that are spelled as calls. It `keeps` some composites."""

    def __init__(
        self,
        decoder: Decoder,
        functions: Mapping[str, Function],
        regions: Mapping[Op, Attrs],
        keeps: Callable[[str], bool],
    ) -> None:
        self._keeps = keeps
        self._decoder, self._functions, self._regions = decoder, functions, regions
        self._constraints, self._bodies = Constraints(decoder), ScalarBodies()
        self._boundaries = Boundaries(decoder, self._constraints, regions)
        self._callee_ports: dict[str, tuple[list[Annotation | None], list[Annotation | None]]] = {}
        self._inheriting: dict[tuple[Attrs, Attrs], Attrs] = {}
        self._stripped: dict[Attrs, Attrs | None] = {}
        self._ordinary: set[tuple[str, Attrs]] = set()  # kinds of op that need no change
        self._manual_regions: list[ManualRegion] = []
        self._handlers: dict[str, Handler] = {
            "func.call": self._call,
            COMPOSITE: self._composite,
            "sdy.named_computation": self._named_computation,
            "sdy.manual_computation": self._manual_computation,
            **self._constraints.handlers,
            **self._boundaries.handlers,
        }

    @property
    def met_annotation(self) -> bool:
        return self._constraints.met_annotation

    def entry(self, source: Function, consume: bool) -> Function:
        function = _shell(source)
        body = function.body
        function.argument_annotations, function.result_annotations = self._ports(source)
        self._constraints.start(function)
        function.manual_regions = self._manual_regions = []
        body.results = self._run_function(source, body.arguments, Frame(body.ops, {}, consumes=consume))
        self._constraints.finish(function)
        return function

    def helper(self, source: Function) -> Function:
        """A function that a custom call refers to, such as a comparator. Like a scalar body, it is never split."""
        function = _shell(source)
        body = function.body
        body.results = self._run(source.body, body.arguments, Frame(body.ops, {}, scalar=True))
        return function

    def _ports(self, function: Function) -> tuple[list[Annotation | None], list[Annotation | None]]:
        def side(index: int, ports: list[Attrs], values: list[Value], locs: list[Any]) -> list[Annotation | None]:
            found: list[Annotation | None] = []
            for attrs, leaves, loc in zip(ports, leaf_ranges(function.nesting[index]), locs):
                try:
                    found += self._decoder.port_annotations(attrs, [value.type for value in values[leaves]])
                except ShardpassError as error:
                    raise error.at(position_of(loc) or position_of(function.loc)) from None
            return found

        return (
            side(0, function.argument_attrs, function.body.arguments, function.argument_locs),
            side(1, function.result_attrs, function.body.results, [function.loc] * len(function.result_attrs)),
        )

    # Copying

    def _run(self, block: Block, arguments: Sequence[Value], frame: Frame) -> list[Value]:
        values, handlers, copy_of = frame.values, self._handlers, frame.values.get
        values.update(zip(block.arguments, arguments))
        movable, with_copy = self._ordinary if frame.consumes else (), values.keys()
        for op in block.ops:
            name = op.name
            if (name, op.attrs) in movable and not op.regions:
                if not with_copy.isdisjoint(op.operands):
                    op.operands = list(map(copy_of, op.operands, op.operands))
                op.manual = frame.manual
                frame.ops.append(op)
                continue
            handler = handlers.get(
                f"@{op.attrs.string('call_target_name')}" if name == "stablehlo.custom_call" else name
            )
            try:
                if handler and name == "stablehlo.custom_call":
                    _check_marker(op)
                results = (handler or self._plain)(op, list(map(values.get, op.operands, op.operands)), frame)
            except ShardpassError as error:
                raise error.at(position_of(op.loc)) from None
            values.update(zip(op.results, results))
        return list(map(values.get, block.results, block.results))

    def _run_function(self, function: Function, arguments: Sequence[Value], frame: Frame) -> list[Value]:
        results = self._run(function.body, arguments, frame)
        if self._decoder.has_groups:
            # A constant can join a group only through a constraint, as it has no layout of its own.
            end = Op("func.return", (), (), loc=function.return_loc)
            results = [self._constraints.add(value, Constraint(), end, frame) for value in results]
            sides = zip((function.argument_attrs, function.result_attrs), function.nesting, (arguments, results))
            for ports, nesting, values in sides:
                for attrs, leaves in zip(ports, leaf_ranges(nesting)):
                    self._constraints.join_all(values[leaves], attrs, frame)
        return results

    def _plain(self, op: Op, operands: list[Value], frame: Frame) -> Sequence[Value]:
        attrs, name = op.attrs, "stablehlo.constant" if op.name == "sdy.constant" else op.name
        if attrs not in self._stripped:
            self._stripped[attrs] = stripped(attrs) if is_annotated(attrs) else None
        bare = self._stripped[attrs]
        loc = op.loc if frame.caller is None else frame.loc(op)
        copy = Op(name, operands, map(type_of, op.results), bare or attrs, (), loc, frame.manual)
        if frame.inherited is not None:
            copy.attrs = self._inherit(copy.attrs, frame.inherited)
        if op.regions:
            self._copy_regions(op, copy, frame)
        frame.ops.append(copy)
        if bare is None and name == op.name:
            if name not in self._handlers:
                self._ordinary.add((name, attrs))
            return copy.results
        self._constraints.met_annotation |= name != op.name or bare is not attrs or SHARDING_RULE in attrs
        if (is_effect(copy) or name == "stablehlo.custom_call") and SHARDING_RULE not in copy.attrs:
            if (device := self._decoder.device(attrs)) is not None:
                copy.attrs = Attrs({**copy.attrs.by_name, DEVICE_ID: device})
            copy.manual = manual.joined(copy.manual, self._decoder.manual_axes(attrs))
        return self._constraints.bind(op, copy.results, frame)

    def _inherit(self, attrs: Attrs, inherited: Attrs) -> Attrs:
        if (attrs, inherited) not in self._inheriting:
            self._inheriting[attrs, inherited] = with_frontend(attrs, inherited)
        return self._inheriting[attrs, inherited]

    def _copy_regions(self, op: Op, copy: Op, frame: Frame) -> None:
        regions = []
        for source in op.regions:
            block = Block([Value(argument.type) for argument in source.arguments], terminator=source.terminator)
            scalar = frame.scalar or op.name not in CONTROL_FLOW
            inherited, rebound = None if scalar else frame.inherited, len(self._constraints.rebound)
            inner = Frame(block.ops, frame.values, frame.manual, frame.caller, scalar, inherited)
            block.results = self._run(source, block.arguments, inner)
            while len(self._constraints.rebound) > rebound:  # a group rebinds its operand, but only inside this region
                values, key, before = self._constraints.rebound.pop()
                values[key] = before
            regions.append(block)
        copy.regions = tuple(regions)
        if op.name not in CONTROL_FLOW:
            self._bodies.close(copy)

    # Calls, and ops whose region is inlined like a callee

    def _call(self, op: Op, operands: list[Value], frame: Frame) -> Sequence[Value]:
        name = callee_of(op) or ""
        if name not in self._functions:  # declared only
            return self._plain(op, operands, frame)
        callee = self._functions[name]
        if name not in self._callee_ports:
            self._callee_ports[name] = self._ports(callee)
        inputs, outputs = self._callee_ports[name]
        inner = Frame(frame.ops, {}, frame.manual, frame.loc(op), frame.scalar, _inherited(op, frame))
        if op in self._regions:
            stated = self._regions[op]
            named = frontend(stated, "manual_axes")
            axes = self._decoder.manual_axes(stated if named else op.attrs)
            if not named and not axes:
                axes = self._decoder.devices.free_axes(frame.manual)
            inner.manual = manual.joined(frame.manual, axes)
        operands = self._constraints.add_all(operands, inputs, op, frame)
        if op.name == "func.call" and op not in self._regions and _stays_a_call(op, frame):
            results = self._kept_call(op, name, inner, lambda: self._run_function(callee, operands, inner), frame)
        else:
            with self._one_region(frame, inner):
                results = self._run_function(callee, operands, inner)
        return self._constraints.bind(op, self._constraints.add_all(results, outputs, op, frame), frame)

    def _composite(self, op: Op, operands: list[Value], frame: Frame) -> Sequence[Value]:
        """One that stays is opaque to shardings, so annotations inside it mean nothing."""
        callee = self._functions.get(callee_of(op) or "")
        if callee is None or op.regions or not self._keeps(op.attrs.string("name")):
            return self._call(op, operands, frame)
        is_per_device = self._decoder.devices.size == 1 or manual.is_wholly_manual(frame.manual)
        if {*callee.nesting[0], *callee.nesting[1]} - {None} or not self._is_one_kernel(callee, is_per_device):
            return self._call(op, operands, frame)
        kept = Op(op.name, operands, map(type_of, op.results), op.attrs.without("decomposition"), loc=op.loc)
        results = self._plain(kept, operands, frame)
        made = next(each for each in reversed(frame.ops) if each.name == COMPOSITE)
        made.regions = (self.helper(callee).body,)
        self._bodies.close(made)
        return results

    def _is_one_kernel(self, function: Function, is_per_device: bool) -> bool:
        """Not with a manual region inside. Nor, in global code, with what would happen anew on each device."""
        for op in all_ops(function.body):
            if op.name == "sdy.manual_computation" or op.attrs.string("call_target_name") in _REGION_EDGES:
                return False
            if not is_per_device and (is_effect(op) or op.name in COLLECTIVES or op.name == "stablehlo.partition_id"):
                return False
            if (name := callee_of(op)) and not (
                name in self._functions and self._is_one_kernel(self._functions[name], is_per_device)
            ):
                return False
        return True

    def _named_computation(self, op: Op, operands: list[Value], frame: Frame) -> Sequence[Value]:
        inputs, outputs = self._boundaries.side(op, op.operands, INPUTS), self._boundaries.side(op, op.results, OUTPUTS)
        operands, inner = self._constraints.add_all(operands, inputs, op, frame), replace(frame)
        if _stays_a_call(op, frame):
            name, inner.values = op.attrs.string("name"), dict(frame.values)
            results = self._kept_call(op, name, inner, lambda: self._run(op.regions[0], operands, inner), frame)
        else:
            inner.inherited = _inherited(op, frame)
            inner.consumes &= inner.inherited is None
            results = self._run(op.regions[0], operands, inner)
        return self._constraints.add_all(results, outputs, op, frame)

    def _kept_call(self, op: Op, name: str, inner: Frame, run: Callable[[], list[Value]], frame: Frame) -> list[Value]:
        """`run` copies the callee into the `inner` frame, which becomes the call's region."""
        inner.ops, inner.inherited = [], None
        body = Block([], inner.ops, run(), "func.return")
        attrs = (
            stripped(op.attrs).without("name", INPUTS, OUTPUTS, "arg_attrs", "res_attrs").replace(callee=quoted(name))
        )
        frame.ops.append(Op(CALL, (), map(type_of, op.results), attrs, (body,), frame.loc(op), frame.manual))
        return frame.ops[-1].results

    def _manual_computation(self, op: Op, operands: list[Value], frame: Frame) -> Sequence[Value]:
        body = op.regions[0]
        inputs, outputs = self._boundaries.side(op, op.operands, INPUTS), self._boundaries.side(op, op.results, OUTPUTS)
        inner = replace(frame, manual=manual.joined(frame.manual, self._decoder.manual_axes(op.attrs)))
        with self._one_region(frame, inner):
            local = [
                self._boundaries.enter(v, a.type, s, op, frame) for v, a, s in zip(operands, body.arguments, inputs)
            ]
            results = self._run(body, local, inner)
            return [self._boundaries.leave(v, r.type, s, op, frame) for v, r, s in zip(results, op.results, outputs)]

    @contextmanager
    def _one_region(self, frame: Frame, inner: Frame) -> Iterator[None]:
        """Note that the ops added to `frame` are one manual region, if `inner` has more manual axes."""
        start = len(frame.ops)
        yield
        if inner.manual != frame.manual:
            self._manual_regions.append(ManualRegion(frame.manual, frame.ops[start:]))
