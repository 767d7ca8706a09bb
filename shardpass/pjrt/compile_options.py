"""XLA's `CompileOptionsProto`, edited on the wire so that the fields of any release survive."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from shardpass.errors import ShardpassError
from shardpass.mlir import hlo_layouts
from shardpass.mlir.hlo_formats import ConfigField
from shardpass.pjrt.xla_passes import without_partitioner
from shardpass.protobuf import Message
from shardpass.target.target import Form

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
    AUTO_MESH = 16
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
    def serialized(self) -> bytes:
        return bytes(self.whole)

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
    def device_ids(self) -> tuple[int, ...]:
        """That of each partition of the first replica; none without an assignment."""
        return tuple(device for replicas in self._assigned_devices() for device in replicas[:1])

    @functools.cached_property
    def tupled_arguments(self) -> bool:
        return bool(self.whole.integer(_TUPLED_ARGUMENTS))

    @functools.cached_property
    def open_arguments(self) -> tuple[bool, ...]:
        return self._flags(_Build.OPEN_ARGUMENTS)

    @functools.cached_property
    def open_results(self) -> tuple[bool, ...]:
        return self._flags(_Build.OPEN_RESULTS)

    @property
    def uses_shardy(self) -> bool:
        return bool(self.build.integer(_Build.USE_SHARDY))

    @functools.cached_property
    def asks_for_auto(self) -> bool:
        return bool(self.build.integer(_Build.USE_AUTO_SPMD))

    @property
    def auto_mesh(self) -> list[int]:
        return self.build.integers(_Build.AUTO_MESH)

    @functools.cached_property
    def argument_shapes(self) -> list[Message]:
        """The `ShapeProto` of each parameter, or none. Those that have a layout fix it."""
        return self.whole.messages(_ARGUMENT_LAYOUTS)

    @functools.cached_property
    def result_shapes(self) -> list[Message]:
        """Likewise, of the one result, which may be a tuple."""
        return [self.build.message(_Build.RESULT_LAYOUT)] if self.build.has(_Build.RESULT_LAYOUT) else []

    def with_shapes(self, arguments: Sequence[Message], results: Sequence[Message]) -> CompileOptions:
        build = self.build.replace(_Build.RESULT_LAYOUT, *results)
        return CompileOptions(self.whole.replace(_ARGUMENT_LAYOUTS, *arguments).replace(_BUILD, build), build)

    def resized(self, leaves: hlo_layouts.Leaves) -> CompileOptions:
        """With the shapes of the back end's program in place of the global ones."""
        if not self.argument_shapes and not self.result_shapes:
            return self
        try:
            arguments = self.argument_shapes and hlo_layouts.resized(self.argument_shapes, leaves.arguments)
            results = self.result_shapes and hlo_layouts.resized(self.result_shapes, leaves.results)
        except ShardpassError as error:
            raise ShardpassError(f"the layouts in the compile options are not the program's: {error.message}") from None
        return self.with_shapes(arguments, results)

    def for_load(self, form: Form) -> bytes:
        """For an executable that was compiled in this form. Its layouts are settled, so global shapes are dropped."""
        return (self if form == "wrapped" else self.with_shapes((), ())).for_form(form)

    def for_form(self, form: Form) -> bytes:
        """The options under which a back end runs a program in this form as it is."""
        choices = _Build.OPEN_ARGUMENTS, _Build.OPEN_RESULTS, _Build.USE_SHARDY, _Build.USE_SPMD, _Build.USE_AUTO_SPMD
        whole, build = self.whole, self.build.without(*choices)
        if form == "wrapped":
            build = build.add(_Build.USE_SPMD, True).add(_Build.USE_SHARDY, True)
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
