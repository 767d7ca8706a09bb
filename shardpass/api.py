"""`partition`, and what it returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from jaxlib.mlir import ir

from shardpass.cost.counts import Costs
from shardpass.cost.estimate import Estimate, estimate_of
from shardpass.errors import Position, Remark, ShardpassError
from shardpass.from_jax.lowered import Lowered, read_lowered
from shardpass.interpreter import headroom
from shardpass.mlir.compat import for_outsiders
from shardpass.mlir.locations import error_from
from shardpass.mlir.printing import printed
from shardpass.mlir.source import ModuleSource, bytecode_of, name_of, read
from shardpass.options import Options
from shardpass.pipeline import Pass, default_passes
from shardpass.placement.sharding import Sharding
from shardpass.program import Program

if TYPE_CHECKING:
    from shardpass.explain import Explanation


class Partitioned:
    """The program that every device runs. `str()` gives its MLIR text."""

    __slots__ = ("_estimate", "_local", "_module", "_program", "_untouched")

    def __init__(self, program: Program) -> None:
        assert program.per_device is not None
        self._program, self._local, self._module = program, program.per_device, finished(program)
        self._estimate: Estimate | None = None
        self._untouched = True  # until a caller holds the module, printing need not verify it again

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<shardpass.Partitioned for {self.num_partitions} devices>"

    def text(self, *, debug_info: bool = False) -> str:
        """The module as MLIR text; with `debug_info`, each op has its source location."""
        return printed(self._module, enable_debug_info=debug_info, assume_verified=self._untouched)

    def bytecode(self) -> bytes:
        """The module as MLIR bytecode, with source locations."""
        return bytecode_of(self._module)

    def hlo(self) -> bytes:
        """The module as a serialised `HloModuleProto`."""
        from shardpass.mlir.hlo_export import to_hlo

        return to_hlo(self._module)

    @property
    def module(self) -> ir.Module:
        self._untouched = False
        return for_outsiders(self._module)

    @property
    def num_partitions(self) -> int:
        return self._local.graph.devices.size

    @property
    def assumes_finite(self) -> bool:
        """Whether it was made with `assume_finite`."""
        return self._program.target.assume_finite

    @property
    def argument_shardings(self) -> tuple[Sharding, ...]:
        return tuple(port.sharding for port in self._local.ports[0].arguments)

    @property
    def result_shardings(self) -> tuple[Sharding, ...]:
        return tuple(port.sharding for port in self._local.ports[0].results)

    @property
    def remarks(self) -> tuple[Remark, ...]:
        """One for each op that is computed replicated for want of a cheaper way."""
        return self._program.diagnostics("remark")

    @property
    def warnings(self) -> tuple[Remark, ...]:
        """One for each option that did not do what was asked, such as a memory budget that was missed."""
        return self._program.diagnostics("warning")

    @property
    def costs(self) -> Costs:
        """The `bytes` received, `collectives`, `flops` and `peak_memory` of one device."""
        with headroom():
            return self._program.costs()

    @property
    def estimate(self) -> Estimate | None:
        """The simulated `seconds` of one run and the `peak_bytes` of one device; None unless the target has speeds."""
        if self._estimate is None and self._program.target.machine:
            with headroom():
                self._estimate = estimate_of(self._local.simulation(self._program.target))
        return self._estimate

    def explain(self, *, advise: bool = False, tokens: int | None = None) -> Explanation:
        """Where the time goes, and why each collective is there: as values, text, JSON or a page.

        With `advise`, it also searches for better shardings, which takes seconds and needs a target with speeds.
        With the count of `tokens` in one step, it gives their rate.
        """
        from shardpass.explain import Explanation  # slow to import, and seldom wanted

        return Explanation(self._program, advise, tokens)


def partition(source: ModuleSource | Lowered, *, filename: str | None = None, **options: Any) -> Partitioned:
    """Turn a StableHLO module with sharding annotations into the program that every device runs.

    Safe to call from several threads. Raises ShardpassError for input that cannot be partitioned.

    Args:
      source: MLIR text, bytecode, a portable artifact, HLO text, an HLO proto, a `pathlib.Path`, an `ir.Module`,
        which is left unchanged, or what `jax.jit(f).lower()` gives.
      filename: what errors and locations call the source.
      **options: see docs/options.md, or `shardpass-opt --help`.
    """
    chosen = Options(**options)
    with working_on(name_of(source, filename)):
        program = program_of(source, filename, chosen)
        program.run(default_passes(program.options))
        return Partitioned(program)


def program_of(source: ModuleSource | Lowered, filename: str | None, options: Options) -> Program:
    if isinstance(source, Lowered):
        return Program(*read_lowered(source, name_of(source, filename), options))
    return Program(read(source, filename), options)


def run_passes(source: ModuleSource, passes: Iterable[Pass], *, filename: str | None = None) -> ir.Module:
    """The module after these passes alone. An `ir.Module` source is left unchanged."""
    with working_on(name_of(source, filename)):
        program = Program(read(source, filename), Options())
        program.run(passes)
        return for_outsiders(finished(program))


def finished(program: Program) -> ir.Module:
    """The module that the passes left. An invalid one is never handed on."""
    module = program.written()
    try:
        module.operation.verify()
    except ir.MLIRError as failure:
        raise error_from(failure, "internal error: a pass left an invalid module: ") from failure
    return module


@contextmanager
def working_on(name: str) -> Iterator[None]:
    """The setting of a run: the interpreter has headroom, and an error with no better place is put on the file."""
    try:
        with headroom():
            yield
    except ShardpassError as error:
        error.at(Position(name))
        raise
