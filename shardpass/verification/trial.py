"""Runs a program and its partitioned form side by side. XLA can abort, so this belongs in a child process."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxlib.mlir import ir

from shardpass.api import partition
from shardpass.errors import Remark, ShardpassError
from shardpass.frontend.ports import ONLY_FOR
from shardpass.mlir.editing import operations
from shardpass.mlir.locations import position_of
from shardpass.mlir.source import Trusted, bytecode_of, read
from shardpass.target.target import Target
from shardpass.transforms.legalize.external_form import table
from shardpass.verification import runtime
from shardpass.verification.back_ends import BackEnd, Plugin, needs_control, title_of
from shardpass.verification.clients import ClientError, device_count
from shardpass.verification.comparison import Expectation
from shardpass.verification.lineage import lineages, open_ended_loop
from shardpass.verification.modules import Leaf, Subject
from shardpass.verification.outcome import (
    EXPLAINING,
    PARTITIONED,
    UNPARTITIONED,
    Report,
    Settings,
    VerificationError,
    failure,
)
from shardpass.verification.placement import Placement
from shardpass.verification.reference import Reference, Values
from shardpass.verification.rewriting import kind_of
from shardpass.verification.runtime import tensors
from shardpass.verification.samples import ROUNDS, Array, Round, Sampler, Special, is_inexact, special_rounds
from shardpass.verification.workarounds import without_identities

Stage = Callable[[str], contextlib.AbstractContextManager[None]]
Tolerance = Callable[[int, Array], float]
"""From a result's number and expected value to the error that each of its elements may have."""

_SMALL_BYTES = 2**16
"""With no more in its arguments and results, a program runs on XLA in a fraction of the time that it compiles in."""
_REPEATS_IF_SMALL = 6


def compare(
    source: str | bytes,
    partitioned: str | bytes | Sequence[str | bytes],
    settings: Settings,
    *,
    announce: Callable[[str], None],
    rounds: Sequence[Round] = ROUNDS,
    tolerance: Tolerance | None = None,
) -> Report:
    """Raises unless the two agree in every round, and in more like the first but with special values.

    `tolerance` replaces all allowances for rounding.
    """

    @contextlib.contextmanager
    def stage(name: str) -> Iterator[None]:
        announce(name)
        try:
            yield
        except ClientError as error:
            raise failure(name, str(error).strip().partition("\n")[0]) from None
        except ShardpassError as error:
            raise failure(name, error.message).at(error.position) from None

    def of_control(name: str) -> contextlib.AbstractContextManager[None]:
        return stage(_control_title(settings) if name == PARTITIONED else name)

    with np.errstate(all="ignore"):
        control = None
        if needs_control(settings.backend) and (alone := _for_one_device(read(source), settings)):
            control = _Trial(source, [alone], of_control, tolerance, replace(settings, as_emitted=False))
            _check_judge(control, rounds)
        modules = list(map(read, [partitioned] if isinstance(partitioned, str | bytes) else partitioned))
        trial = _Trial(source, modules, stage, tolerance, settings)
        if always := set.intersection(*(trial.play(i, kind) for i, kind in enumerate(rounds))):
            raise ShardpassError(f"cannot verify: {min(always)} is too sensitive to rounding to be compared")
        return Report(trial.changes, _try_special_values(trial, control, rounds))


def _control_title(settings: Settings) -> str:
    return f"{UNPARTITIONED} on {title_of(settings.backend)}"


def _check_judge(control: _Trial, rounds: Sequence[Round]) -> None:
    try:
        for number, kind in enumerate(rounds):
            control.play(number, kind)
    except VerificationError as error:
        raise ShardpassError(
            f"cannot verify: in {_control_title(control.settings)}, {error.message}", error.position
        ) from None


def _try_special_values(trial: _Trial, control: _Trial | None, played: Sequence[Round]) -> list[Remark]:
    """Gives a warning for what could not be tried."""
    if trial.no_special_values:
        return [trial.no_special_values]
    untried = {}
    for number, kind in enumerate(trial.special_rounds(played[0]), len(played)):
        try:
            if control:
                control.play(number, kind)
        except VerificationError as error:
            message = f"not every special value was tried: in {_control_title(trial.settings)}, {error.message}"
            untried[kind.special] = Remark(message, error.position, 0, "warning")
        else:
            trial.play(number, kind)
    return list(untried.values())


def _for_one_device(module: ir.Module, settings: Settings) -> ir.Module | None:
    """The program without its annotations, fitted to the back end. One that gets this wrong is no judge."""
    subject = Subject(module)
    if subject.has_manual_code:
        return None
    with module.context, ir.Location.unknown():
        subject.strip_annotations()
    target = "iree" if settings.backend == "iree" else Target(capabilities=settings.capabilities)
    return partition(module, target=target, optimize=0).module


