"""The first stage: every notation becomes one."""

from __future__ import annotations

from dataclasses import dataclass

from shardpass.pipeline import Pass
from shardpass.program import Program


@dataclass(frozen=True)
class ImportShardings(Pass, name="import-shardings"):
    """Inline calls, and turn the annotations of every dialect into constraints over one set of axes."""

    num_partitions: int | None = None
    open_arguments: tuple[bool, ...] = (True,)
    open_results: tuple[bool, ...] = (True,)

    def run(self, program: Program) -> None:
        program.import_shardings(self.num_partitions, self.open_arguments, self.open_results)
