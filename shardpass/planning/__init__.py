"""The automatic plan as something to keep: as an annotated module, as specs by name, and as JAX's shardings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shardpass.api import program_of, working_on
from shardpass.errors import ShardpassError
from shardpass.mlir.source import name_of
from shardpass.options import Options
from shardpass.pipeline import Phase, default_passes
from shardpass.planning.sharding_plan import ShardingPlan

__all__ = ["ShardingPlan", "plan"]


def plan(
    source: Any,
    *arguments: Any,
    devices: int | Sequence[Any] | None = None,
    donate_argnums: int | Sequence[int] = (),
    platform: str = "cpu",
    filename: str | None = None,
    **options: Any,
) -> ShardingPlan:
    """Choose the mesh, and the shardings that are left open, for the shortest step on `target`. Nothing is run.

    Args:
      source: a function that JAX can trace, or a module, as for `partition`.
      *arguments: the function's: pytrees of arrays or of `jax.ShapeDtypeStruct`. A sharding on one holds.
      devices: JAX's devices, host by host, or their count, which gives an abstract mesh.
      donate_argnums: as for `jax.jit`. A donated argument and its result get the same sharding.
      platform: the one for which JAX lowers the function. It need not be present.
      filename: what errors and locations call a module.
      **options: those of `partition`, with a `target`.
    """
    listed = None if devices is None or isinstance(devices, int) else tuple(getattr(devices, "flat", devices))
    if devices is not None:
        options["num_partitions"] = devices if listed is None else len(listed)
    options["auto"] = True
    chosen, traced = Options(**options), None
    if callable(source):
        from shardpass.planning.tracing import Traced  # it imports jax

        traced = Traced(source, arguments, donate_argnums, platform)
        source, filename = traced.lowered, filename or getattr(source, "__name__", None)
    elif arguments or donate_argnums != ():
        raise ShardpassError("arguments and donate_argnums go with a function; a module states its own")
    with working_on(name_of(source, filename)):
        program = program_of(source, filename, chosen)
        program.run(default_passes(program.options, last=Phase.ANNOTATE))
        return ShardingPlan(program, listed, traced)
