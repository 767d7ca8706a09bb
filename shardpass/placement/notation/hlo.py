"""XLA's sharding strings, as in `mhlo.sharding`: device lists (V1), iotas (V2) and the named form."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import cast

from shardpass.errors import ShardpassError
from shardpass.placement.interning import remembered
from shardpass.placement.notation import proto
from shardpass.placement.notation.leaf import REDUCTION_METADATA, Group, HloLeaf, Kind, reduction_in
from shardpass.placement.notation.order import Iota
from shardpass.placement.notation.scanner import Scanner, format_axes, format_sets, quoting
from shardpass.placement.notation.tiling import TAILS, Tail, Tiling
from shardpass.placement.sharding import AxisRef, DimSharding, Mesh, Reduction, Sharding

__all__ = ["HloLeaf", "format", "format_named", "format_tuple", "join", "parse", "parse_leaves", "quote"]

# A serialised OpSharding is empty or has a control character among its first bytes: a tag, a length or an enum.
_SERIALISED = re.compile(rb"\Z|(?!\s*\{).{0,15}[\x00-\x08\x0e-\x1f]", re.DOTALL)
_METADATA_FIELD = re.compile(r'(\w+)\s*=\s*"((?:[^"\\]|\\.)*+)"|\}')
_KINDS = ("devices", "replicated", "maximal", "manual", "unreduced", "unknown")
_MODIFIERS = ("last_tile_dim_replicate", "last_tile_dims", "shard_as", "shard_like", "metadata")


def parse(data: str | bytes) -> HloLeaf | tuple[HloLeaf, ...]:
    """Read a sharding, or a tuple of them, from text or from a serialised OpSharding."""
    raw = data.encode(errors="replace") if isinstance(data, str) else data
    if _SERIALISED.match(raw):
        return proto.decode(raw)
    text = raw.decode(errors="replace")
    with quoting("sharding", text):
        scanner = Scanner(text, c_escapes=True)
        scanner.expect("{")
        result: HloLeaf | tuple[HloLeaf, ...]
        if scanner.take("}"):
            result = ()
        elif scanner.sees("{"):
            result = scanner.separated(lambda: _element(scanner, text))
            scanner.expect("}")
        else:
            result = replace(_leaf(scanner), text=text)
        scanner.end()
        return result


@remembered
def parse_leaves(data: str | bytes) -> tuple[HloLeaf, ...]:
    """The leaves of a tuple sharding, or the one sharding that is no tuple."""
    parsed = parse(data)
    return parsed if isinstance(parsed, tuple) else (parsed,)


def format(sharding: Sharding, *, list_devices: bool = False) -> str:
    """The canonical string: V2 where the order allows, unless `list_devices` asks for V1.

    It says where the data lies. Axis names, open dimensions, priorities and barred axes are left out.
    """
    if sharding.mesh.sole_device is not None:
        return f"{{maximal device={sharding.mesh.sole_device}}}"
    tiling = Tiling.of(sharding)
    named = f' metadata={{op_type="{REDUCTION_METADATA}" op_name="{sharding.reduction.upper()}"}}'
    metadata = named if sharding.unreduced and sharding.reduction != "sum" else ""
    if tiling.whole:
        return f"{{{tiling.whole}{metadata}}}"
    if not isinstance(tiling.order, Iota):
        order = _commas(tiling.order)
    else:
        order = _commas(tiling.order.ids()) if list_devices else f"<={_format_iota(tiling.order)}"
    if tiling.tails == ("replicated",):
        order += " last_tile_dim_replicate"
    elif tiling.tails:
        order += f" last_tile_dims={{{', '.join(tiling.tails)}}}"
    return f"{{devices=[{_commas(tiling.counts)}]{order}{metadata}}}"


format_port = remembered(format)  # for shardings that shardpass has made, which can be hashed


def format_tuple(shardings: Iterable[Sharding]) -> str:
    return join(map(format, shardings))


def join(elements: Iterable[str]) -> str:
    """The tuple of formatted `elements`."""
    return f"{{{', '.join(elements)}}}"


def format_named(sharding: Sharding) -> str:
    """The named form, which keeps everything but priorities."""
    mesh = sharding.mesh
    if mesh.sole_device is not None:
        return f"{{maximal_mesh[device_id={mesh.sole_device}]}}"
    parts = [f"mesh[{','.join(f'{quote(name)}={size}' for name, size in mesh.axes)}]"]
    if mesh.device_ids:
        parts.append(f"device_ids=({_commas(mesh.device_ids)})")
    parts.append(f"[{', '.join(format_axes(dim.axes, mesh, quote, open=dim.open) for dim in sharding.dims)}]")
    parts += format_sets(sharding, ("replicated", "unreduced", "manual"), quote)
    return f"{{{', '.join(parts)}}}"


def _commas(values: Iterable[int]) -> str:
    return ",".join(map(str, values))


def _format_iota(iota: Iota) -> str:
    shape, permutation = iota.spelling()
    return f"[{_commas(shape)}]" + (f"T({_commas(permutation)})" if len(shape) > 1 else "")


def quote(name: str) -> str:
    """A string literal that XLA and Python read alike."""
    return "'" + re.sub(r"['\\\x00-\x1f\x7f]", lambda found: f"\\{ord(found[0]):03o}", name) + "'"


def _element(scanner: Scanner, text: str) -> HloLeaf:
    start = scanner.offset
    scanner.expect("{")
    if scanner.sees("{"):
        raise ShardpassError("tuples do not nest; list all the leaves in one flat tuple")
    leaf = _leaf(scanner)
    return replace(leaf, text=text[start : scanner.offset].rstrip())


def _leaf(scanner: Scanner) -> HloLeaf:
    """A leaf after its opening brace, up to and with the closing one. Its parts may come in any order."""
    if scanner.sees("mesh", "maximal_mesh"):
        return _named(scanner)
    kind: Kind | None = None
    content: Tiling | Sharding | None = None
    tails: tuple[Tail, ...] | None = None
    group: Group | None = None
    reduction: Reduction = "sum"
    while not scanner.take("}"):
        if kind and not scanner.sees(*_KINDS, *_MODIFIERS, "device"):
            scanner.fail(f"`}}` or one of {', '.join(_MODIFIERS)}")
        word = scanner.choice(*_KINDS, *_MODIFIERS)
        if word in _KINDS:
            if kind:
                raise ShardpassError(f"it is both {kind} and {word}; a sharding has one kind")
            kind = "tiled" if word == "devices" else cast(Kind, word)
            if word == "devices":
                content = _grid(scanner)
            elif word == "maximal":
                scanner.expect("device", "=")
                content = Sharding(Mesh((), (scanner.integer(),)).checked(), ())
        elif word == "metadata":
            reduction = _metadata(scanner)
        elif word in ("shard_as", "shard_like"):
            group = ("as" if word == "shard_as" else "like", scanner.integer())
        elif tails is not None:
            raise ShardpassError("give `last_tile_dim_replicate` or `last_tile_dims={...}`, and only once")
        elif word == "last_tile_dims":
            scanner.expect("=")
            tails = scanner.bracketed("{}", lambda: cast(Tail, scanner.choice(*TAILS)))
        else:
            tails = ("replicated",)
    if kind is None:
        raise ShardpassError(f"it has no kind; give one of {', '.join(_KINDS)}")
    if isinstance(content, Tiling):
        content = replace(content, tails=tails or ()).checked()
    elif tails:
        raise ShardpassError(f"a {kind} sharding has no last tile dimensions; they go with `devices=[...]`")
    return HloLeaf(kind, content, group, reduction=reduction)


def _metadata(scanner: Scanner) -> Reduction:
    """Of one entry or a list of them, only the reduction that they name has a meaning."""
    scanner.expect("=")
    entries: list[dict[str, str]] = [{}]
    for key, value in _METADATA_FIELD.findall(scanner.braced()):
        if key:
            entries[-1][key] = value
        else:
            entries.append({})
    return reduction_in((entry.get("op_type", ""), entry.get("op_name", "")) for entry in entries)


def _grid(scanner: Scanner) -> Tiling:
    scanner.expect("=")
    counts = scanner.bracketed("[]", scanner.integer)
    if scanner.take("<="):
        return Tiling(counts, _iota(scanner))
    if not scanner.sees(*"-0123456789"):
        scanner.fail("the order of the devices, such as `<=[8]` or `0,1,2,3`,")
    return Tiling(counts, scanner.separated(scanner.integer))


def _iota(scanner: Scanner) -> Iota:
    shape = scanner.bracketed("[]", scanner.integer)
    return Iota.transposed(shape, scanner.bracketed("()", scanner.integer) if scanner.take("T") else range(len(shape)))


def _named_mesh(scanner: Scanner) -> tuple[Mesh, bool]:
    """The mesh, and whether a comma has been passed after it."""
    if scanner.choice("mesh", "maximal_mesh") == "maximal_mesh":
        scanner.expect("[", "device_id", "=")
        mesh = Mesh((), (scanner.integer(),))
        scanner.expect("]")
        return mesh, scanner.take(",")
    axes, more = scanner.mesh_axes(), scanner.take(",")
    if not (more and scanner.take("device_ids")):
        return Mesh(axes), more
    scanner.expect("=", "(")
    ids = _iota(scanner).ids() if scanner.sees("[") else scanner.separated(scanner.integer)
    scanner.expect(")")
    return Mesh(axes, ids), scanner.take(",")


def _named(scanner: Scanner) -> HloLeaf:
    mesh, more = _named_mesh(scanner)
    mesh = mesh.checked()
    dims: tuple[DimSharding, ...] = ()
    if more and scanner.sees("["):
        dims, more = scanner.dims(mesh), scanner.take(",")
    if any(dim.priority is not None for dim in dims):
        raise ShardpassError("the named form has no priorities; Shardy's attributes do")
    sets: dict[str, tuple[AxisRef, ...]] = {}
    reduction: Reduction = "sum"
    everything = tuple(AxisRef(name, size) for name, size in mesh.axes)
    while more:
        key = scanner.choice(*TAILS, "metadata")
        if key in sets:
            raise ShardpassError(f"`{key}` is given twice")
        if key == "metadata":
            named = _metadata(scanner)
            reduction = named if reduction == "sum" else reduction
        elif not scanner.take("="):
            sets[key] = () if key == "replicated" else everything
        elif key == "unreduced" and not scanner.sees("{"):
            reduction = scanner.reduction()
            sets[key] = scanner.axes(mesh) if scanner.sees("{") else everything
        else:
            sets[key] = scanner.axes(mesh)
        more = scanner.take(",")
    scanner.expect("}")
    return HloLeaf.over_mesh(Sharding(mesh, dims, reduction=reduction, **sets).checked())
