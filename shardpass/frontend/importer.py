"""From an MLIR module to a graph: which functions are entry points, and how many devices there are."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxlib.mlir import ir

from shardpass.errors import ShardpassError
from shardpass.frontend import manual
from shardpass.frontend.decoder import SHARDY_MARKS, XLA_MARKS, Decoder, MakeDevices, frontend, mentions, stripped
from shardpass.frontend.inliner import Inliner, all_ops, callee_of
from shardpass.frontend.xla_output import lacks_device_count, refuse_partitioned
from shardpass.graph.attrs import Attrs
from shardpass.graph.module import Graph
from shardpass.graph.ops import Function, Nesting, leaf_ranges
from shardpass.graph.reader import Reader
from shardpass.limits import MAX_DEVICES, MAX_INLINED_OPS
from shardpass.mlir import composites, editing
from shardpass.mlir.entry import MANUAL_BODIES, entry_points
from shardpass.mlir.locations import position_of
from shardpass.mlir.partitioned import refuse_renamed
from shardpass.placement.devices import Devices
from shardpass.placement.layout import Annotation
from shardpass.placement.notation import sdy
from shardpass.placement.sharding import Mesh


def import_module(
    module: ir.Module,
    num_partitions: int | None = None,
    open_arguments: Sequence[bool] = (True,),
    open_results: Sequence[bool] = (True,),
    *,
    converting: bool = False,
    devices: MakeDevices = Devices,
    keeps: Callable[[str], bool] = lambda composite: False,
) -> Graph:
    """A graph for `converting` is never partitioned, so it may have any shapes, and calls of unannotated functions."""
    attrs, reader = Attrs(dict(module.operation.attributes.items())), Reader(any_shape=converting)
    symbols = [view.operation for view in module.body.operations]
    names = (editing.name_of(op) for op in symbols if op.name == "func.func")
    has_composites = any(name.startswith(composites.PREFIX) for name in names)
    if had_composites := has_composites and not converting and attrs.integer("mhlo.num_partitions") != 1:
        composites.unwrap(module)
    functions = {function.name: function for function in map(reader.function, filter(_is_definition, symbols))}
    for name in functions:
        refuse_renamed(name)
    ports = [port for f in functions.values() for port in (*f.argument_attrs, *f.result_attrs)]
    encoded = any(name.startswith(MANUAL_BODIES) for name in functions)
    regions = manual.encoded_regions(functions.values()) if encoded else {}
    # Where HLO has packed the ports of @main into tuples, the module has their shardings.
    packed = [Attrs(sharding=frontend(attrs, f"tuple_{side}_shardings")) for side in ("args", "results")]
    every = list(dict.fromkeys((*ports, *packed, *reader.op_attrs, *regions.values())))
    try:
        size, replicas = _device_counts(attrs, num_partitions)
        decoder = Decoder(declared_meshes(module), every, size, replicas, devices)
    except ShardpassError as error:
        raise error.at(position_of(module.operation.location)) from None

    referred = {ref.value for each in every for ref in each.by_name.get("called_computations", ())} - {"main"}
    helpers = [function for function in functions.values() if function.name in referred]
    entries = [functions[editing.name_of(op)] for op in entry_points(module)]
    carried: set[str] = set()
    if converting:
        decoder.closes_ports = False
        inlined = _annotated_functions(symbols, functions)
        carried = functions.keys() - inlined - {function.name for function in entries + helpers}
        functions = {name: functions[name] for name in inlined}
    _check_inlined_size(entries + helpers, functions)
    has_xla_arguments = any("mhlo.sharding" in each for each in entries[0].argument_attrs)
    inliner = Inliner(decoder, functions, regions, keeps)
    alone = len(entries) == 1 and not helpers
    imported = [inliner.entry(entry, consume=alone) for entry in entries]
    helpers = list(map(inliner.helper, helpers))
    main = imported[0]
    sides = (main.argument_annotations, main.body.arguments), (main.result_annotations, main.body.results)
    for stated, (own_ports, values) in zip(packed, sides):
        try:
            listed = decoder.port_annotations(stated, [value.type for value in values])
        except ShardpassError as error:
            raise error.at(position_of(module.operation.location)) from None
        own_ports[:] = [new or old for new, old in zip(listed, own_ports)]
    if (has_xla_arguments and decoder.devices.size > 1) or lacks_device_count(attrs):
        refuse_partitioned(main, attrs, replicas)
    _close_ports(main.argument_annotations, main.body.arguments, main.nesting[0], open_arguments, "arguments")
    _close_ports(main.result_annotations, main.body.results, main.nesting[1], open_results, "results")

    channels = [handle for each in every for handle in _transfer_channel(each)]
    annotated = decoder.annotated or inliner.met_annotation or any(op.name == "sdy.mesh" for op in symbols)
    own = stripped(attrs) if annotated else attrs
    own = own.replace(**{"mhlo.num_partitions": f"{decoder.devices.size} : i32"})
    others = [
        op for op in symbols if op.name != "sdy.mesh" and (not _is_definition(op) or editing.name_of(op) in carried)
    ]
    for op in others:
        _strip_declaration(op)
    first_channel = 1 + max(channels, default=0)
    return Graph(module, own, decoder.devices, imported, others, helpers, first_channel, annotated, had_composites)


def _is_definition(op: Any) -> bool:
    return bool(op.name == "func.func" and len(op.regions[0].blocks))


def _strip_declaration(op: Any) -> None:
    """A function without a body is called on whole values, whatever its ports say."""
    for key in ("arg_attrs", "res_attrs"):
        if op.name == "func.func" and key in op.attributes:
            ports = (stripped(Attrs({entry.name: entry.attr for entry in port})) for port in op.attributes[key])
            with op.context:
                op.attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(port.by_name) for port in ports])


def _transfer_channel(attrs: Attrs) -> tuple[int, ...]:
    """The channel of a send or a receive. It has a partner, so unlike a collective's it cannot be renumbered."""
    collective = "replica_groups" in attrs or ("source_target_pairs" in attrs and "is_host_transfer" not in attrs)
    return () if collective or "channel_handle" not in attrs else attrs.field("channel_handle", "handle")


