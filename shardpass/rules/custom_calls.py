"""Custom calls. Their code is not in the module, so they are split only as far as something says they may be."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from shardpass.errors import ShardpassError
from shardpass.graph.ops import ACTS_AS, SHARDING_RULE, Op, Value, is_effect
from shardpass.mlir.locations import position_of
from shardpass.rules.factor_notation import dims_of, parse_sdy
from shardpass.rules.registry import rule
from shardpass.rules.rule import Arithmetic, Factor, Flow, Parallel, Rule, Site, Whole, parallel, unrelated

_BATCH_DIMS = re.compile(r'\bnum_batch_dims = "(\d{1,9})"')


def on_zero_padded_tiles(site: Site) -> Sequence[Value]:
    """A kernel may loop for ever on a NaN, or use a stray integer as an index, so padding is made zero."""
    return site.same([site.masked(index, 0, Parallel) for index in range(len(site.operands))])


@rule("custom_call")
def custom_call(op: Op) -> Rule | None:
    """Follows its `sdy.sharding_rule`, or splits its `num_batch_dims`. With neither it is replicated, or runs once."""
    if ACTS_AS in op.attrs and (named := _as_named(op)):
        return named
    if SHARDING_RULE in op.attrs:
        try:
            statement = parse_sdy(op.attrs.text(SHARDING_RULE))
        except ShardpassError as error:
            raise error.at(position_of(op.loc)) from None
        factors = statement.factors(op)
        operands, results = dims_of(statement.operands, factors), dims_of(statement.results, factors)
        return Rule(operands, results, lower=on_zero_padded_tiles, hides_work=True)
    stated = _BATCH_DIMS.search(op.attrs.text("mhlo.frontend_attributes"))
    return batched(op, int(stated[1])) if stated else None


def _as_named(op: Op) -> Rule | None:
    """What the target says of the call holds only if its types bear that out."""
    if op.attrs.by_name[ACTS_AS] == "identity":
        if [value.type for value in op.operands] != [value.type for value in op.results]:
            return None
        dims = [parallel(value.shape) for value in op.operands]
        linear = [{0}] if len(dims) == 1 else []
        return Rule(dims, dims, flow=Flow.FIRST, linear=linear, arithmetic=Arithmetic.NONE)
    shapes = {value.shape for value in (*op.results, *(each for each in op.operands if each.shape))}
    if len(shapes) != 1:
        return None
    shared = parallel(shapes.pop())
    operands = [shared if value.shape else [] for value in op.operands]
    return Rule(operands, [shared] * len(op.results), lower=on_zero_padded_tiles, flow=Flow.FIRST)


def batched(op: Op, batch_rank: int) -> Rule | None:
    """The rule of a call that works on each index of its leading dimensions alone. Scalar operands serve them all."""
    shapes = {value.shape[:batch_rank] for value in (*op.results, *(v for v in op.operands if v.shape))}
    if is_effect(op) or len(shapes) != 1 or len(shape := shapes.pop()) != batch_rank:
        return None
    batch = parallel(shape)

    def dims(value: Value) -> list[Factor]:
        return [*batch, *map(Whole, value.shape[batch_rank:])] if value.shape else []

    return Rule([*map(dims, op.operands)], [*map(dims, op.results)], lower=on_zero_padded_tiles, hides_work=True)


@rule("@xla_ffi_partitioned_python_cpu_callback", "@xla_ffi_partitioned_python_gpu_callback")
def partitioned_callback(op: Op) -> Rule | None:
    """Runs on every device, with that device's tiles, which divide the operands evenly."""
    if any(value.shape for value in op.results):
        return None
    factor = functools.cache(lambda dim, size: Parallel(size, even=True, propagates=False))
    operands = [[factor(*each) for each in enumerate(value.shape)] for value in op.operands]
    return Rule(operands, unrelated(op.results))


@rule("@CustomSPMDPartitioning")
def custom_partitioning(op: Op) -> Rule:
    """Refused, since its body is a Python callback. See [Extending](extending.md)."""
    message = (
        "the body of this @CustomSPMDPartitioning call is not in the module: jax.experimental.custom_partitioning "
        "keeps it in a Python callback that only JAX's own process can reach. Give shardpass the Lowered and not its "
        "text, run it under shardpass.pjrt.register or shardpass.pjrt.partitioning, write the function with "
        "jax.shard_map or as plain JAX code, or supply its factors and per-device code with "
        "shardpass.register_custom_call"
    )
    raise ShardpassError(message, position_of(op.loc))


@rule("@X64Combine", "@X64SplitLow", "@X64SplitHigh", "@AllocateBuffer", "@LayoutConstraint")
@rule("@MoveToHost", "@MoveToDevice", "@annotate_device_placement")
def pointwise_call(op: Op) -> Rule | None:
    """Any dimension may be split, with no traffic."""
    if len({value.shape for value in (*op.operands, *op.results)}) != 1:
        return None
    dims = parallel((*op.operands, *op.results)[0].shape)
    return Rule([dims] * len(op.operands), [dims] * len(op.results), flow=Flow.FIRST)
