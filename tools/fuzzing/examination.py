"""Partitions one case, and holds the result against the contract and against the one-device program."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import shardpass
from fuzzing.case import Case, Port
from fuzzing.squeezing import squeezed
from fuzzing.tensors import ARGUMENT_BOUND, TOLERANCE
from shardpass.errors import ShardpassError
from shardpass.graph.attrs import Attrs
from shardpass.graph.exchange import partners
from shardpass.mlir.editing import operations
from shardpass.mlir.worker import Worker, WorkerLostError
from shardpass.placement.sharding import Sharding
from shardpass.target.files import load
from shardpass.target.wiring import Wiring
from shardpass.verification.outcome import PARTITIONED, Settings, VerificationError
from shardpass.verification.placement import Placement
from shardpass.verification.samples import Array, Round

UNJUDGED = "unjudged"
"""The kind of failure that is not the partitioner's: the back end cannot run the one-device program right."""

_PARTITIONING = "the partitioner"
_PARTICULARS = re.compile(r"\d+|<[^>]*>|\[.*\]|\{.*\}|%\w*")
_ERROR_RATIO = 8
"""How many times one device's largest backward error another stable algorithm may have."""
_ROUNDS = (
    Round(step=1, bound=ARGUMENT_BOUND),
    Round(step=1, bound=ARGUMENT_BOUND, stray=True, nan_poison=False),
    Round(step=1, bound=ARGUMENT_BOUND, stray=True),
)


@dataclass(frozen=True, slots=True)
class Failure:
    kind: str
    message: str
    site: str = ""
    """The line of the partitioner that raised."""

    @property
    def signature(self) -> str:
        """Equal for failures that probably have one cause, as far as can be told without shrinking."""
        if self.site or self.kind == "wrong":
            return f"{self.kind} {self.site}".strip()
        return f"{self.kind} {_PARTICULARS.sub('', ' '.join(self.message.split()))[:110]}"


class Examiner:
    """Examines cases in a child process, which it replaces after an abort or a hang."""

    def __init__(self, timeout: float = 30, backend: str = "xla") -> None:
        self._worker, self._timeout, self._backend = Worker(), timeout, backend

    def __call__(self, case: Case) -> Failure | None:
        return self._ask("examine", case)

    def compare(self, case: Case, partitioned: str | bytes) -> Failure | None:
        """Judges a per-device module that was made elsewhere."""
        return self._ask("compare", case, partitioned)

    def _ask(self, function: str, *arguments: object) -> Failure | None:
        try:
            failure: Failure | None = self._worker.call(
                f"{__name__}:{function}", *arguments, self._backend, timeout=self._timeout
            )
        except WorkerLostError as lost:
            kind = {_PARTITIONING: "crash", PARTITIONED: "unrunnable"}.get(lost.stage, UNJUDGED)
            return Failure(kind, f"{lost.stage}: {lost.cause}")
        except RuntimeError as error:  # a fault of the verifier must not end a long run either
            return Failure("crash", str(error).strip().splitlines()[-1], "the verifier")
        return failure

    def close(self) -> None:
        self._worker.stop()


def examine(case: Case, backend: str, announce: Callable[[str], None]) -> Failure | None:
    announce(_PARTITIONING)
    try:
        if case.is_squeezed:
            result = squeezed(case.source, case.seed, **case.options)[0]
        else:
            result = shardpass.partition(case.source, **case.options)
        result.module.operation.verify()
        code: bytes | list[bytes] = result.bytecode()
        if "device" in case.options:
            each_device = (case.options | {"device": device} for device in range(result.num_partitions))
            code = [shardpass.partition(case.source, **options).bytecode() for options in each_device]
        breach = _breach(case, result)
    except ShardpassError as error:
        return Failure("refused", error.message)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if "site-packages" not in frame.filename and frame.filename[0] != "<"][-1]
        site = f"{Path(ours.filename).name}:{ours.lineno}" if len(frames) > 1 else ""
        return Failure("crash" if site else "invalid", f"{type(error).__name__}: {error}", site)
    return Failure("contract", breach) if breach else compare(case, code, backend, announce)


def compare(
    case: Case, partitioned: str | bytes | list[bytes], backend: str, announce: Callable[[str], None]
) -> Failure | None:
    from shardpass.verification import trial  # only a child process may import this

    def tolerance(number: int, expected: Array) -> float:
        if not case.results[number].tensor.is_error:
            return TOLERANCE
        return _ERROR_RATIO * float(np.max(expected, where=np.isfinite(expected), initial=1))

    settings = Settings(case.seed, backend, finite=case.options.get("assume_finite", False))
    try:
        trial.compare(case.reference, partitioned, settings, announce=announce, rounds=_ROUNDS, tolerance=tolerance)
    except VerificationError as error:
        return Failure("unrunnable" if error.message.startswith(PARTITIONED) else "wrong", error.message)
    except ShardpassError as error:
        return Failure(UNJUDGED, error.message)
    return None


def _breach(case: Case, result: shardpass.Partitioned) -> str | None:
    if case.options.get("form") != "wrapped" and (left := re.search(r"sdy\.\w+|mhlo\.sharding|@Sharding", str(result))):
        return f"{left[0]} is left"
    if case.options.get("form") != "wrapped" and (stray := _stray_collective(result, case.options.get("target"))):
        return f"{stray} runs in groups that the target lacks"
    sides: list[tuple[str, Sequence[Port], Sequence[Sharding]]] = [
        ("argument", case.arguments, result.argument_shardings),
        ("result", case.results, result.result_shardings),
    ]
    for side, ports, shardings in sides:
        for i, (port, chosen) in enumerate(zip(ports, shardings)):
            if fault := _port_breach(port, chosen, case.topology.device_count):
                return f"{side} {i} {fault}"
    return None


def _stray_collective(result: shardpass.Partitioned, target: str | None) -> str | None:
    wiring = load(target).capabilities.wiring if target else Wiring()
    for op in operations(result.module.operation) if wiring.limits_groups else ():
        if "replica_groups" in op.attributes:
            groups = partners(Attrs(dict(op.attributes.items())))
            if not wiring.joins(groups, result.num_partitions):
                return str(op.name)
    return None


def _port_breach(port: Port, chosen: Sharding, devices: int) -> str | None:
    shape, stated = port.tensor.shape, port.sharding
    if stated is None:
        uneven = any(size % dim.tiles for size, dim in zip(shape, chosen.dims))
        return "has no annotation, yet is uneven or unreduced" if uneven or chosen.unreduced else None

    def holdings(sharding: Sharding) -> dict[int, object]:
        closed = [i for i in range(len(shape)) if not (stated.dims and stated.dims[i].open)]
        pieces = Placement.of(sharding, shape, devices).pieces
        return {
            device: (len(each.devices), [each.region[i] for i in closed]) for each in pieces for device in each.devices
        }

    return "does not keep its annotation" if holdings(stated) != holdings(chosen) else None