def _device_counts(attrs: Attrs, requested: int | None) -> tuple[int | None, int]:
    stated = attrs.integer("mhlo.num_partitions") if "mhlo.num_partitions" in attrs else None
    if None not in (stated, requested) and stated != requested:
        raise ShardpassError(f"{requested} partitions were asked for, but mhlo.num_partitions is {stated}")
    size, replicas = requested if stated is None else stated, attrs.integer("mhlo.num_replicas", 1)
    for name, number in (("mhlo.num_partitions", 1 if size is None else size), ("mhlo.num_replicas", replicas)):
        if not 1 <= number <= MAX_DEVICES:
            raise ShardpassError(f"{name} is {number}; it must be from 1 to the limit of {MAX_DEVICES}")
    if (size or 1) * replicas > MAX_DEVICES:
        raise ShardpassError(f"partitions and replicas together need more devices than the limit of {MAX_DEVICES}")
    return size, replicas


def declared_meshes(module: ir.Module) -> dict[str, Mesh]:
    listed = frontend(Attrs(dict(module.operation.attributes.items())), "meshes")
    return (sdy.parse_meshes(listed) if listed else {}) | editing.declared_meshes(module)


def _annotated_functions(symbols: list[Any], functions: Mapping[str, Function]) -> set[str]:
    """Those with annotations, and those that call one. The graph has no tuples to pass, so a tuple counts as one."""
    found = {editing.name_of(op) for op in filter(_is_definition, symbols) if mentions(op, SHARDY_MARKS, XLA_MARKS)}
    found |= {name for name, each in functions.items() if {*each.nesting[0], *each.nesting[1]} - {None}}
    callees = {name: set(map(callee_of, all_ops(each.body))) for name, each in functions.items()}
    while callers := {name for name in functions.keys() - found if not found.isdisjoint(callees[name])}:
        found |= callers
    return found


def _check_inlined_size(entries: list[Function], functions: Mapping[str, Function]) -> None:
    sizes: dict[str, int] = {}
    stack: list[str] = []

    def size_of(function: Function) -> int:
        stack.append(function.name)
        total = 0
        for op in all_ops(function.body):
            total += 1
            if op.name in ("func.call", "stablehlo.composite") and (name := callee_of(op) or "") in functions:
                if name in stack:
                    cycle = " -> ".join(f"@{each}" for each in (*stack[stack.index(name) :], name))
                    message = f"recursive call ({cycle}); write the recursion as a stablehlo.while loop"
                    raise ShardpassError(message, position_of(op.loc))
                total += sizes[name] if name in sizes else size_of(functions[name])
        sizes[stack.pop()] = total
        return total

    if sum(map(size_of, entries)) > MAX_INLINED_OPS:
        message = f"with its calls inlined the program has more ops than the limit of {MAX_INLINED_OPS}"
        raise ShardpassError(message, position_of(entries[0].loc))


def _close_ports(
    annotations: list[Annotation | None],
    values: Sequence[Any],
    nesting: Sequence[Nesting],
    flags: Sequence[bool],
    side: str,
) -> None:
    """Forbid further splits where the flag is false. There is one flag, one for each port, or one for each leaf."""
    if len(flags) == len(nesting):
        flags = [flag for flag, leaves in zip(flags, leaf_ranges(nesting)) for _ in values[leaves]]
    elif len(flags) <= 1:
        flags = [all(flags)] * len(values)
    elif len(flags) != len(values):
        raise ShardpassError(f"open_{side} has {len(flags)} entries, but there are {len(nesting)} {side}")
    for i, (value, is_open) in enumerate(zip(values, flags)):
        if not is_open:
            stated = annotations[i] or Annotation.unconstrained(value.type.rank)
            annotations[i] = stated._replace(open=(False,) * value.type.rank)
