"""Sizes, meshes, specs and shapes as they are typed on a command line. Each parser raises ValueError."""

from __future__ import annotations

import json
import math
import re
from typing import TypeAlias

from shardpass.target.target import Link

MeshAxes: TypeAlias = tuple[tuple[str, int], ...]
ArgumentSpec: TypeAlias = tuple[
    int | str, tuple[tuple[str, ...], ...]
]  # an index or a pattern, and the axes of each dimension
Shapes: TypeAlias = tuple[tuple[int, ...] | None, ...]

_NUMBER = r"(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)\s*"
_SECONDS = {"": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


def parse_count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"expected a whole number, not '{text}'")
    return int(text)


def parse_counts(text: str) -> tuple[int, ...]:
    return tuple(parse_count(item.strip()) for item in text.split(","))


def parse_bytes(text: str) -> int:
    """`4096`, `1e9`, `30MB` (powers of 1000) or `16GiB` (powers of 1024)."""
    match = re.fullmatch(_NUMBER + r"(?:([kKMGT])(i?))?B?", text.strip())
    if match:
        scale: int = (1024 if match[3] else 1000) ** " KMGT".index((match[2] or " ").upper())
        if math.isfinite(size := float(match[1]) * scale):
            return round(size)
    raise ValueError(f"expected a number of bytes, such as 4096, 30MB or 16GiB, not '{text}'")


def parse_link(text: str) -> tuple[str, Link]:
    """`x=100GB/s,5us`: an axis, and its link. `x=100GB/s` and `x=,5us` leave a figure to the machine."""
    match = re.fullmatch(rf"([^=]+)=(?:([^,]+?)(?:/s)?)?(?:,\s*{_NUMBER}([mun]?s)?)?", text.strip())
    if not match or not (match[2] or match[3]):
        raise ValueError(f"expected AXIS=BANDWIDTH[,LATENCY], such as x=100GB/s,5us, not '{text}'")
    bandwidth = float(parse_bytes(match[2])) if match[2] else None
    latency = float(match[3]) * _SECONDS[match[4] or ""] if match[3] else None
    if bandwidth == 0 or not math.isfinite(latency or 0):
        raise ValueError(f"a link needs a bandwidth above 0 and a finite latency, unlike '{text}'")
    return match[1], Link(bandwidth, latency)


def parse_setting(text: str) -> tuple[str, str | int | float | bool]:
    """`count=8`: a value that reads as JSON has that type, and any other is text."""
    key, assigned, value = text.partition("=")
    if not key or not assigned:
        raise ValueError(f"expected KEY=VALUE, such as cpu_device_count=8, not '{text}'")
    try:
        typed = json.loads(value)
    except ValueError:
        return key, value
    return key, typed if isinstance(typed, str | int | float) else value


def parse_mesh(text: str) -> MeshAxes:
    """`x=2,y=4`, major axis first."""
    matches = [re.fullmatch(r"\s*([^\s=+]+)\s*=\s*(\d+)\s*", item) for item in text.split(",")]
    axes = tuple((match[1], int(match[2])) for match in matches if match)
    if len(axes) != len(matches):
        raise ValueError(f"expected axes and their sizes, such as x=2,y=4, not '{text}'")
    if len(dict(axes)) != len(axes) or "_" in dict(axes):
        raise ValueError(f"each axis needs a name of its own, other than _, unlike in '{text}'")
    return axes


def parse_spec(text: str) -> ArgumentSpec:
    """`0=x+y,_`: argument 0 has its first dimension split over x and then y, and its second whole.

    Anything but an index is a pattern over names.
    """
    match = re.fullmatch(r"(.+)=(.*)", "".join(text.split()))
    dims = [() if dim == "_" else tuple(dim.split("+")) for dim in match[2].split(",")] if match and match[2] else []
    if not match or any("" in axes for axes in dims):
        raise ValueError(f"expected an argument's index or name and each dimension's axes, as in 0=x+y,_ not '{text}'")
    index = re.fullmatch(r"(?:%?arg)?(\d+)", match[1])
    return int(index[1]) if index else match[1], tuple(dims)


def parse_specs(text: str) -> tuple[ArgumentSpec, ...]:
    """`0=x,_;1=_,y`."""
    return tuple(parse_spec(item) for item in text.split(";") if item.strip())


def parse_shapes(text: str) -> Shapes:
    """`8x16,_,4`: one shape an argument, where `_` keeps the argument as it is."""
    items = [item.strip() for item in text.split(",")]
    for item in items:
        if not re.fullmatch(r"_|\d+(x\d+)*", item):
            raise ValueError(f"expected a shape such as 8x16, or _ to keep an argument as it is, not '{item}'")
    return tuple(None if item == "_" else tuple(map(int, item.split("x"))) for item in items)
