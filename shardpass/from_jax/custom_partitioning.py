"""`jax.experimental.custom_partitioning`, whose calls hold only a key to Python callbacks.

As in XLA, propagation settles the shardings around each call, by its rule or its callbacks. `partition` is then told
them, and gives the code for one device, with the shardings that this code takes and gives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from jaxlib.mlir import ir

from shardpass.from_jax import splicing
from shardpass.from_jax.probing import Probed, probe
from shardpass.graph.ops import SHARDING_RULE
from shardpass.mlir import editing, source
from shardpass.mlir.editing import CALLEE, callee, shape_of
from shardpass.mlir.entry import entry_function
from shardpass.options import Options
from shardpass.placement.notation import hlo
from shardpass.placement.notation.meshes import tile_indices
from shardpass.placement.sharding import Sharding

if TYPE_CHECKING:
    from shardpass.jax_compat import CustomPartitioner

_TARGET = "CustomSPMDPartitioning"
_STAND_IN = "shardpass.stand_in"  # no rule has this target, so it propagates by its `sdy.sharding_rule` or not at all


class UnansweredError(Exception):
    """The callbacks are in another process, which must first answer these questions."""

    def __init__(self, questions: list[bytes]) -> None:
        super().__init__()
        self.questions = questions


def is_in(root: ir.Operation) -> bool:
    return any(editing.target(op) == _TARGET for op in editing.find(root, {"stablehlo.custom_call"}))


def resolved(
    original: ir.Module,
    devices: int,
    options: Options,
    callbacks_of: Callable[[ir.Operation, int], CustomPartitioner | None],
) -> ir.Module:
    """A copy with a manual region for each call whose callbacks are in reach. Dead calls stay, as stand-ins."""
    module = source.read(original)
    partitioners: list[tuple[ir.Operation, CustomPartitioner]] = []
    for call in _unshared_calls(module):
        with editing.at(call):
            if partitioner := callbacks_of(call, devices):
                partitioners.append((call, partitioner))
                call.attributes["call_target_name"] = ir.StringAttr.get(_STAND_IN)
                del call.attributes["backend_config"]
    # One at a time, as a callback may refuse an operand that the calls before it have not yet given a sharding.
    for call, partitioner in partitioners:
        for probed in probe(module, [call], options, summed=True) if partitioner.propagates else ():
            with editing.at(call):
                call.attributes["mhlo.sharding"] = ir.StringAttr.get(hlo.format_tuple(_inferred(partitioner, probed)))
                _pass_back(call, probed)
    questions: list[bytes] = []  # these do not depend on each other's answers, so they are asked together
    for probed in probe(module, [call for call, _ in partitioners], options, summed=True):
        call, partitioner = partitioners[probed.number]
        try:
            with editing.at(call):
                code, takes, gives = partitioner.partition(probed.operands, probed.results)
        except UnansweredError as unanswered:
            questions += unanswered.questions
            continue
        splicing.splice(module, call, probed, source.read(ir.Module.parse(code, module.context)), takes, gives)
    if questions:
        raise UnansweredError(questions)
    return module


def _unshared_calls(module: ir.Module) -> list[ir.Operation]:
    """The calls in program order. Each caller gets its own copy of a function with one, as its shardings may differ."""
    functions, entered = editing.functions(module), set[str]()

    @functools.cache
    def reaches_one(name: str) -> bool:
        callers = editing.find(functions[name], CALLEE)
        return is_in(functions[name]) or any(reaches_one(callee(op)) for op in callers)

    def calls_in(function: ir.Operation) -> Iterator[ir.Operation]:
        for op in editing.find(function, {"stablehlo.custom_call", *CALLEE}):
            if editing.target(op) == _TARGET:
                yield op
            elif (name := callee(op)) and reaches_one(name):
                if name in entered:
                    shared, name = functions[name], editing.fresh_name(module, name)
                    functions[name] = shared.clone(ir.InsertionPoint(module.body)).operation
                    ir.SymbolTable.set_symbol_name(functions[name], name)
                    op.attributes[CALLEE[op.name]] = ir.FlatSymbolRefAttr.get(name, module.context)
                entered.add(name)
                yield from calls_in(functions[name])

    return list(calls_in(entry_function(module)))


def _inferred(partitioner: CustomPartitioner, probed: Probed) -> list[Sharding]:
    """What the operands imply, or what the users want where that only splits it further."""
    implied = partitioner.infer_from_operands(probed.operands)
    is_wanted = any(map(_is_split, probed.results))
    wanted = partitioner.propagate_from_users(probed.results) if is_wanted else probed.results
    return [theirs if _refines(theirs, own) else own for own, theirs in zip(implied or wanted, wanted)]


def _pass_back(call: ir.Operation, probed: Probed) -> None:
    """As in XLA, an operand that nothing has split follows a sole result of its shape, if it is free to."""
    from jaxlib.mlir.dialects import sdy

    if len(call.results) != 1:
        return
    sizes = list(shape := shape_of(call.result.type))

    def mapping(first: int, rank: int) -> ir.Attribute:
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([first + dim]) for dim in range(rank)])

    operands = []
    for value, sharding in zip(call.operands, probed.operands):
        own = shape_of(value.type)
        follows = own == shape and not _is_split(sharding)
        operands.append(mapping(0 if follows else len(sizes), len(own)))
        sizes += () if follows else own
    call.attributes[SHARDING_RULE] = sdy.OpShardingRuleAttr.get(sizes, operands, [mapping(0, len(shape))])


def _is_split(sharding: Sharding) -> bool:
    return any(dim.axes for dim in sharding.dims)


def _refines(fine: Sharding, coarse: Sharding) -> bool:
    """Whether each device's tile under `fine` is part of its tile under `coarse`."""
    return all(
        inner.tiles % outer.tiles == 0
        and (
            tile_indices(fine.mesh, inner.axes) // (inner.tiles // outer.tiles) == tile_indices(coarse.mesh, outer.axes)
        ).all()
        for inner, outer in zip(fine.dims, coarse.dims)
    )
