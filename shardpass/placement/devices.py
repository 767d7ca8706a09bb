"""The devices of a program, as prime axes that all of its meshes and device orders map onto."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from itertools import pairwise

from shardpass.placement.layout import Annotation, Axes, Axis, Grid, Layout, count
from shardpass.placement.sharding import AxisRef, DimSharding, Mesh, Reduction, Sharding, joined

UNNAMED = "_axis_"
_IDS_PER_ENTRY = 8  # as many as take the memory of another entry of a memo
_COMBINERS: dict[Reduction, str] = {"sum": "add", "max": "maximum", "min": "minimum"}
_REDUCTIONS = {combiner: reduction for reduction, combiner in _COMBINERS.items()}


def coordinates(axes: Axes, devices: int) -> list[int]:
    """Each device's joint coordinate on the axes."""
    joint = [0] * devices
    for axis in axes:
        stride, size = axis.stride, axis.size
        joint = [c * size + p // stride % size for c, p in zip(joint, axis.grid.positions)]
    return joint


def groups(axes: Axes) -> list[list[int]]:
    """The sets of devices that differ only on the axes, each in the order of its coordinates."""
    grid = axes[0].grid
    inside, order = _offsets(axes), grid.order
    return [[order[base + i] for i in inside] for base in _offsets(a for a in grid.axes if a not in axes)]


def first_group(axes: Axes) -> list[int]:
    return [axes[0].grid.order[position] for position in _offsets(axes)]


def _offsets(axes: Iterable[Axis]) -> list[int]:
    found = [0]
    for axis in axes:
        found = [base + i * axis.stride for base in found for i in range(axis.size)]
    return found


def mesh_refs(axes: Iterable[Axis]) -> tuple[AxisRef, ...]:
    """The axes as pieces of named mesh axes, neighbours merged."""
    return joined(axis.ref for axis in axes)


def by_mesh_axis(axes: Axes) -> list[Axes]:
    """The axes cut wherever the named mesh axis changes."""
    starts = [i for i, axis in enumerate(axes) if not i or axis.ref.name != axes[i - 1].ref.name]
    return [axes[start:stop] for start, stop in pairwise([*starts, len(axes)])]


def nameable_prefix(axes: Axes) -> Axes:
    """The longest prefix of whole mesh axes. Without names, the user's mesh is cut at least where ours is."""
    kept: Axes = ()
    for run in by_mesh_axis(axes):
        mesh = run[0].grid.mesh
        if mesh_refs(run) != (mesh.axis(run[0].ref.name),):
            break
        kept += run
    return kept


class Devices:
    """Translates between a program's shardings and layouts. It has as few grids as those shardings allow.

    The first grid also has the `cuts` of a physical mesh, if those agree. Unless `seats` is empty, it has the device
    that does the work of each, which the grids' orders name.
    """

    def __init__(
        self, size: int, shardings: Iterable[Sharding] = (), replicas: int = 1, cuts: Iterable[int] = ()
    ) -> None:
        self.size, self.replicas = size, replicas
        self.seats: tuple[int, ...] = ()
        needs = dict.fromkeys((s.mesh, _refs(s)) for s in shardings if s.mesh.size > 1)
        ranked = sorted(needs, key=lambda need: (not _is_named(need[0]), -len(need[1])))
        self.grids = [Grid(range(size), _agreeing_cuts((need for need in ranked if not need[0].device_ids), cuts))]
        self._fits: dict[tuple[Grid, Mesh, AxisRef], Axes | None] = {}
        self.entries = 0  # how much it remembers
        self._annotations: dict[tuple[Sharding, int], Annotation] = {}
        for need in ranked:
            if self._grid_for(*need) is None:
                self.grids.append(_grid_around(need, [n for n in ranked if self._grid_for(*n) is None], size))
        every = [axis for grid in self.grids for axis in grid.axes]
        for i, axis in enumerate(every):
            axis.bit = 1 << i
        for axis in every:
            axis.clash = axis.bit | sum(other.bit for other in every if other.grid is not axis.grid)
        for grid in self.grids:
            self._name(grid, sorted(needs, key=lambda need: bool(need[0].device_ids)))

    @cached_property
    def likeness(self) -> Hashable:
        """Equal for devices with the same grids, under the names that they had at first."""
        grids = (
            (g.order if g.natural else tuple(g.order), g.mesh, *(axis.size for axis in g.axes)) for g in self.grids
        )
        return self.size, self.replicas, *grids

    def seated(self, seats: Sequence[int]) -> tuple[Devices, dict[Axis, Axis]]:
        """The same meshes with device `seats[d]` in the place of each `d`, and the twin there of each axis."""
        if list(seats) == sorted(seats):
            return self, {axis: axis for grid in self.grids for axis in grid.axes}
        moved, twins = Devices(self.size, (), self.replicas), {}
        moved.seats, moved.grids = tuple(seats), []
        for grid in self.grids:
            order = [seats[device] for device in grid.order]
            twin = Grid(range(self.size) if order == sorted(order) else order, [axis.stride for axis in grid.axes])
            twin.mesh = grid.mesh
            moved.grids.append(twin)
            for old, new in zip(grid.axes, twin.axes):
                new.bit, new.clash, new.ref = old.bit, old.clash, old.ref
                twins[old] = new
        return moved, twins

    @property
    def is_anonymous(self) -> bool:
        """Whether the first mesh is at most one axis, to which the program gives no name."""
        return len(self.grids[0].mesh.axes) <= 1 and not _is_named(self.grids[0].mesh)

    def _fit(self, grid: Grid, mesh: Mesh, ref: AxisRef) -> Axes | None:
        key = grid, mesh, ref
        if key not in self._fits:
            self._fits[key] = _axes_behind(grid, mesh, ref)
            self.entries += _entries(mesh)
        return self._fits[key]

    def _grid_for(self, mesh: Mesh, refs: Sequence[AxisRef]) -> Grid | None:
        return next((g for g in self.grids if all(self._fit(g, mesh, ref) is not None for ref in refs)), None)

    def _name(self, grid: Grid, needs: list[tuple[Mesh, tuple[AxisRef, ...]]]) -> None:
        """Use the first named mesh on this grid; without one, cut the grid wherever a sharding does."""
        mine = [(mesh, refs) for mesh, refs in needs if self._grid_for(mesh, refs) is grid]
        mesh = next((mesh for mesh, _ in mine if _is_named(mesh)), None)
        if mesh is None:
            runs = [self._fit(grid, mesh, ref) or () for mesh, refs in mine for ref in refs]
            cuts = {1, self.size} | {c for run in runs if run for c in (run[-1].stride, run[0].stride * run[0].size)}
            sizes = [high // low for high, low in pairwise(sorted(cuts, reverse=True))]
            names = tuple((f"{UNNAMED}{i}", size) for i, size in enumerate(sizes))
            mesh = Mesh(names, () if list(grid.order) == sorted(grid.order) else tuple(grid.order))
        self.rename(mesh, grid)

    def rename(self, mesh: Mesh, grid: Grid | None = None) -> None:
        """Show the axes of a grid, by default the first, as those of this mesh."""
        grid = grid or self.grids[0]
        grid.mesh = mesh
        for name, size in mesh.axes:
            before = 1
            for axis in self._fit(grid, mesh, AxisRef(name, size)) or ():
                axis.ref = AxisRef(name, axis.size, before)
                before *= axis.size

    def axes_of(self, sharding: Sharding, refs: Iterable[AxisRef]) -> Axes:
        """The axes behind `refs`, which belong to one of the shardings that this was built from."""
        if sharding.mesh.size == 1:
            return ()
        grid = self._grid_for(sharding.mesh, _refs(sharding))
        assert grid is not None
        return tuple(axis for ref in refs for axis in self._fit(grid, sharding.mesh, ref) or ())

    def annotation(self, sharding: Sharding, rank: int) -> Annotation:
        found = self._annotations.get((sharding, rank))
        if found is None:
            found = self._annotations[sharding, rank] = self._annotation(sharding, rank)
            self.entries += _entries(sharding.mesh)
        return found

    def _annotation(self, sharding: Sharding, rank: int) -> Annotation:
        if sharding.mesh.sole_device is not None:
            return Annotation.closed(Layout.replicated(rank))._replace(device=sharding.mesh.sole_device)
        dims, partial = sharding.dims, self.axes_of(sharding, sharding.unreduced)
        layout = Layout((self.axes_of(sharding, d.axes) for d in dims), partial, _COMBINERS[sharding.reduction])
        barred, manual = (tuple(sorted(self.axes_of(sharding, r))) for r in (sharding.replicated, sharding.manual))
        priorities = tuple(d.priority or 0 for d in dims)
        return Annotation(layout, tuple(d.open for d in dims), priorities, barred, manual=manual)

    def sharding(self, annotation: Annotation) -> Sharding:
        """The annotation in users' terms."""
        if annotation.device is not None:
            return Sharding(Mesh((), (annotation.device,)), ())
        layout = annotation.layout
        used = (*layout.axes, *layout.partial, *annotation.replicated, *annotation.manual)
        mesh = (used[0].grid if used else self.grids[0]).mesh
        dims = tuple(
            DimSharding(mesh_refs(axes), is_open, priority or None)
            for axes, is_open, priority in zip(layout.dims, annotation.open, annotation.priorities)
        )
        replicated, unreduced, manual = map(mesh_refs, (annotation.replicated, layout.partial, annotation.manual))
        return Sharding(mesh, dims, replicated, unreduced, manual, _REDUCTIONS[layout.combiner])

    def free_axes(self, manual: Axes, beside: Axes = ()) -> Axes:
        """The axes left to the partitioner in a manual region, on the grid of the axes `beside` them."""
        known = manual or beside
        return tuple(axis for axis in (known[0].grid if known else self.grids[0]).axes if axis not in manual)


def _entries(mesh: Mesh) -> int:
    return 1 + len(mesh.device_ids) // _IDS_PER_ENTRY


def _axes_behind(grid: Grid, mesh: Mesh, ref: AxisRef) -> Axes | None:
    """The axes whose joint coordinate is that of `ref` on every device."""
    stride = mesh.stride(ref)
    if grid.natural and not mesh.device_ids:
        axes = tuple(axis for axis in grid.axes if stride <= axis.stride < stride * ref.size)
        return axes if count(axes) == ref.size and (not axes or axes[-1].stride == stride) else None
    wanted = _mesh_coordinates(mesh, ref)
    weights = {axis: wanted[grid.order[axis.stride]] for axis in grid.axes}
    axes = tuple(sorted((axis for axis in grid.axes if weights[axis]), key=weights.__getitem__, reverse=True))
    return axes if coordinates(axes, len(wanted)) == wanted else None


def _is_named(mesh: Mesh) -> bool:
    return not all(name.startswith(UNNAMED) for name, _ in mesh.axes)


def _refs(sharding: Sharding) -> tuple[AxisRef, ...]:
    """The axes that a grid must have for this sharding. All shardings on a named mesh should share one."""
    refs = [AxisRef(name, size) for name, size in sharding.mesh.axes] if _is_named(sharding.mesh) else []
    refs += [ref for dim in sharding.dims for ref in dim.axes]
    refs += [*sharding.unreduced, *sharding.manual, *sharding.replicated]
    return tuple(ref for ref in dict.fromkeys(refs) if ref.size > 1)


def _agreeing_cuts(needs: Iterable[tuple[Mesh, tuple[AxisRef, ...]]], last: Iterable[int] = ()) -> set[int]:
    """The strides of as many of the shardings, in order, as can be digits of one number; and then of the `last`."""
    cuts: set[int] = set()
    wanted = [{mesh.stride(ref) * scale for ref in refs for scale in (1, ref.size)} for mesh, refs in needs]
    for more in (*wanted, *({cut} for cut in last)):
        if all(high % low == 0 for low, high in pairwise(sorted(cuts | more))):
            cuts |= more
    return cuts


def _grid_around(
    need: tuple[Mesh, tuple[AxisRef, ...]], others: list[tuple[Mesh, tuple[AxisRef, ...]]], size: int
) -> Grid:
    """A new grid for one sharding, which also suits as many of the others as it can."""
    mesh = need[0]
    if _is_named(mesh) or not mesh.device_ids:
        alike = (other for other in others if other[0].device_ids == mesh.device_ids)
        return Grid(mesh.device_ids or range(size), _agreeing_cuts([need, *alike]))
    # A device list says nothing of the order among replicas, so other shardings may settle that.
    joint, cuts = [0] * size, [size]
    for other, refs in (need, *others):
        for ref in refs:
            finer = [c * ref.size + d for c, d in zip(joint, _mesh_coordinates(other, ref))]
            if set(Counter(finer).values()) == {cuts[-1] / ref.size}:
                joint = finer
                cuts.append(cuts[-1] // ref.size)
    return Grid(sorted(range(size), key=joint.__getitem__), cuts)


def _mesh_coordinates(mesh: Mesh, ref: AxisRef) -> list[int]:
    stride, found = mesh.stride(ref), [0] * mesh.size
    for position, device in enumerate(mesh.device_ids or range(mesh.size)):
        found[device] = position // stride % ref.size
    return found
