"""Probes of one collective each: in groups of each shape, of each type, and with each reduction."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from shardpass.conformance.probe import Data, Limit, Probe, per_device, without
from shardpass.graph.exchange import Exchange, Rows, as_rows
from shardpass.graph.types import Type
from shardpass.target.capabilities import CARRIED_TYPES, COLLECTIVES, EXTREMA, REDUCING, REDUCTIONS
from shardpass.target.target import Target

_PERMUTE = "collective_permute"
_UNNAMED = "xor"  # a reduction that no target can name, and so stands for any body
_COLUMNS = 3  # of a tile; an odd number, so that no size is a multiple of a vector's


def group_probes(devices: int) -> list[Probe]:
    def wirings(size: int) -> Callable[[Target], list[Limit]]:
        def limits(target: Target) -> list[Limit]:
            wiring = target.capabilities.wiring
            meshes = [list(wiring.mesh)] if wiring.mesh else [[devices // n, n] for n in _sizes(devices)]
            whole_axes: list[Limit] = [{"mesh": mesh, "whole_axis_collectives": True} for mesh in meshes]
            return [without("group_sizes", wiring.group_sizes or _sizes(devices), size), *whole_axes]

        return limits

    probes = [
        _probe(f"{kind}/{shape}", devices, _exchange(kind, rows), "f32", wirings(len(rows[0])))
        for kind in COLLECTIVES
        for shape, rows in _group_shapes(devices).items()
        if kind != _PERMUTE
    ]
    return probes + [
        _probe(f"{_PERMUTE}/{shape}", devices, Exchange(_PERMUTE, pairs), "f32", lambda target: [])
        for shape, pairs in _pairings(devices).items()
    ]


def value_probes(devices: int, target: Target) -> list[Probe]:
    """In groups that the target has. Without a type or a reduction, the others stand in for it."""
    has = target.capabilities
    shapes = _group_shapes(devices).values()
    rows = next((each for each in shapes if has.wiring.joins(each, devices)), as_rows([range(devices)]))
    return list(_value_probes(devices, rows))


def _value_probes(devices: int, rows: Rows) -> Iterator[Probe]:
    def limits(element: str, reduction: str | None) -> Callable[[Target], list[Limit]]:
        def of(target: Target) -> list[Limit]:
            has = target.capabilities
            types = without("collective_types", has.collective_types or CARRIED_TYPES, element)
            named = REDUCTIONS if has.reductions is None else has.reductions
            return [types] if reduction is None else [without("reductions", named, reduction), types]

        return of

    for kind in COLLECTIVES:
        exchange = Exchange(kind, _pairings(devices)["ring"]) if kind == _PERMUTE else _exchange(kind, rows)
        for element in CARRIED_TYPES:
            yield _probe(f"{kind}/{element}", devices, exchange, element, limits(element, exchange.reduction))
    for kind in REDUCING:
        for reduction in (*REDUCTIONS[1:], _UNNAMED):
            for element in ("i32", "f32") if reduction in ("multiply", *EXTREMA) else ("i32",):
                exchange = _exchange(kind, rows, reduction)
                yield _probe(f"{kind}/{reduction}-{element}", devices, exchange, element, limits(element, reduction))
        for reduction in EXTREMA:
            source = _module(devices, _exchange(kind, rows, reduction), "f32")
            yield Probe(
                f"{kind}/{reduction}-nan",
                source,
                "nans",
                lambda target: [{"extrema_keep_nan": False}],
                lambda target: target.extrema_keep_nan,
                is_own=True,
            )


def _sizes(devices: int) -> list[int]:
    return [size for size in range(devices, 1, -1) if devices % size == 0]


def _group_shapes(devices: int) -> dict[str, Rows]:
    ids, shapes = np.arange(devices), dict[Rows, str]()
    for size in _sizes(devices):
        shapes.setdefault(as_rows(ids.reshape(-1, size).tolist()), "all" if size == devices else f"runs-of-{size}")
        shapes.setdefault(as_rows(ids.reshape(size, -1).T.tolist()), f"{size}-at-stride-{devices // size}")
    for rows, name in list(shapes.items()):
        shapes.setdefault(as_rows(row[::-1] for row in rows), f"{name}-reversed")
    shifted = np.roll(ids, -1).reshape(-1, _sizes(devices)[-1])
    shapes.setdefault(as_rows(map(sorted, shifted.tolist())), "along-no-axis")
    return {name: rows for rows, name in shapes.items()}


def _pairings(devices: int) -> dict[str, Rows]:
    """A device that receives nothing gets zeros."""
    return {
        "ring": as_rows((each, (each + 1) % devices) for each in range(devices)),
        "line": as_rows((each, each - 1) for each in range(1, devices)),
        "mirror": as_rows((each, devices - 1 - each) for each in range(devices)),
        "to-itself": as_rows([(0, 0), (1, devices - 1)]),
    }


def _exchange(kind: str, rows: Rows, reduction: str = "add") -> Exchange:
    cut = 0 if kind in ("reduce_scatter", "all_to_all") else None
    joined = 1 if kind in ("all_gather", "all_to_all") else None
    return Exchange(kind, rows, cut, joined, reduction if kind in REDUCING else None)


def _probe(name: str, devices: int, exchange: Exchange, element: str, own: Callable[[Target], list[Limit]]) -> Probe:
    kind, type = exchange.kind, Type((), element)
    reduction = "" if exchange.reduction == _UNNAMED else exchange.reduction

    def is_used(target: Target) -> bool:
        has = target.capabilities
        is_joined = kind == _PERMUTE or has.wiring.joins(exchange.groups, devices)
        return kind in has.collectives and is_joined and has.carrier(type, reduction) is type

    def limits(target: Target) -> list[Limit]:
        return [*own(target), without("collectives", target.capabilities.collectives, kind)]

    data: Data = "bits" if reduction is None else "factors" if reduction == "multiply" else "terms"
    return Probe(name, _module(devices, exchange, element), data, limits, is_used)


def _module(devices: int, exchange: Exchange, element: str) -> str:
    members, shape = len(exchange.groups[0]), [devices, _COLUMNS]
    if exchange.split_dimension is not None:
        shape[0] //= members
    if exchange.concat_dimension is not None:
        shape[1] *= members
    given, made, scalar = f"{devices}x{_COLUMNS}x{element}", f"{shape[0]}x{shape[1]}x{element}", f"tensor<{element}>"
    attrs = exchange.attrs(1, devices)
    assert attrs is not None
    stated = ", ".join(f"{key} = {attrs.text(key)}" for key in attrs.by_name)
    body = f"""({{
        ^bb0(%a: {scalar}, %b: {scalar}):
          %c = stablehlo.{exchange.reduction} %a, %b : {scalar}
          stablehlo.return %c : {scalar}
      }})""" * bool(exchange.reduction)
    op = f'%y = "stablehlo.{exchange.kind}"(%x) {body} {{{stated}}} : (tensor<{given}>) -> tensor<{made}>'
    return per_device(devices, given, made, op)
