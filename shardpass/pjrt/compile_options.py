"""XLA's `CompileOptionsProto`, edited on the wire so that the fields of any release survive."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from enum import IntEnum

from shardpass.errors import ShardpassError
from shardpass.mlir.hlo_formats import ConfigField
from shardpass.options import Form
from shardpass.pjrt.xla_passes import without_partitioner
from shardpass.placement.notation.wire import Message

_ARGUMENT_LAYOUTS, _TUPLED_ARGUMENTS, _BUILD = 1, 2, 3


class _Build(IntEnum):
    RESULT_LAYOUT = 2
    DEBUG = 3
    REPLICAS = 4
    PARTITIONS = 5
    USE_SPMD = 6
    USE_AUTO_SPMD = 7
    ASSIGNMENT = 9
    OPEN_RESULTS = 12
    OPEN_ARGUMENTS = 18
    USE_SHARDY = 19


class _Assignment(IntEnum):
    REPLICAS = 1
    PARTITIONS = 2
    DEVICES = 3  # a message for each partition, whose field 1 lists the device of each replica


@dataclass(frozen=True, eq=False)
class CompileOptions:
    """The options as a whole, and the `ExecutableBuildOptionsProto` in them."""

    whole: Message
    build: Message

    @staticmethod
    @functools.lru_cache(maxsize=8)  # a host sends the same options with most programs
    def parse(data: bytes) -> CompileOptions:
        try:
            whole = Message.parse(data)
            return CompileOptions(whole, whole.message(_BUILD))
        except ShardpassError as error:
            raise ShardpassError(f"the compile options are not a CompileOptionsProto: {error.message}") from None

    @functools.cached_property
    def num_partitions(self) -> int:
        stated, assigned = self.build.integer(_Build.PARTITIONS), len(self._assigned_devices())
        if stated < 0 or (stated and assigned and stated != assigned):
            raise ShardpassError(f"the compile options ask for {stated} partitions, but assign devices to {assigned}")
        return stated or assigned or 1

    @functools.cached_property
    def num_replicas(self) -> int:
        return self.build.integer(_Build.REPLICAS) or 1

    @functools.cached_property
    def tupled_arguments(self) -> bool:
        return bool(self.whole.integer(_TUPLED_ARGUMENTS))

    @functools.cached_property
    def open_arguments(self) -> tuple[bool, ...]:
        return self._flags(_Build.OPEN_ARGUMENTS)

    @functools.cached_property
    def open_results(self) -> tuple[bool, ...]:
        return self._flags(_Build.OPEN_RESULTS)

    def for_form(self, form: Form) -> bytes:
        """The options under which a back end runs a program in this form as it is."""
        choices = _Build.OPEN_ARGUMENTS, _Build.OPEN_RESULTS, _Build.USE_SHARDY, _Build.USE_SPMD, _Build.USE_AUTO_SPMD
        whole, build = self.whole, self.build.without(*choices)
        if form == "wrapped":
            build = build.add(_Build.USE_SPMD, True).add(_Build.USE_SHARDY, True)
        elif whole.has(_ARGUMENT_LAYOUTS) or build.has(_Build.RESULT_LAYOUT):
            raise ShardpassError(
                "the compile options fix layouts for global shapes; give them as mhlo.layout_mode in the module instead"
            )
        elif form == "partition":
            # XLA refuses several partitions unless SPMD is on, so its passes are switched off by name instead.
            whole, build = without_partitioner(whole, build.add(_Build.USE_SPMD, True))
        else:
            build = build.replace(_Build.REPLICAS, self.num_partitions).replace(_Build.PARTITIONS, 1)
            if devices := [device for replicas in self._assigned_devices() for device in replicas]:
                assignment = Message().add(_Assignment.REPLICAS, len(devices)).add(_Assignment.PARTITIONS, 1)
                assignment = assignment.add(_Assignment.DEVICES, Message().add_packed(1, devices))
                build = build.replace(_Build.ASSIGNMENT, assignment)
        return bytes(whole.replace(_BUILD, build))

    def applied_to(self, config: Message) -> Message:
        """An `HloModuleConfigProto` that says what these options do, where both have a field."""
        config = config.replace(ConfigField.REPLICAS, self.num_replicas)
        config = config.replace(ConfigField.PARTITIONS, self.num_partitions)
        for name in ("USE_SPMD", "USE_AUTO_SPMD", "USE_SHARDY", "OPEN_ARGUMENTS", "OPEN_RESULTS"):
            config = config.replace(ConfigField[name], *self.build.integers(_Build[name]))
        config = config.replace(ConfigField.ASSIGNMENT, *self.build.blobs(_Build.ASSIGNMENT))
        return config.add(ConfigField.DEBUG, *self.build.blobs(_Build.DEBUG))  # repeats merge

    def _assigned_devices(self) -> list[list[int]]:
        return [entry.integers(1) for entry in self.build.message(_Build.ASSIGNMENT).messages(_Assignment.DEVICES)]

    def _flags(self, number: int) -> tuple[bool, ...]:
        return tuple(map(bool, self.build.integers(number))) or (False,)
