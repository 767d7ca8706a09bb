"""The unpartitioned program: what it gives, and what else it might as rightly give."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from jaxlib.mlir import ir

from shardpass.mlir.source import read
from shardpass.verification import runtime
from shardpass.verification.back_ends import BackEnd
from shardpass.verification.comparison import MARGIN
from shardpass.verification.modules import Subject
from shardpass.verification.runtime import Runnable
from shardpass.verification.samples import Array, Sampler, nudge_size
from shardpass.verification.variants import VARIANTS, vary

Values = list[list[Array]]
"""Whole tensors, by replica and then by their place in the signature."""

_NUDGED_RUNS = 12
"""At most, of each size. Each finds the sensitivity of nine in ten of the `bf16` elements that are left."""


class Reference:
    """`subject` is `source` as it was read. Without `rounding`, the data makes all sums exact."""

    def __init__(
        self, source: str | bytes, subject: Subject, partitions: int, backend: BackEnd, *, rounding: bool
    ) -> None:
        self._source = source
        self._partitions = partitions
        self._backend: BackEnd = backend
        self._rounding = rounding
        self._variant = functools.cache(self._compile_variant)
        self.program = self._compile(subject)

    def alternatives(self, values: Values, epsilon: float, sampler: Sampler) -> Iterator[tuple[Values, float]]:
        """Other results that are as right, each with the multiple of its movement that it excuses.

        Those that need a compilation come last.
        """
        # No multiple of a movement reaches across a jump, such as to NaN. So later runs have the margin in the nudge.
        for scale in [1, MARGIN] * self._rounding:
            for _ in range(_NUDGED_RUNS):
                size = scale * nudge_size(epsilon)
                nudged = [[sampler.nudge(value, size) for value in replica] for replica in values]
                yield _results(self.program, nudged, sampler), MARGIN / scale
        for number in range(VARIANTS if self._rounding else VARIANTS - 1):
            yield _results(self._variant(number), values, sampler), MARGIN

    def _compile(self, subject: Subject) -> Runnable:
        with subject.module.context, ir.Location.unknown():
            if subject.has_manual_code:
                return runtime.through_xla(subject, subject, subject.replicas, self._partitions)
            return runtime.on_one_device(subject, subject.replicas, self._backend)

    def _compile_variant(self, number: int) -> Runnable:
        module = read(self._source)
        with module.context, ir.Location.unknown():
            vary(module, number, rounding=self._rounding)
        return self._compile(Subject(module))


def _results(program: Runnable, values: Values, sampler: Sampler) -> Values:
    return [
        [placement.assemble(buffers) for placement, buffers in zip(program.results, replica)]
        for replica in program.run(values, sampler)
    ]
