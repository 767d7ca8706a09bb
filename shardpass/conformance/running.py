"""Runs a probe on the back end and on StableHLO's reference interpreter. Only for the child process."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from jaxlib.mlir import ir

from shardpass.api import partition
from shardpass.conformance.probe import Data, Fault
from shardpass.errors import ShardpassError
from shardpass.mlir.source import read
from shardpass.verification import runtime
from shardpass.verification.back_ends import BackEnd, Plugin
from shardpass.verification.clients import ClientError, device_count
from shardpass.verification.modules import Subject
from shardpass.verification.samples import Array, DType, Round, Sampler, finfo, is_inexact, widen

_SAMPLER = Sampler([0], Round(), [])  # the ports have no padding, so it draws nothing that is read


def count_devices(plugin: Plugin, *, announce: Callable[[str], None]) -> int:
    try:
        return device_count(plugin)
    except ClientError as error:
        raise ShardpassError(f"the plugin does not start: {_first_line(error)}") from None


def run(source: str, data: Data, local: str, backend: BackEnd, *, announce: Callable[[str], None]) -> Fault | None:
    """`local` is the per-device module, which runs exactly as it is."""
    whole, values, given, expected = _reference(source, data)
    module = Subject(read(local), as_emitted=True)
    try:
        announce("compiling")
        with module.module.context, ir.Location.unknown():
            if not module.has_manual_code:
                program = runtime.as_written([module], whole, 1, backend)
            elif isinstance(backend, Plugin):
                program = runtime.wrapped_on(backend, module, whole, whole.partitions)
            else:
                program = runtime.through_xla(module, whole, 1, whole.partitions)
        announce("running")
        ((got,),) = program.run([values], _SAMPLER)
    except (ClientError, ShardpassError) as error:
        return Fault(_first_line(error))
    for device, (own, right) in enumerate(zip(got, expected)):
        if own.dtype != right.dtype:
            return Fault(f"the result has the type {own.dtype}, expected {right.dtype}")
        if len(wrong := np.argwhere(~_agree(own, right, data))):
            place = tuple(wrong[0].tolist())
            lines = [
                f"argument {number} on device {holder}: {_spelled(tile)}"
                for number, tiles in enumerate(given)
                for holder, tile in enumerate(tiles)
            ]
            lines += [
                f"{title} on device {device}: {_spelled(each)}" for title, each in (("expected", right), ("got", own))
            ]
            message = f"on device {device}, element {list(place)} is {own[place]}, expected {right[place]}"
            return Fault(message, tuple(lines))
    return None


@functools.cache
def _reference(source: str, data: Data) -> tuple[Subject, list[Array], list[list[Array]], list[Array]]:
    """The source, its arguments, their tiles, and each device's result."""
    whole, random = Subject(read(source)), np.random.default_rng(0)
    values = [_draw(random, data, port.shape, port.dtype, whole.partitions) for port in whole.arguments if port.dtype]
    local = Subject(partition(source, form="external", optimize=0).module)
    with local.module.context, ir.Location.unknown():
        program = runtime.as_written([local], whole, 1, "interpreter")
    with np.errstate(all="ignore"):
        ((results,),) = program.run([values], _SAMPLER)
    return whole, values, [each.cut(value, _SAMPLER) for each, value in zip(program.arguments, values)], results


def _draw(random: np.random.Generator, data: Data, shape: tuple[int, ...], dtype: DType, devices: int) -> Array:
    if dtype.kind == "c":
        parts = [_draw(random, data, shape, finfo(dtype).dtype, devices) for _ in range(2)]
        return np.stack(parts, -1).view(dtype).reshape(shape)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 1 / devices)
    if data == "factors":
        return np.asarray(random.choice([-1, 1, 1, 2], shape), dtype)
    if data in ("small", "nans"):
        values = random.integers(-2, 3, shape).astype(dtype)
        if data == "nans":  # along a diagonal, so that each device has its turn
            for step in range(devices):
                values[step * shape[0] // devices + step % 2, step * shape[1] // devices] = np.nan
        return values
    if data == "terms" and is_inexact(dtype):
        bound = 2 ** (int(finfo(dtype).nmant) + 1) // devices
        return random.integers(-bound, bound + 1, shape).astype(dtype)
    values = random.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype).reshape(shape)
    if is_inexact(dtype):
        values.flat[:3] = np.array([-0.0, np.nan, float(finfo(dtype).max)]).astype(dtype)
    return values


def _agree(got: Array, expected: Array, data: Data) -> Array:
    """A sum may give either zero."""
    if got.dtype.kind == "c":
        return np.asarray(_agree(got.real, expected.real, data) & _agree(got.imag, expected.imag, data))
    if not is_inexact(got.dtype):
        return np.asarray(got == expected)
    with np.errstate(all="ignore"):
        got, expected = widen(got), widen(expected)
    same = (got == expected) & ((np.signbit(got) == np.signbit(expected)) | (data != "bits"))
    return np.asarray(same | (np.isnan(got) & np.isnan(expected)))


def _spelled(tile: Array) -> str:
    return str(tile.tolist())


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
