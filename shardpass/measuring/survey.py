"""Chooses what to time, and fits the times."""

# mypy: allow-untyped-calls

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np

from shardpass.api import partition
from shardpass.errors import ShardpassError
from shardpass.measuring import reference_step
from shardpass.measuring.bench import ELEMENTS, Bench, Unsupported
from shardpass.measuring.findings import Findings, Network
from shardpass.measuring.fitting import Fit, Sample, fit
from shardpass.target.capabilities import COLLECTIVES
from shardpass.target.files import loads
from shardpass.target.network import LARGE_MESSAGE, ONE_TO_ONE, RINGS, Level, Pace, Topology, ramped, received

_LEAST_SAMPLES = 3  # of a series, however slow the machine
_LARGEST_VALUE = 256 << 20  # bytes; it is several times any cache, and NCCL has reached its rate by then
_VALUES_IN_MEMORY = 16  # so many of the largest value must fit a device
_STEP_FLOPS, _STEP_BYTES = 200, 32  # of the reference step, by its width cubed; of its largest value, by that squared
_CHAINED_STEPS = 6  # enough for a compiler that fuses them to compute the first many times over
_PASSES_IN_A_SAMPLE = 100  # over the field, so that a chain which is computed again lasts about as long as a sample may


class Survey:
    def __init__(self, bench: Bench, longest: float, announce: Callable[[str], None]) -> None:
        self._bench, self._longest, self._announce = bench, longest, announce
        self._memory, self._memory_source = bench.memory()
        self._largest = min(_LARGEST_VALUE, self._memory // _VALUES_IN_MEMORY)

    def findings(self) -> Findings:
        bench = self._bench
        products, sweeps = self._products(), self._sweeps()
        findings = Findings(
            kind=bench.kind,
            devices=bench.devices,
            host_devices=bench.host_devices,
            launch=bench.launch,
            products=products,
            memory=self._memory,
            memory_source=self._memory_source,
            sweeps=sweeps,
            chained_step=self._chained_step(sweeps),
            network=self._network(products["f32"]) if bench.devices > 1 else None,
        )
        return dataclasses.replace(findings, kernel_efficiency=self._kernel_efficiency(findings))

    def _series(self, sample: Callable[[int], Sample], first: int, growth: int, last: float) -> list[Sample]:
        samples: list[Sample] = []
        size = first
        while len(samples) < _LEAST_SAMPLES or (size <= last and samples[-1].seconds < self._longest):
            samples.append(sample(size))
            size *= growth
        return samples

    def _products(self) -> dict[str, Fit]:
        fits = {}
        for element, dtype in ELEMENTS.items():

            def sample(side: int, element: str = element) -> Sample:
                return Sample(self._bench.product(element, side), 2 * side**3, {"launch": 1})

            self._announce(f"{element} products")
            with contextlib.suppress(Unsupported):
                widest = math.sqrt(self._largest / max(2, np.dtype(dtype).itemsize))
                # Small products are bound by their bytes, and would make the rate seem lower.
                fits[element] = fit(self._series(sample, 64, 2, widest)[-_LEAST_SAMPLES - 1 :])
        if "f32" not in fits:
            raise ShardpassError("the back end cannot multiply two f32 matrices on these devices")
        return fits

    def _sweeps(self) -> Fit:
        def sample(size: int) -> Sample:
            return Sample(self._bench.sweep(size), 3 * size, {"launch": 1})

        self._announce("memory-bound kernels")
        return fit(self._series(sample, 1 << 18, 4, self._largest)[-_LEAST_SAMPLES:])  # the others may fit a cache

    def _chained_step(self, sweeps: Fit) -> float | None:
        self._announce("a chain of stencils")
        size = min(self._largest, self._longest * sweeps.rate / _PASSES_IN_A_SAMPLE)
        side = 64 * max(1, math.isqrt(int(size) // 4) // 64)
        try:
            return self._bench.stencil(_CHAINED_STEPS, side) / _CHAINED_STEPS / self._bench.stencil(1, side)
        except Unsupported:
            return None

    def _kernel_efficiency(self, findings: Findings) -> float | None:
        """The share of the memory's rate at which kernels explain what products leave of a whole step's time."""
        self._announce("a small train step")
        affordable = (self._longest * findings.products["f32"].rate / _STEP_FLOPS) ** (1 / 3)
        width = 1 << max(6, int(math.log2(min(affordable, math.sqrt(self._largest / _STEP_BYTES)))))
        shapes = reference_step.shapes(width)
        try:
            seconds = self._bench.program(reference_step.step, shapes)
        except Unsupported:
            return None
        traced = jax.jit(reference_step.step).trace(*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes))
        module = traced.lower(lowering_platforms=("cpu",)).as_text()
        said = partition(module, target=loads(findings.target_file())).estimate
        assert said is not None
        return said.kernel_seconds / max(seconds - said.product_seconds, said.kernel_seconds)

    def _network(self, products: Fit) -> Network:
        bench = self._bench
        spans = (bench.host_devices, 1), (bench.devices // bench.host_devices, bench.host_devices)
        levels = [self._level(members, stride) for members, stride in spans if members > 1]
        kinds = [kind for kind in COLLECTIVES if all(kind in level for level in levels)]
        if not kinds:
            raise ShardpassError("the back end runs no collective between these devices")
        return Network(
            levels=[{kind: level[kind] for kind in kinds} for level in levels],
            one_ring=len(levels) > 1 and self._is_one_ring(levels, kinds),
            hidden_share=self._hidden_share(kinds[0], levels[-1][kinds[0]], products),
        )

    def _level(self, span: int, stride: int) -> dict[str, Fit]:
        """The collectives that run among `span` devices, `stride` apart."""
        divisors = [members for members in range(2, span + 1) if span % members == 0]
        groups = sorted({divisors[0], divisors[len(divisors) // 2], span})
        fits = {}
        for kind in COLLECTIVES:
            self._announce(
                f"{kind} {'within a process' if span * stride == self._bench.host_devices else 'between processes'}"
            )
            with contextlib.suppress(Unsupported):
                samples = [each for members in groups for each in self._exchanges(kind, members, stride)]
                known = ["latency"]
                if len(groups) > 1 and kind not in ONE_TO_ONE:
                    known.append("member_latency")
                if max(each.work for each in samples) >= 2 * LARGE_MESSAGE:  # or a ramp looks like a low bandwidth
                    known.append("ramp")
                fits[kind] = fit([dataclasses.replace(s, delays={n: s.delays[n] for n in known}) for s in samples])
        return fits

    def _exchanges(self, kind: str, members: int, stride: int) -> list[Sample]:
        def sample(piece: int) -> Sample:
            size = piece if kind == "all_gather" else piece * members
            work = received(kind, size, members)
            delays = {"latency": 1, "member_latency": members - 1, "ramp": ramped(work / LARGE_MESSAGE)}
            return Sample(self._bench.collective(kind, members, stride, size), work, delays)

        return self._series(sample, 1 << 11, 8 if members > 2 else 16, self._largest / members)

    def _long_operand(self, kind: str, pace: Fit) -> int:
        """The bytes for a collective of all devices that is as long as a sample may be."""
        devices = self._bench.devices
        size = min(self._longest * pace.rate, self._largest) / max(1.0, received(kind, 1, devices))
        return 4 * devices * max(2, int(size) // (4 * devices))

    def _hidden_share(self, kind: str, pace: Fit, products: Fit) -> float:
        self._announce("a collective beside products")
        size = self._long_operand(kind, pace)
        seconds = received(kind, size, self._bench.devices) / pace.rate
        side = (seconds * products.rate / 8) ** (1 / 3)  # about four such products last as long
        side = 64 * max(1, int(min(side, math.sqrt(self._largest / 4))) // 64)
        return min(1.0, max(0.0, self._bench.hidden_share(kind, size, side)))

    def _is_one_ring(self, levels: list[dict[str, Fit]], kinds: list[str]) -> bool:
        """Whether one ring explains a collective of all devices better than both levels working at once."""
        bench = self._bench
        if not (kind := next((kind for kind in kinds if kind in RINGS), None)):
            return False
        size = self._long_operand(kind, levels[-1][kind])
        seconds = bench.collective(kind, bench.devices, 1, size)
        inner, outer = (Pace(level[kind].rate, **level[kind].delays) for level in levels)  # type: ignore[arg-type]

        def error(one_ring: bool) -> float:
            network = Topology((Level(bench.host_devices, inner), Level(None, outer, one_ring=one_ring)))
            return abs(network.rate(kind, range(bench.devices), bench.devices).seconds(size) - seconds)

        return error(True) < error(False)
