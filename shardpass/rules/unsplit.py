"""Ops that are always computed on whole operands, each with its reason."""

from __future__ import annotations

from shardpass.graph.ops import Op
from shardpass.rules.registry import replicated, rule
from shardpass.rules.rule import Rule


@rule("rng_bit_generator")
def random_bits(op: Op) -> Rule:
    """Replicated, then sliced: each back end defines its own stream, so only this gives the bits of one device."""
    return replicated(op)


@rule("set_dimension_size")
def set_dimension_size(op: Op) -> Rule:
    """Replicated: a size that only the running program knows cannot be cut into tiles."""
    return replicated(op)


@rule("async_start", "async_done")
def asynchronous(op: Op) -> Rule:
    """Replicated, except along manual axes: a future has no dimensions to split."""
    return replicated(op)
