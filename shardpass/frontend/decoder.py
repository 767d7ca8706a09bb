"""Finds the shardings in an attribute dictionary, whichever dialect states them, and fits them to tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from jaxlib.mlir import ir

from shardpass.errors import ShardpassError
from shardpass.graph.attrs import Attrs
from shardpass.graph.ops import FRONTEND, SHARDING_RULE
from shardpass.graph.types import Type
from shardpass.placement.devices import UNNAMED, Devices
from shardpass.placement.layout import Annotation, Axes
from shardpass.placement.notation import hlo, sdy
from shardpass.placement.notation.leaf import HloLeaf
from shardpass.placement.notation.scanner import about
from shardpass.placement.sharding import Mesh, Sharding

# Keys under which an attribute dictionary may state shardings. With `xla.sdy.` before it, each is a frontend key too.
OWN, INPUTS, OUTPUTS = "sharding", "in_shardings", "out_shardings"
_SPELLINGS = {OWN: ("sdy.sharding", "sharding", "out_sharding"), INPUTS: (INPUTS,), OUTPUTS: (OUTPUTS,)}
_HLO_ANNOTATIONS = ("mhlo.sharding", "mhlo.spmd_parameters_shardings", "mhlo.spmd_output_sharding")

# What gives a dialect away in MLIR's text. The strings that a trip through HLO leaves are foreign to both.
SHARDY_MARKS, XLA_MARKS = r"sdy\.", r"xla\.sdy\.|mhlo\.sharding|@Shard|@SPMD"

Stated = tuple[Sharding | HloLeaf, ...]
MakeDevices = Callable[[int, tuple[Sharding, ...], int], Devices]


def mentions(op: ir.Operation, *marks: str) -> bool:
    """A quick test that is true of every op with such annotations in it."""
    text = op.get_asm(large_elements_limit=0, use_local_scope=True, assume_verified=True)
    return any(re.search(pattern, str(text)) for pattern in marks)


def frontend(attrs: Attrs, key: str) -> str:
    """A Shardy attribute that a trip through HLO left as a string."""
    return attrs.nested(FRONTEND).string(f"xla.sdy.{key}") if FRONTEND in attrs else ""


def stripped(attrs: Attrs) -> Attrs:
    """The attributes without annotations. A sharding rule stays, under its plain name."""
    kept = {name: value for name, value in attrs.items if not name.startswith("sdy.") and name not in _HLO_ANNOTATIONS}
    if FRONTEND in kept and "xla.sdy." in attrs.text(FRONTEND):
        entries = kept.pop(FRONTEND)
        if rest := {entry.name: entry.attr for entry in entries if not entry.name.startswith("xla.sdy.")}:
            kept[FRONTEND] = ir.DictAttr.get(rest, context=entries.context)
    if "call_target_name" in kept:
        rule = attrs.text(SHARDING_RULE) or frontend(attrs, "sharding_rule") or frontend(attrs, "custom_sharding_rule")
        if rule:
            kept[SHARDING_RULE] = attrs.by_name.get(SHARDING_RULE) or rule
    return Attrs(kept)


class Decoder:
    """Knows a module's meshes. Built from all of its attribute dictionaries, it also settles the devices."""

    def __init__(
        self, meshes: Mapping[str, Mesh], every: Iterable[Attrs], size: int | None, replicas: int, devices: MakeDevices
    ) -> None:
        self._meshes = meshes
        self.closes_ports = True
        self._stated: dict[tuple[Attrs, str], Stated] = {}
        self._parsed_hlo: dict[ir.Attribute, Stated] = {}
        self._printed: dict[object, str] = {}  # many dictionaries share an attribute
        self._parsed_sdy: dict[str, tuple[Sharding, ...]] = {}
        self._fitted: dict[tuple[object, ...], list[Annotation | None]] = {}
        distinct: dict[int, Stated] = {}
        for attrs in filter(is_annotated, every):
            for key in (OWN,) if attrs.by_name.keys().isdisjoint((INPUTS, OUTPUTS, FRONTEND)) else _SPELLINGS:
                with suppress(ShardpassError):  # raised again, with a location, when its op is met
                    stated = self.stated(attrs, key)
                    distinct[id(stated)] = stated
        found = dict.fromkeys(entry for stated in distinct.values() for entry in stated)
        self.annotated = bool(found)
        self.has_groups = any(isinstance(entry, HloLeaf) and entry.group for entry in found)
        if size is None:
            size = max(map(_devices_needed, found), default=1)
            if not any(map(_fixes_count, found)):
                size = max([size, *(mesh.size for mesh in meshes.values())])
        shardings = []
        for entry in found:
            with suppress(ShardpassError):
                shardings.append(_resolve(entry, None, size))
        if not any(sharding.mesh.size > 1 for sharding in shardings):  # the meshes still name the axes
            shardings += [Sharding(mesh, ()) for mesh in meshes.values() if mesh.size == size]
        self.devices = devices(size, tuple(shardings), replicas)

    def stated(self, attrs: Attrs, key: str = OWN) -> Stated:
        """The shardings as they are written. Shardy's go first, as they say more than XLA's beside them."""
        if not is_annotated(attrs):
            return ()
        if (attrs, key) not in self._stated:
            self._stated[attrs, key] = self._parse_sdy(attrs, key) or (self._parse_hlo(attrs) if key == OWN else ())
        return self._stated[attrs, key]

    def _parse_hlo(self, attrs: Attrs) -> Stated:
        attribute = attrs.by_name.get("mhlo.sharding")
        if attribute is None:
            return ()
        if not isinstance(attribute, ir.StringAttr):
            raise ShardpassError(f'mhlo.sharding is a string, such as "{{replicated}}", but here it is {attribute}')
        if attribute not in self._parsed_hlo:
            self._parsed_hlo[attribute] = hlo.parse_leaves(attribute.value_bytes)
        return self._parsed_hlo[attribute]

    def _text(self, attribute: object) -> str:
        return self._printed.get(attribute) or self._printed.setdefault(attribute, str(attribute))

    def _parse_sdy(self, attrs: Attrs, key: str) -> Stated:
        for name in _SPELLINGS[key]:
            if name in attrs.by_name and (text := self._text(attrs.by_name[name])).startswith("#sdy."):
                break
        else:
            if not (text := frontend(attrs, key)):
                return ()
        if text not in self._parsed_sdy:
            self._parsed_sdy[text] = sdy.parse_attribute(text, tuple(self._meshes.items()))
        shardings = self._parsed_sdy[text]
        listed = attrs.text("manual_axes") or frontend(attrs, "manual_axes")
        if not listed:
            return shardings
        names = sdy.parse_manual_axes(listed)
        # A sharding on an empty mesh stands for one on the mesh of the others.
        beside = (sdy.parse_per_value(attrs.text(k), self._meshes) for k in (INPUTS, OUTPUTS) if k in attrs)
        meshes = [s.mesh for some in (shardings, *beside) for s in some] + list(self._meshes.values())
        common = next((mesh for mesh in meshes if mesh.axes and set(names) <= dict(mesh.axes).keys()), Mesh())
        shardings = tuple(s if s.mesh.axes or not names else replace(s, mesh=common) for s in shardings)
        return tuple(replace(s, manual=tuple(map(s.mesh.axis, names))) for s in shardings)

    def annotations(
        self, attrs: Attrs, types: Sequence[Type], key: str = OWN, is_port: bool = False
    ) -> list[Annotation | None]:
        """What the attributes ask of each of these values."""
        try:
            stated = self.stated(attrs, key)
        except ShardpassError as error:
            raise about(error, str(types[0]) if len(types) == 1 else "") from None
        memo = (id(stated), is_port, attrs.by_name.get("backend_config"), *types)  # `_stated` keeps every tuple alive
        if memo not in self._fitted:
            if len(stated) == 1:
                stated *= len(types)
            if stated and types and len(stated) != len(types):
                raise ShardpassError(f"there are {len(stated)} shardings for {len(types)} values; give one for each")
            fitted = [self._fit(entry, type, attrs, is_port or key != OWN) for entry, type in zip(stated, types)]
            self._fitted[memo] = fitted or [None] * len(types)
        return self._fitted[memo]

    def port_annotations(self, attrs: Attrs, types: Sequence[Type]) -> list[Annotation | None]:
        """A port that has both dialects' shardings keeps both promises: XLA's closes the dimensions."""
        found = self.annotations(attrs, types, is_port=True)
        for entry, type in zip(self.stated(attrs), types):
            if isinstance(entry, Sharding) and entry.mesh.size not in (1, self.devices.size):
                raise _wrong_count(entry, type, self.devices.size)
        if self.closes_ports and "mhlo.sharding" in attrs and not isinstance(self.stated(attrs)[0], HloLeaf):
            return [each and each._replace(open=(False,) * len(each.open)) for each in found]
        return found

    def _fit(self, entry: Sharding | HloLeaf, type: Type, attrs: Attrs, exact: bool) -> Annotation | None:
        """A value that is quantised per channel stays whole, unless callers or manual code rely on `exact` tiles."""
        sharding = _resolve(entry, type, self.devices.size)
        if type.opaque:
            if (exact or _is_dynamic(type)) and any(dim.tiles > 1 for dim in sharding.dims):
                raise ShardpassError(_why_unsplittable(type))
            return None
        annotation = self.devices.annotation(sharding, type.rank)
        if isinstance(entry, HloLeaf):
            loose = re.search(r"unspecified_dims=\[([\d, ]*)\]", attrs.string("backend_config"))
            dims = set(map(int, re.findall(r"\d+", loose[1]))) if loose else ()
            annotation = annotation._replace(open=tuple(o or d in dims for d, o in enumerate(annotation.open)))
        return annotation

    def device(self, attrs: Attrs) -> int | None:
        """The device that a maximal sharding names."""
        named = (_resolve(entry, None, self.devices.size).mesh.sole_device for entry in self.stated(attrs))
        return next((device for device in named if device is not None), None)

    def manual_axes(self, attrs: Attrs) -> Axes:
        for entry in (entry for key in _SPELLINGS for entry in self.stated(attrs, key)):
            sharding = _resolve(entry, None, self.devices.size)
            if sharding.manual:
                return self.devices.axes_of(sharding, sharding.manual)
        # A region without operands and results has no sharding to name its mesh.
        listed = attrs.text("manual_axes") or frontend(attrs, "manual_axes")
        names = set(sdy.parse_manual_axes(listed)) if listed else set()
        if not names:
            return ()
        grid = next((grid for grid in self.devices.grids if names <= dict(grid.mesh.axes).keys()), None)
        return tuple(axis for axis in grid.axes if axis.ref.name in names) if grid else self.devices.grids[0].axes

    def groups(self, attrs: Attrs) -> list[int | None]:
        """The `shard_as` or `shard_like` group of each value; the two kinds are numbered apart."""
        marks = (entry.group if isinstance(entry, HloLeaf) else None for entry in self.stated(attrs))
        return [mark and (mark[1] if mark[0] == "as" else -1 - mark[1]) for mark in marks]


