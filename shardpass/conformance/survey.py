"""Runs the probes stage by stage. After each stage the target gains the limits that avoid what failed there."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardpass.api import partition
from shardpass.conformance.added_code import added_code_probes, plain_probe, program_probe
from shardpass.conformance.collectives import group_probes, value_probes
from shardpass.conformance.probe import Fault, Limit, Probe
from shardpass.errors import ShardpassError
from shardpass.mlir.worker import Worker, WorkerLostError
from shardpass.target.capabilities import matches
from shardpass.target.files import VERSION, loads
from shardpass.target.target import Target
from shardpass.verification.back_ends import BackEnd, Plugin

_CHILD, _PROGRAMS = "shardpass.conformance.running", "shardpass.conformance.programs:programs"
_USUAL_DEVICES = 8  # the fewest whose groups have three sizes
_NAMED_REASONS = 6  # probes that the comment on a key names


class Failure(NamedTuple):
    """`module` is the per-device one that failed."""

    name: str
    fault: Fault
    module: str

    def reproducer(self) -> str:
        lines = (f"{self.name}: {self.fault.message}", *self.fault.data)
        return "".join(f"// {' '.join(line.split())}\n" for line in lines) + self.module


@dataclass
class Findings:
    """`keys` are those of `[backend]` that were added to the target that it `extends`, for the probes in `reasons`."""

    extends: str | None
    keys: Limit = field(default_factory=dict)
    reasons: dict[str, list[str]] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    unavoided: list[str] = field(default_factory=list)
    tried: set[str] = field(default_factory=set)

    def target_file(self, more: Limit | None = None) -> str:
        lines = ["# Written by `shardpass-pjrt check`.", f"version = {VERSION}"]
        if self.extends is not None:
            lines.append(f"extends = {json.dumps(self.extends, ensure_ascii=False)}")
        lines += ["", *_comment("No limit avoids", self.unavoided), "[backend]"]
        for key, value in (self.keys | (more or {})).items():
            lines += [*_comment("Avoids", self.reasons.get(key, [])), f"{key} = {json.dumps(value)}"]
        return "\n".join(lines) + "\n"

    def target(self, more: Limit | None = None) -> Target:
        return loads(self.target_file(more))

    def add(self, limit: Limit, avoided: Sequence[Probe]) -> None:
        self.keys |= limit
        for key in limit:
            self.reasons.setdefault(key, []).extend(probe.name for probe in avoided)


def _comment(opening: str, names: list[str]) -> list[str]:
    more = f" and {len(names) - _NAMED_REASONS} more" * (len(names) > _NAMED_REASONS)
    text = f"{opening} {', '.join(names[:_NAMED_REASONS])}{more}." * bool(names)
    return textwrap.wrap(text, 120, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)


class Survey:
    """Only the probes that match a pattern in `only` are run. `report` hears of each failure as it is found."""

    def __init__(
        self,
        backend: BackEnd,
        extends: str | None,
        only: Sequence[str],
        timeout: float,
        report: Callable[[Failure], None],
    ) -> None:
        self._backend, self._only, self._timeout, self._report = backend, tuple(only) or ("*",), timeout, report
        self._worker, self._findings = Worker(), Findings(extends)
        self._outcomes: dict[tuple[Probe, str], Fault | None] = {}

    def findings(self, devices: int | None) -> Findings:
        found = self._findings
        found.target()
        try:
            devices = self._devices(devices)
            probes = self._stage(self._in_a_form(devices))
            probes += self._stage(value_probes(devices, found.target()))
            programs = [program_probe(*each) for each in self._worker.call(_PROGRAMS, devices)]
            for probe in (*added_code_probes(devices), *programs):  # each may need those before it
                probes += self._stage([probe])
            if not probes:
                raise ShardpassError(f"no probe has a name like {' or '.join(self._only)}")
            target = found.target()
            left = (probe for probe in probes if probe.is_used(target) or not probe.is_own)
            found.unavoided = [probe.name for probe in left if self._fails(probe, target)]
        finally:
            self._worker.stop()
        return found

    def _devices(self, asked: int | None) -> int:
        present = None
        if isinstance(self._backend, Plugin):
            try:
                present = self._worker.call(f"{_CHILD}:count_devices", self._backend, timeout=self._timeout)
            except WorkerLostError as lost:
                raise ShardpassError(f"the plugin does not start: {lost.cause}") from None
        devices = min(present or _USUAL_DEVICES, _USUAL_DEVICES) if asked is None else asked
        if present is not None and present < max(devices, 2):
            raise ShardpassError(f"the check takes {max(devices, 2)} devices, and the plugin has {present}")
        if devices < 2:
            raise ShardpassError("the check takes at least 2 devices")
        return devices

    def _in_a_form(self, devices: int) -> list[Probe]:
        """The probes of groups, after settling on a form in which any of them passes."""
        plain, groups, own = plain_probe(devices), group_probes(devices), self._findings.target()
        others = ["replica", *["wrapped"] * (self._backend not in ("iree", "interpreter"))]

        def works(target: Target) -> bool:
            return not self._outcome(plain, target) and not all(self._outcome(each, target) for each in groups)

        if not works(own):
            self._fails(plain, own)
            for form in others:
                if form != own.form and works(self._findings.target({"form": form})):
                    failed = next(each for each in (plain, *groups) if self._fails(each, own))
                    self._findings.add({"form": form}, [failed])
                    break
        return [plain, *groups]

    def _stage(self, offered: Sequence[Probe]) -> list[Probe]:
        """Those that are asked for."""
        probes, target = [each for each in offered if matches(each.name, self._only)], self._findings.target()
        used = [probe for probe in probes if probe.is_used(target)]
        failing = [probe for probe in used if self._fails(probe, target)]
        passing = [probe for probe in used if probe not in failing]
        while failing and (limit := self._best_limit(failing, passing)):
            self._findings.add(*limit)
            target = self._findings.target()
            failing = [probe for probe in failing if probe not in limit[1]]
            passing = [probe for probe in passing if probe.is_used(target)]
        return probes

    def _best_limit(self, failing: list[Probe], passing: list[Probe]) -> tuple[Limit, list[Probe]] | None:
        """The one that rules out most of what fails, for each thing that worked; or else the first that cures one."""
        current = self._findings.target()
        limits = {json.dumps(limit): limit for probe in failing for limit in probe.limits(current)}
        rivals = [(limit, self._findings.target(limit)) for limit in limits.values()]

        def ruled_out(probes: list[Probe], target: Target) -> list[Probe]:
            return [probe for probe in probes if not probe.is_used(target)]

        def merit(rival: tuple[Limit, Target]) -> float:
            return len(ruled_out(failing, rival[1])) / (1 + len(ruled_out(passing, rival[1])))

        if rivals and merit(best := max(rivals, key=merit)):
            return best[0], ruled_out(failing, best[1])
        for limit, target in rivals:
            if cured := [probe for probe in failing if self._outcome(probe, target) is None]:
                return limit, cured
        return None

    def _fails(self, probe: Probe, target: Target) -> bool:
        self._findings.tried.add(probe.name)
        failure = self._outcome(probe, target)
        if failure and probe.name not in self._findings.failures:
            self._findings.failures[probe.name] = failure
            self._report(failure)
        return failure is not None

    def _outcome(self, probe: Probe, target: Target) -> Failure | None:
        try:
            module = partition(probe.source, target=target, optimize=probe.optimize, filename=probe.name).text()
        except ShardpassError as error:
            return Failure(probe.name, Fault(f"shardpass refuses it for this target: {error.message}"), probe.source)
        if (probe, module) not in self._outcomes:
            arguments = probe.source, probe.data, module, self._backend
            try:
                fault = self._worker.call(f"{_CHILD}:run", *arguments, timeout=self._timeout)
            except WorkerLostError as lost:
                fault = Fault(f"while {lost.stage or 'starting'}, {lost.cause}")
            self._outcomes[probe, module] = fault
        fault = self._outcomes[probe, module]
        return fault and Failure(probe.name, fault, module)