def _without_identities(source: str | bytes, settings: Settings) -> str | bytes:
    if not settings.capabilities.identity_calls:
        return source
    module = read(source)
    without_identities(settings.capabilities.identity_calls, map(kind_of, operations(module.operation))).apply(module)
    return Trusted(bytecode_of(module))


def _back_end(modules: Sequence[Subject], asked: BackEnd | None) -> BackEnd:
    first, stated = modules[0], (subject.module.operation.attributes.get(ONLY_FOR) for subject in modules)
    owners = [each.value if isinstance(each, ir.IntegerAttr) else None for each in stated]
    devices = first.replicas * first.partitions
    if owners not in ([None], list(range(devices))):
        raise ShardpassError(f"cannot verify: give the modules of all {devices} devices, in their order")
    beyond_xla = owners != [None] or bool(table(first.module))
    if beyond_xla and (asked == "xla" or isinstance(asked, Plugin)):
        client = "XLA" if asked == "xla" else "a plugin"
        raise ShardpassError(f"cannot verify: {client} runs neither the external form nor a module for each device")
    if first.has_manual_code and asked in ("interpreter", "iree"):
        raise ShardpassError("cannot verify: only XLA and plugins run the wrapped form")
    return asked or ("interpreter" if beyond_xla else "xla")


@dataclass(slots=True)
class _Dispute:
    """A result of one replica that is not what is expected, so far."""

    replica: int
    number: int
    expectation: Expectation
    placement: Placement
    buffers: list[Array]
    at_first: Expectation

    def difference(self) -> str | None:
        return self.expectation.difference(self.placement, self.buffers)

    @property
    def is_vague(self) -> bool:
        """Whether it is far off, and only its sensitivity excuses that."""
        return self.expectation.is_vague and bool(self.at_first.coarsened().difference(self.placement, self.buffers))