def _devices_needed(entry: Sharding | HloLeaf) -> int:
    if isinstance(entry, HloLeaf):
        return entry.device_count or (entry.device or 0) + 1
    return max(entry.mesh.size, (entry.mesh.sole_device or 0) + 1)


def _fixes_count(entry: Sharding | HloLeaf) -> bool:
    return bool(entry.device_count if isinstance(entry, HloLeaf) else entry.mesh.axes)


def _resolve(entry: Sharding | HloLeaf, type: Type | None, devices: int) -> Sharding:
    """The sharding, checked against the device count and, if there is one, the tensor."""
    rank = None if type is None or type.opaque else type.rank
    if isinstance(entry, HloLeaf):
        return entry.sharding((entry.rank or 0) if rank is None else rank, devices, str(type or ""))
    if _devices_needed(entry) > devices or devices % entry.mesh.size:
        raise _wrong_count(entry, type, devices)
    if rank is not None:
        sdy.check_rank(entry, rank, str(type))
    return entry if entry.mesh.size in (1, devices) else replace(entry, mesh=_repeated(entry.mesh, devices))


def _repeated(mesh: Mesh, devices: int) -> Mesh:
    """Inside a program, where no caller relies on it, a mesh over some of the devices is repeated over the others."""
    ids = (base + device for base in range(0, devices, mesh.size) for device in mesh.device_ids)
    return Mesh(((f"{UNNAMED}copies", devices // mesh.size), *mesh.axes), tuple(ids))


def _wrong_count(sharding: Sharding, type: Type | None, devices: int) -> ShardpassError:
    return ShardpassError(
        f"sharding `{sdy.format(sharding, None)}`{f' of {type}' if type else ''} is for {_devices_needed(sharding)} "
        f"devices, but the program has {devices} (mhlo.num_partitions); the mesh must cover all devices"
    )


def _is_dynamic(type: Type) -> bool:
    return "?" in type.element or "*" in type.element


def _why_unsplittable(type: Type) -> str:
    if _is_dynamic(type):
        return f"{type} has dynamic dimensions, so it cannot be split; give static shapes with --argument-shapes"
    return f"a value of type {type} cannot be split; leave it replicated"


def with_frontend(attrs: Attrs, more: Attrs) -> Attrs:
    """The attributes, with those frontend attributes of `more` that they do not set themselves."""
    entries = {**more.nested(FRONTEND).by_name, **attrs.nested(FRONTEND).by_name}
    entries.pop("inlineable", None)  # it speaks of a call, not of the ops in it
    if not entries:
        return attrs
    return Attrs({**attrs.by_name, FRONTEND: ir.DictAttr.get(entries, context=next(iter(entries.values())).context)})


def is_annotated(attrs: Attrs) -> bool:
    """A quick test that is true of every dictionary with an annotation."""
    if is_annotated not in attrs.facts:
        attrs.facts[is_annotated] = any(n.startswith("sdy.") or "sharding" in n or n == FRONTEND for n in attrs.by_name)
    return bool(attrs.facts[is_annotated])
