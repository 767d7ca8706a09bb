"""Compiles modules for CPU devices of our own, and runs them on whole tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from jaxlib.mlir import ir

from shardpass.errors import ShardpassError
from shardpass.external import interpreter, iree
from shardpass.frontend.ports import stated_shardings
from shardpass.placement.notation import hlo
from shardpass.transforms.legalize.external_form import call_outside
from shardpass.verification.back_ends import BackEnd, Plugin
from shardpass.verification.clients import Executable, load_lapack
from shardpass.verification.decompositions import SYNCHRONOUS
from shardpass.verification.modules import Leaf, Subject
from shardpass.verification.placement import Placement
from shardpass.verification.samples import Array, Sampler
from shardpass.verification.workarounds import hide_pending_sums, pending_ports, port_shardings, shield_reference

AnyExecutable = Executable | interpreter.Executable | iree.Executable
MAX_DEVICES = 256
"""Each device is a thread."""


@dataclass(frozen=True, slots=True)
class Runnable:
    """An executable, and where the tensors of its signature lie on the devices of one replica."""

    executable: AnyExecutable
    partitions: int
    arguments: list[Placement]
    results: list[Placement]
    takes_id: bool = False

    def run(self, values: Sequence[Sequence[Array]], sampler: Sampler) -> list[list[list[Array]]]:
        """From `values[replica][argument]` to `buffers[replica][result][device]`."""
        ids = [np.array(device, np.int32) for device in range(len(values) * self.partitions)]
        outputs = self.executable.run(
            [
                [buffer for replica in values for buffer in placement.cut(replica[i], sampler)]
                for i, placement in enumerate(self.arguments)
            ]
            + [ids] * self.takes_id
        )
        for i, (placement, buffers) in enumerate(zip(self.results, outputs)):
            if buffers[0].shape != placement.local_shape:
                raise ShardpassError(f"XLA returns result {i} in shards that do not fit the sharding that it reports")
        step = self.partitions
        return [[buffers[i * step : (i + 1) * step] for buffers in outputs] for i in range(len(values))]


def tensors(ports: Sequence[Leaf]) -> list[Leaf]:
    return [port for port in ports if port.dtype is not None]


def on_one_device(source: Subject, replicas: int, backend: BackEnd) -> Runnable:
    source.strip_annotations()
    arguments, results = (
        [Placement.of(None, port.shape, 1) for port in tensors(ports)] for ports in (source.arguments, source.results)
    )
    if backend != "xla":
        return Runnable(elsewhere([source], backend), 1, arguments, results)
    shield_reference(source.module)
    source.rewrite(SYNCHRONOUS)
    return Runnable(_compile(source, replicas, 1, partition=False), 1, arguments, results)


def through_xla(module: Subject, source: Subject, replicas: int, partitions: int) -> Runnable:
    """Lets XLA partition `module`, which has global types, and say how it has laid out the signature."""
    if module is source:
        shield_reference(module.module)
    pending = ({}, {}) if module is source else pending_ports(module.module, module.entry)
    if any(pending):
        module.change("unreduced shardings hidden from XLA", lambda whole: hide_pending_sums(whole, module.entry))
    _start_as_the_source_does(module, source)
    executable = _compile(module, replicas, partitions, partition=True)
    arguments, results = (
        [
            _place(own.get(port.number, leaf), port, partitions)
            for port, leaf in zip_longest(tensors(ports), _leaves(reported))
        ]
        for ports, reported, own in zip((source.arguments, source.results), executable.shardings(), pending)
    )
    return Runnable(executable, partitions, arguments, results)


def wrapped_on(plugin: Plugin, module: Subject, source: Subject, partitions: int) -> Runnable:
    """A plugin need not report shardings, so the signature is taken to lie as the module says."""
    arguments, results = (
        [_place(stated.get(port.number), port, partitions) for port in tensors(ports)]
        for ports, stated in zip((source.arguments, source.results), port_shardings(module.module, module.entry))
    )
    return Runnable(elsewhere([module], plugin), partitions, arguments, results)


def as_written(modules: Sequence[Subject], source: Subject, replicas: int, backend: BackEnd) -> Runnable:
    """A per-device module, or one for each device, once its signature is seen to fit `source`."""
    module = modules[0]
    own_replicas, own_partitions = module.replicas, module.partitions
    partitions, rest = divmod(own_replicas * own_partitions, replicas)
    if rest:
        raise ShardpassError(f"its {own_replicas * own_partitions} devices do not make {replicas} equal replicas")

    def placements(side: int, local_ports: list[Leaf], global_ports: list[Leaf]) -> list[Placement]:
        leaves: Sequence[hlo.HloLeaf | None] = [None] * len(global_ports)
        if partitions > 1:
            leaves = stated_shardings(module.module, module.entry, side, len(global_ports) + (module.takes_id > side))
        placed = []
        for leaf, local, port in zip(leaves, local_ports, global_ports):
            if port.dtype is not None:
                placed.append(_place(leaf, port, partitions))
                if local.shape != placed[-1].local_shape:
                    raise ShardpassError(
                        f"{port.label} has shape {list(local.shape)}, but its sharding cuts {list(port.shape)} "
                        f"into shards of {list(placed[-1].local_shape)}"
                    )
        return placed

    arguments = placements(0, module.arguments, source.arguments)
    results = placements(1, module.results, source.results)
    if backend != "xla":
        return Runnable(elsewhere(modules, backend), partitions, arguments, results, module.takes_id)
    _start_as_the_source_does(module, source)
    executable = _compile(module, own_replicas, own_partitions, partition=False, donating=True)
    return Runnable(executable, partitions, arguments, results, module.takes_id)


def _start_as_the_source_does(module: Subject, source: Subject) -> None:
    """XLA must take the asynchronous ops that the partitioner makes. It need not take those that it was given."""
    if not source.kinds.isdisjoint(SYNCHRONOUS.kinds):
        module.rewrite(SYNCHRONOUS)


def elsewhere(subjects: Sequence[Subject], backend: BackEnd) -> AnyExecutable:
    """On a back end other than the built-in XLA."""
    if isinstance(backend, Plugin):
        (subject,) = subjects
        with subject.module.context, ir.Location.unknown():
            module, counts = subject.finish(for_xla=False), (subject.replicas, subject.partitions)
            return Executable(module, *counts, partition=subject.has_manual_code, plugin=backend)
    for subject in subjects:
        with subject.module.context, ir.Location.unknown():
            call_outside(subject.finish(for_xla=False))
    kind = iree.Executable if backend == "iree" else interpreter.Executable
    return kind(*(subject.module for subject in subjects))


def _leaves(shardings: Sequence[bytes]) -> list[hlo.HloLeaf | None]:
    return [leaf for data in shardings for leaf in hlo.parse_leaves(data)]


def _place(leaf: hlo.HloLeaf | None, port: Leaf, partitions: int) -> Placement:
    sharding = leaf.sharding(len(port.shape), partitions, port.label) if leaf else None
    return Placement.of(sharding, port.shape, partitions)


def _compile(
    subject: Subject, replicas: int, partitions: int, *, partition: bool, donating: bool = False
) -> Executable:
    if any(kind.startswith("@lapack_") for kind in subject.kinds):
        load_lapack()
    return Executable(subject.finish(donating=donating), replicas, partitions, partition=partition)
