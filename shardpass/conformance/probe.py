"""A small program that tests one thing, and the limits of a target that may avoid it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from shardpass.target.target import Target

# Keys of the table `[backend]`.
Limit: TypeAlias = dict[str, bool | str | Sequence[str] | Sequence[int]]
# Every kind of data has one right result. "bits" must arrive as they left. "terms" are as large as an exact sum allows.
Data: TypeAlias = Literal["bits", "terms", "factors", "small", "nans"]


class Fault(NamedTuple):
    """`data` has lines that show the arguments and the results."""

    message: str
    data: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Probe:
    """`source` is an annotated module, whose ports are closed and split evenly.

    `is_used` says whether programs for a target may hold what this tests. If not, it must still be right, by way of
    whatever stands in, unless it `is_own`: then the target only keeps shardpass from adding such code.
    """

    name: str
    source: str
    data: Data
    limits: Callable[[Target], list[Limit]]
    is_used: Callable[[Target], bool] = lambda target: True
    is_own: bool = False
    optimize: int = 0


def without(key: str, listed: Sequence[str] | Sequence[int], entry: object) -> Limit:
    left: list[str] = [each for each in listed if each != entry]  # type: ignore[misc]
    return {key: left}


def per_device(devices: int, given: str, made: str, body: str) -> str:
    """A module in which each device makes `%y` of `%x`. The two types, such as `4x3xf32`, are those of the tiles."""

    def port(tile: str) -> tuple[str, str]:
        rows, *others, element = tile.split("x", tile.split("complex")[0].count("x"))
        whole = "x".join([str(int(rows) * devices), *others, element])
        return f"tensor<{whole}>", '<@mesh, [{"device"}' + ", {}" * len(others) + "]>"

    (argument, entering), (result, leaving) = port(given), port(made)
    return f"""module attributes {{mhlo.num_partitions = {devices} : i32}} {{
  sdy.mesh @mesh = <["device"={devices}]>
  func.func @main(%whole: {argument} {{sdy.sharding = #sdy.sharding{entering}}})
      -> ({result} {{sdy.sharding = #sdy.sharding{leaving}}}) {{
    %result = sdy.manual_computation(%whole) in_shardings=[{entering}] out_shardings=[{leaving}]
        manual_axes={{"device"}} (%x: tensor<{given}>) {{
      {body}
      sdy.return %y : tensor<{made}>
    }} : ({argument}) -> {result}
    return %result : {result}
  }}
}}
"""
