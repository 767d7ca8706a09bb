"""Runs one op on every device at once, and tells how long it takes.

Every process gets the same times, those of the slowest, so all choose the same programs to run next.
"""

# mypy: allow-untyped-calls
# JAX leaves its collectives and barriers without annotations.

from __future__ import annotations

import collections
import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils

from shardpass.errors import ShardpassError

ELEMENTS = {
    "f32": jnp.float32,
    "f32_highest": jnp.float32,
    "bf16": jnp.bfloat16,
    "f16": jnp.float16,
    "f8": jnp.float8_e4m3fn,
    "i8": jnp.int8,
}
_ROUNDS = 3  # of which the median counts, after two calls that warm up
_CALLS_WORTH = 8  # an op is repeated until the program lasts so many times as long as an empty one,
_MOST_REPEATS = 16  # or so often, since each repeat is compiled
_MOST_PRODUCTS = 64  # beside one collective, for the same reason
_AXES = ("outer", "group", "inner")

Op = Callable[..., jax.Array]


class Unsupported(Exception):
    """The back end cannot compile or run the op."""


class Bench:
    """Times are in seconds, without the cost of calling a program.

    A round calls a program again until it has lasted `least_round`. In a shorter one, a device may run at its boost
    clock, or have to itself a core that it otherwise shares.
    """

    def __init__(self, devices: Sequence[jax.Device], least_round: float) -> None:
        self._least_round = least_round
        if not devices:
            raise ShardpassError("there are no devices to measure")
        hosts = collections.Counter(device.process_index for device in devices)
        if len(hosts) != jax.process_count() or len(set(hosts.values())) > 1:
            raise ShardpassError("to be measured, every process must have the same number of the devices")
        self._devices = np.array(sorted(devices, key=lambda device: device.process_index))
        self._own = next(device for device in devices if device.process_index == jax.process_index())
        self.kind = str(devices[0].device_kind)
        self.devices, self.host_devices = len(devices), len(devices) // len(hosts)

    def memory(self) -> tuple[int, str]:
        """The bytes of one device, and where that figure is from."""
        if limit := (self._own.memory_stats() or {}).get("bytes_limit"):
            source = "what the back end lets a program have"
        else:
            limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // self.host_devices
            source = "the back end does not say, so this is a share of the host's memory"
        return int(self._of_all([limit]).min()), source

    @functools.cached_property
    def launch(self) -> float:
        """Of the least kernel: the one that makes a repeat wait for the last."""
        seconds = self._seconds(_repeated(lambda x: x[:1], _MOST_REPEATS), [self._ones((8,))])
        return max(seconds - self._call, 0.0) / _MOST_REPEATS

    def sweep(self, operand_bytes: int) -> float:
        """Of an elementwise kernel that reads two such operands and writes a third."""
        return self._each(lax.add, [self._ones((operand_bytes // 4,)) for _ in range(2)])

    def stencil(self, steps: int, side: int) -> float:
        """Of a chain of so many steps on a cylinder, each of which reads the one before at five offsets."""

        def step(u: jax.Array, _: int) -> jax.Array:
            middle = u[1:-1]
            return middle + u[2:] + u[:-2] + jnp.roll(middle, 1, 1) + jnp.roll(middle, -1, 1)

        return self._each(lambda u: functools.reduce(step, range(steps), u), [self._noise((side, side))])

    def product(self, element: str, side: int) -> float:
        precision = lax.Precision.HIGHEST if element == "f32_highest" else None
        result = {"i8": jnp.int32, "f8": jnp.bfloat16}.get(element)
        multiply = functools.partial(jnp.matmul, precision=precision, preferred_element_type=result)
        return self._each(multiply, [self._noise((side, side), ELEMENTS[element]) for _ in range(2)])

    def program(self, function: Callable[..., Any], shapes: Sequence[tuple[int, int]]) -> float:
        """Of a whole program on `f32` matrices, which each device runs by itself."""
        return self._net(function, list(map(self._noise, shapes)))

    def collective(self, kind: str, members: int, stride: int, operand_bytes: int) -> float:
        """In all groups of so many devices, `stride` apart, at once."""
        mesh = self._mesh(members, stride)
        return self._each(_collective(kind, members), [self._ones((operand_bytes // 4,), mesh)])

    def hidden_share(self, kind: str, operand_bytes: int, side: int) -> float:
        """How much of a collective's time is saved if products that last as long, and do not need it, run too."""
        mesh = self._mesh(self.devices, 1)
        exchange, message = _collective(kind, self.devices), self._ones((operand_bytes // 4,), mesh)
        matrix = self._spread(np.full((side, side), 1 / side, np.float32), mesh)
        exchanging = self._net(exchange, [message])
        count = min(_MOST_PRODUCTS, 1 + int(exchanging / self._net(lambda x: x @ x, [matrix])))

        def multiply(x: jax.Array) -> jax.Array:
            return functools.reduce(jnp.matmul, [x] * (count + 1))

        multiplying = self._net(multiply, [matrix])
        both = self._net(lambda x, y: (exchange(x), multiply(y)), [message, matrix])
        return (exchanging + multiplying - both) / min(exchanging, multiplying)

    @functools.cached_property
    def _call(self) -> float:
        return self._seconds(lax.neg, [self._ones((8,))])

    def _each(self, op: Op, operands: Sequence[jax.Array]) -> float:
        once = self._net(op, operands)
        repeats = min(_MOST_REPEATS, int(_CALLS_WORTH * self._call / once))
        if repeats < 2:
            return once
        each = self._net(_repeated(op, repeats), operands) / repeats
        return max(each - self.launch, each / 2)  # the op itself is no less than the least kernel

    def _net(self, function: Callable[..., Any], operands: Sequence[jax.Array]) -> float:
        seconds = self._seconds(function, operands)
        return max(seconds - self._call, seconds / _MOST_REPEATS)  # below that, the difference is noise

    def _seconds(self, function: Callable[..., Any], operands: Sequence[jax.Array]) -> float:
        mesh, everywhere = operands[0].sharding.mesh, jax.P(_AXES)  # type: ignore[attr-defined]
        program = jax.jit(
            jax.shard_map(function, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False)
        )
        try:
            jax.block_until_ready(program(*operands))
        except (jax.errors.JaxRuntimeError, NotImplementedError) as failure:
            raise Unsupported(str(failure)) from failure

        def timed(calls: int) -> float:
            self._of_all([0])  # the processes start together
            start = time.perf_counter()
            for _ in range(calls):
                jax.block_until_ready(program(*operands))
            return (time.perf_counter() - start) / calls

        calls = math.ceil(self._least_round / self._of_all([timed(1)]).min())
        rounds = [timed(calls) for _ in range(_ROUNDS)]
        return float(np.median(self._of_all(rounds).max(axis=0)))

    def _of_all(self, figures: Sequence[float]) -> np.ndarray:
        """A row for each process."""
        return np.reshape(multihost_utils.process_allgather(np.array(figures, np.float32)), (-1, len(figures)))

    def _mesh(self, members: int = 1, stride: int = 1) -> jax.sharding.Mesh:
        return jax.sharding.Mesh(self._devices.reshape(-1, members, stride), _AXES)

    def _ones(self, shape: tuple[int, ...], mesh: jax.sharding.Mesh | None = None) -> jax.Array:
        return self._spread(np.ones(shape, np.float32), mesh or self._mesh())

    def _noise(self, shape: tuple[int, int], dtype: Any = jnp.float32) -> jax.Array:
        """Products of constants draw less power, and so run faster than real ones."""
        rows = np.random.default_rng(0).uniform(-2, 2, (min(shape[0], 64), shape[1])).astype(dtype)
        return self._spread(np.tile(rows, (shape[0] // len(rows), 1)), self._mesh())

    def _spread(self, tile: np.ndarray, mesh: jax.sharding.Mesh) -> jax.Array:
        shape = (self.devices * tile.shape[0], *tile.shape[1:])
        return jax.make_array_from_callback(shape, jax.NamedSharding(mesh, jax.P(_AXES)), lambda _: tile)


def _repeated(op: Op, repeats: int) -> Callable[..., list[jax.Array]]:
    """Each repeat reads an element of the last one's result, so a compiler can neither merge nor overlap them."""

    def program(first: jax.Array, *others: jax.Array) -> list[jax.Array]:
        results = []
        for _ in range(repeats):
            first, result = lax.optimization_barrier((first, op(first, *others)))
            corner = result[(slice(1),) * result.ndim].astype(first.dtype)
            first = lax.optimization_barrier(lax.dynamic_update_slice(first, corner, (1,) * first.ndim))
            results.append(result)
        return [*results, first]

    return program


def _collective(kind: str, members: int) -> Op:
    ring = [(member, (member + 1) % members) for member in range(members)]
    ops: dict[str, Op] = {
        "all_gather": lambda x: lax.all_gather(x, "group", tiled=True),
        "all_reduce": lambda x: lax.psum(x, "group"),
        "reduce_scatter": lambda x: lax.psum_scatter(x, "group", tiled=True),
        "all_to_all": lambda x: lax.all_to_all(x, "group", 0, 0, tiled=True),
        "collective_permute": lambda x: lax.ppermute(x, "group", ring),
        "collective_broadcast": lambda x: lax.pbroadcast(x, ("group",), 0),
    }
    return ops[kind]
