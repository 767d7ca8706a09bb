"""Plans and explains for people who train models: from a JAX function or a module, with no accelerator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shardpass.api import partition, program_of, working_on
from shardpass.errors import ShardpassError
from shardpass.from_jax.lowered import Lowered
from shardpass.mlir.source import name_of
from shardpass.options import Options
from shardpass.pipeline import Phase, default_passes
from shardpass.planning.sharding_plan import ShardingPlan

if TYPE_CHECKING:
    from shardpass.explain import Explanation
    from shardpass.planning.tracing import Traced

__all__ = ["ShardingPlan", "analyze", "plan"]

Positions = int | Sequence[int]


def plan(
    source: Any,
    *arguments: Any,
    devices: int | Sequence[Any] | None = None,
    donate_argnums: Positions = (),
    static_argnums: Positions = (),
    platform: str | None = None,
    filename: str | None = None,
    **options: Any,
) -> ShardingPlan:
    """Choose the mesh, the shardings that are left open and what it takes to fit, for the shortest step on `target`.

    Nothing is run.

    Args:
      source: a function that JAX can trace, jitted or not; its `Lowered`; or a module, as for `partition`.
      *arguments: the function's: pytrees of arrays or of `jax.ShapeDtypeStruct`. A sharding on one holds.
      devices: JAX's devices, host by host, or their count, which gives an abstract mesh.
      donate_argnums: as for `jax.jit`. A donated argument and its result get the same sharding.
      static_argnums: as for `jax.jit`. A jitted function keeps its own.
      platform: the one for which JAX lowers the function: by default that of the devices, or else the CPU.
      filename: what errors and locations call a module.
      **options: those of `partition`, with a `target`.
    """
    listed = None if devices is None or isinstance(devices, int) else tuple(getattr(devices, "flat", devices))
    if devices is not None:
        options["num_partitions"] = devices if listed is None else len(listed)
    options["auto"] = True
    chosen = Options(**options)
    traced = _traced(source, arguments, donate_argnums, static_argnums, platform, listed, chosen)
    filename = filename or getattr(source, "__name__", None)
    source = traced.lowered if traced else source
    with working_on(name_of(source, filename)):
        program = program_of(source, filename, chosen)
        program.run(default_passes(program.options, last=Phase.ANNOTATE))
        return ShardingPlan(program, listed, traced)


def analyze(
    source: Any,
    *arguments: Any,
    donate_argnums: Positions = (),
    static_argnums: Positions = (),
    platform: str | None = None,
    tokens: int | None = None,
    advise: bool = False,
    filename: str | None = None,
    **options: Any,
) -> Explanation:
    """Estimate and explain a function with its own annotations. Print the result, or read its `estimate`.

    It takes what `plan` takes, but for `devices`, and what `Partitioned.explain` takes. The mesh may be abstract.
    """
    traced = _traced(source, arguments, donate_argnums, static_argnums, platform, None, Options(**options))
    filename = filename or getattr(source, "__name__", None)
    made = partition(traced.lowered if traced else source, filename=filename, **options)
    return made.explain(advise=advise, tokens=tokens)


def _traced(
    source: Any,
    arguments: Sequence[Any],
    donated: Positions,
    static: Positions,
    platform: str | None,
    devices: Sequence[Any] | None,
    options: Options,
) -> Traced | None:
    if not callable(source) and (arguments or donated != () or static != ()):
        raise ShardpassError("arguments, donate_argnums and static_argnums go with a function; a module states its own")
    if not callable(source) and not isinstance(source, Lowered):
        return None
    from shardpass.planning import tracing  # it imports jax

    if not callable(source):
        return tracing.Traced(source)
    platform = platform or tracing.platform_of(devices)
    return tracing.trace(source, arguments, donated, static, platform, with_callbacks=not options.ignore_annotations)
