"""Shardy's attributes, as `str(attribute)` prints them. The `#sdy...` prefix may be left out when reading."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from shardpass.errors import ShardpassError
from shardpass.placement.interning import remembered
from shardpass.placement.notation.scanner import Scanner, format_axes, format_sets, quoting
from shardpass.placement.sharding import AxisRef, DimSharding, Mesh, Reduction, Sharding

_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')
_BARE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_$.]*")


@remembered
def parse_mesh(text: str) -> Mesh:
    """`#sdy.mesh<["x"=2, "y"=4], device_ids=[...]>`"""
    with quoting("mesh", text):
        scanner = Scanner(text)
        mesh = _mesh(scanner)
        scanner.end()
        return mesh


def parse_meshes(text: str) -> dict[str, Mesh]:
    """`{name = #sdy.mesh<...>, ...}`"""
    scanner = Scanner(text)

    def entry() -> tuple[str, Mesh]:
        name = scanner.name()
        scanner.expect("=")
        return name, _mesh(scanner)

    with quoting("dictionary of meshes", text):
        meshes = dict(scanner.bracketed("{}", entry))
        scanner.end()
        return meshes


def parse(text: str, meshes: Mapping[str, Mesh]) -> Sharding:
    """`#sdy.sharding<@mesh, [{"x"}, {?}]>`. On a maximal mesh there are no dims, whatever the tensor's rank."""
    with quoting("sharding", text):
        scanner = Scanner(text)
        scanner.take("#sdy.sharding")
        sharding = _sharding(scanner, meshes)
        scanner.end()
        return sharding


def parse_per_value(text: str, meshes: Mapping[str, Mesh]) -> tuple[Sharding, ...]:
    """`#sdy.sharding_per_value<[<@mesh, [...]>, ...]>`"""
    with quoting("sharding", text):
        scanner = Scanner(text)
        scanner.take("#sdy.sharding_per_value")
        scanner.expect("<")
        shardings = scanner.bracketed("[]", lambda: _sharding(scanner, meshes))
        scanner.expect(">")
        scanner.end()
        return shardings


@remembered
def parse_attribute(text: str, meshes: tuple[tuple[str, Mesh], ...]) -> tuple[Sharding, ...]:
    """One sharding, or one for each value."""
    many = text.lstrip().startswith("#sdy.sharding_per_value")
    return parse_per_value(text, dict(meshes)) if many else (parse(text, dict(meshes)),)


def parse_manual_axes(text: str) -> tuple[str, ...]:
    """`#sdy<manual_axes{"x", "y"}>`"""
    with quoting("list of manual axes", text):
        scanner = Scanner(text)
        if scanner.take("#sdy.manual_axes"):
            scanner.expect("<")
        else:
            scanner.expect("#sdy", "<", "manual_axes")
        names = scanner.bracketed("{}", scanner.string)
        scanner.expect(">")
        scanner.end()
        if len(set(names)) < len(names):
            raise ShardpassError("an axis is listed twice")
        return names


def format_mesh(mesh: Mesh) -> str:
    return f"#sdy.{_format_mesh(mesh)}"


def format(sharding: Sharding, mesh_name: str | None) -> str:
    """The attribute for an argument or result. Manual axes are left out: in Shardy the enclosing op names them."""
    return f"#sdy.sharding{_format_sharding(sharding, mesh_name)}"


def format_per_value(shardings: Iterable[tuple[Sharding, str | None]]) -> str:
    return f"#sdy.sharding_per_value<[{', '.join(_format_sharding(*pair) for pair in shardings)}]>"


def format_manual_axes(names: Iterable[str]) -> str:
    return f"#sdy<manual_axes{{{', '.join(map(quote, names))}}}>"


def check_rank(sharding: Sharding, rank: int, tensor: str) -> None:
    if rank != len(sharding.dims) and sharding.mesh.sole_device is None:
        raise ShardpassError(
            f"sharding `{format(sharding, None)}` is for rank {len(sharding.dims)}, but {tensor} has rank {rank}; "
            "give one `{...}` for each dimension"
        )


def _mesh(scanner: Scanner) -> Mesh:
    if not scanner.take("#sdy.mesh"):
        scanner.take("mesh")
    scanner.expect("<")
    axes = scanner.mesh_axes()
    ids: tuple[int, ...] = ()
    if scanner.take(","):
        scanner.expect("device_ids", "=")
        ids = scanner.bracketed("[]", scanner.integer)
    scanner.expect(">")
    return Mesh(axes, ids).checked()


def _sharding(scanner: Scanner, meshes: Mapping[str, Mesh]) -> Sharding:
    scanner.expect("<")
    if scanner.take("@"):
        name = scanner.name()
        if name not in meshes:
            known = ", ".join(map(_symbol, meshes))
            raise ShardpassError(
                f"unknown mesh {_symbol(name)}; " + (f"there is {known}" if known else "none is defined")
            )
        mesh = meshes[name]
    elif scanner.sees("mesh", "#sdy.mesh"):
        mesh = _mesh(scanner)
    else:
        scanner.fail("`@name` or `mesh<...>`")
    scanner.expect(",")
    dims = scanner.dims(mesh)
    sets: dict[str, tuple[AxisRef, ...]] = {}
    reduction: Reduction = "sum"
    while scanner.take(","):
        key = scanner.choice("replicated", "unreduced")
        if key in sets:
            raise ShardpassError(f"`{key}` is given twice")
        scanner.expect("=")
        if key == "unreduced":
            reduction = scanner.reduction()
        sets[key] = scanner.axes(mesh)
    scanner.expect(">")
    return Sharding(mesh, dims, reduction=reduction, **sets).checked()


def quote(name: str) -> str:
    """An MLIR string literal."""
    body = _NEEDS_ESCAPE.sub(lambda found: rb"\\" if found[0] == b"\\" else rb"\%02X" % ord(found[0]), name.encode())
    return f'"{body.decode()}"'


def unquote(literal: str) -> str:
    return Scanner(literal).string() if "\\" in literal else literal.strip('"')


def _symbol(name: str) -> str:
    return "@" + (name if _BARE_NAME.fullmatch(name) else quote(name))


def _format_mesh(mesh: Mesh) -> str:
    axes = ", ".join(f"{quote(name)}={size}" for name, size in mesh.axes)
    ids = f", device_ids=[{', '.join(map(str, mesh.device_ids))}]" if mesh.device_ids else ""
    return f"mesh<[{axes}]{ids}>"


def _format_dim(dim: DimSharding, mesh: Mesh) -> str:
    text = format_axes(dim.axes, mesh, quote, open=dim.open)
    # Shardy's verifier refuses a priority on a dimension that is empty and closed.
    return text if dim.priority is None or text == "{}" else f"{text}p{dim.priority}"


def _format_sharding(sharding: Sharding, mesh_name: str | None) -> str:
    mesh = sharding.mesh
    dims = sharding.dims if mesh.sole_device is None else ()
    parts = [
        _format_mesh(mesh) if mesh_name is None else _symbol(mesh_name),
        f"[{', '.join(_format_dim(dim, mesh) for dim in dims)}]",
        *format_sets(sharding, ("replicated", "unreduced"), quote),
    ]
    return f"<{', '.join(parts)}>"