class _Trial:
    def __init__(
        self,
        text: str | bytes,
        partitioned_modules: Sequence[ir.Module],
        stage: Stage,
        tolerance: Tolerance | None,
        settings: Settings,
    ) -> None:
        self._stage = stage
        self._tolerance = tolerance
        self.settings = settings
        with stage(UNPARTITIONED):
            text = _without_identities(text, settings)
            source = Subject(read(text))
            source.refuse_effects()
        with stage(PARTITIONED):
            modules = [Subject(module, as_emitted=settings.as_emitted) for module in partitioned_modules]
            for each in modules:
                if not isinstance(settings.backend, Plugin):
                    each.rewrite(without_identities(settings.capabilities.identity_calls, each.kinds))
                _match("arguments", each.arguments, source.arguments)
                _match("results", each.results, source.results)
        local, backend = modules[0], _back_end(modules, settings.backend)
        self._study(source)
        replicas = source.replicas
        devices = local.replicas * local.partitions
        if devices > runtime.MAX_DEVICES:
            raise ShardpassError(f"cannot verify: {devices} devices are too many; the limit is {runtime.MAX_DEVICES}")
        if isinstance(backend, Plugin):
            with stage("the plugin"):
                found = device_count(backend)
            if found < devices:
                raise ShardpassError(f"cannot verify: the program takes {devices} devices, and the plugin has {found}")
        _check_memory(replicas * _bytes(source) + devices * _bytes(local))
        self._repeats = _REPEATS_IF_SMALL if backend == "xla" and _bytes(source) <= _SMALL_BYTES else 1

        partitions = max(devices // replicas, 1)
        with stage(UNPARTITIONED):
            judge = "xla" if needs_control(backend) else backend
            self._reference = Reference(text, source, partitions, judge, rounding=tolerance is None)
        with stage(PARTITIONED), local.module.context, ir.Location.unknown():
            if local.has_manual_code and isinstance(backend, Plugin):
                self._candidate = runtime.wrapped_on(backend, local, source, partitions)
            elif local.has_manual_code:
                self._candidate = runtime.through_xla(local, source, replicas, partitions)
            else:
                self._candidate = runtime.as_written(modules, source, replicas, backend)
        self.changes = local.changes

    def _study(self, source: Subject) -> None:
        """Notes what the rounds need to know of the program, before it is changed to be run."""
        self._replicas = source.replicas
        self._arguments = tensors(source.arguments)
        self._results = tensors(source.results)
        self._extents = source.indexed_extents()
        self._positions = [source.result_position(port.number) for port in self._results]
        self._lineages = lineages(source.module, source.entry)
        self._partitioned_by_xla = source.has_manual_code
        self.no_special_values = None
        if loop := open_ended_loop(source.module):
            message = "no special value was tried, since this loop has no counter and might not end on one"
            self.no_special_values = Remark(message, position_of(loop.location), 0, "warning")

    def special_rounds(self, plain: Round) -> list[Round]:
        if not any(port.dtype is not None and is_inexact(port.dtype) for port in self._arguments):
            return special_rounds(plain, finite=True, repeats=0)[:1]  # it may still compute a negative zero
        rounds = special_rounds(plain, finite=self.settings.finite, repeats=self._repeats)
        if all(lineage.loose_zeros for lineage in self._lineages):  # then no result is only moved
            return [kind for kind in rounds if kind.special is not Special.DENORMALS]
        return rounds

    def play(self, number: int, kind: Round) -> set[str]:
        """Runs one round, and names the results that differ but are too sensitive for that to mean anything."""
        sampler = Sampler([self.settings.seed % 2**64, number], kind, self._extents)
        values = [self._draw(sampler) for _ in range(self._replicas)]
        with self._stage(UNPARTITIONED):
            expected = self._reference.program.run(values, sampler)
        with self._stage(PARTITIONED):
            actual = self._candidate.run(values, sampler)
        disputes: dict[float, list[_Dispute]] = {}
        for replica, i in np.ndindex(self._replicas, len(self._results)):
            whole, copies = self._reference.program.results[i], expected[replica][i]
            expectation = self._expect(i, whole.assemble(copies), kind.special)
            dispute = _Dispute(replica, i, expectation, self._candidate.results[i], actual[replica][i], expectation)
            if not dispute.difference():
                continue
            if len(whole.pieces) > 1 and expectation.difference(whole, copies):
                if kind.special:
                    continue  # the back end's own collectives treat these values differently on each device
                message = (
                    f"cannot verify: the per-device code gives {self._label(dispute)} different values on its copies"
                )
                raise ShardpassError(message, self._positions[i])
            disputes.setdefault(self._lineages[self._results[i].number].epsilon, []).append(dispute)
        for epsilon, group in disputes.items():
            self._settle(group, self._reference.alternatives(values, epsilon, sampler), kind.special)
        if self._tolerance:
            return set()
        return {self._label(each) for group in disputes.values() for each in group if each.is_vague}

    def _draw(self, sampler: Sampler) -> list[Array]:
        values = [sampler.draw(port.shape, port.dtype) for port in self._arguments if port.dtype is not None]
        special = sampler.kind.special
        # An unreduced argument is a sum, which keeps neither the sign of a zero nor a denormal.
        whole = [value for value, placement in zip(values, self._candidate.arguments) if not placement.is_pending]
        sampler.strew(whole if special and special.is_finite else values)
        return values

    def _expect(self, i: int, value: Array, special: Special | None) -> Expectation:
        lineage = self._lineages[self._results[i].number]
        if self._tolerance is None:
            expectation = Expectation.up_to_rounding(value, lineage.epsilon)
        else:
            expectation = Expectation(value, self._tolerance(i, value))
        if special is None:
            return expectation
        # The plain rounds have judged the accuracy, and that takes more runs.
        expectation = expectation.coarsened()
        if special.is_finite:
            expectation = replace(expectation, exact=not lineage.loose_zeros)
        elif lineage.needs_finite:
            return expectation.only_at(False)
        if special is Special.DENORMALS and lineage.loose_zeros:
            return expectation.only_at(False)
        # What is computed from a denormal is the back end's choice. And XLA's partitioner loses some special values.
        if (special is Special.DENORMALS and lineage.computed) or self._partitioned_by_xla:
            return expectation.only_at(special.found_in(value))
        return expectation

    def _settle(
        self, disputes: list[_Dispute], alternatives: Iterator[tuple[Values, float]], special: Special | None
    ) -> None:
        """Raises unless other right results explain every difference. It asks for no more of them than that takes."""
        among = f", with {special.value} among the arguments" if special else ""
        while found := [(each, difference) for each in disputes if (difference := each.difference())]:
            disputes = [each for each, _ in found]
            first, difference = found[0]
            message = f"{self._label(first)} differs {difference}{among}"
            with self._stage(message + EXPLAINING):
                alternative = next(alternatives, None)
            if alternative is None:
                raise VerificationError(message, self._positions[first.number])
            other, margin = alternative
            for each in disputes:
                each.expectation = each.expectation.loosened(other[each.replica][each.number], margin)

    def _label(self, dispute: _Dispute) -> str:
        return self._results[dispute.number].label + (f" of replica {dispute.replica}" if self._replicas > 1 else "")


def _bytes(subject: Subject) -> int:
    ports = subject.arguments + subject.results
    return sum(math.prod(port.shape) * port.dtype.itemsize for port in ports if port.dtype is not None)


def _check_memory(held: int) -> None:
    """Refuses what could only end with the machine out of memory. Each buffer is held by numpy and by XLA."""
    if hasattr(os, "sysconf") and 2 * held > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ShardpassError(f"cannot verify: the arguments and results need {2 * held / 1e9:,.0f} GB of memory")


def _match(what: str, local: Sequence[Leaf], expected: Sequence[Leaf]) -> None:
    if len(local) != len(expected):
        raise ShardpassError(f"it has {len(local)} {what}, the program has {len(expected)}")
    for ours, theirs in zip(local, expected):
        if str(ours.dtype) != str(theirs.dtype):
            raise ShardpassError(f"{theirs.label} holds {ours.dtype or 'a token'}, not {theirs.dtype or 'a token'}")
