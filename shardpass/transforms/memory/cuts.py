"""Chooses what to make again by a minimum cut: between what is computed early and stored, and what is computed late."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shardpass.graph.ops import Op, Value, uses
from shardpass.transforms.memory.stretches import Stretch

_SOURCE, _SINK = 0, 1
# Capacities, which scipy holds in 32 bits: of storing all, and of what is never cut.
_TOTAL, _ENDLESS = 1 << 28, 1 << 30


class Cuts:
    """An op on the sink's side runs again. So do the makers of what it reads, unless those values are paid for."""

    def __init__(self, stretch: Stretch, seconds: Callable[[Op], float], size: Callable[[Value], float]) -> None:
        useful = stretch.pruned(set(stretch.ops))
        self._ops = [op for op in stretch.ops if op in useful]
        numbers = {op: number for number, op in enumerate(self._ops, 2)}
        read = dict.fromkeys((*stretch.needed, *(value for op in self._ops for value in uses(op))))
        values = {value: n for n, value in enumerate((v for v in read if v not in stretch.given), 2 + len(numbers))}
        needed = [value for value in dict.fromkeys(stretch.needed) if value in values]
        edges = [(_SOURCE, number) for number in numbers.values()]
        edges += [(numbers.get(value.op, _SOURCE), number) for value, number in values.items()]  # type: ignore[arg-type]
        edges += [(values[v], numbers[op]) for op in self._ops for v in dict.fromkeys(uses(op)) if v in values]
        edges += [(values[value], _SINK) for value in needed]
        self._ends, self._count = np.array(edges, np.int32).reshape(-1, 2).T, 2 + len(numbers) + len(values)
        self._seconds, self._bytes = np.array([*map(seconds, self._ops)]), np.array([*map(size, values)])
        self._needed_bytes = sum(map(size, needed))

    def cheapest(self, price: float) -> set[Op]:
        """The fewest ops that give the least seconds, if a byte that is stored costs so many."""
        if not self._ops or not price * self._needed_bytes:
            return set()
        from scipy.sparse import csr_array  # slow to import, and most programs fit as they are
        from scipy.sparse.csgraph import breadth_first_order, maximum_flow

        finite = np.concatenate([self._seconds, self._bytes * price]) * (_TOTAL / (price * self._needed_bytes))
        capacities = np.full(self._ends.shape[1], _ENDLESS, np.int32)
        capacities[: len(finite)] = np.clip(finite, 1, _ENDLESS)
        network = csr_array((capacities, tuple(self._ends)), shape=(self._count,) * 2)
        spare = (network - maximum_flow(network, _SOURCE, _SINK).flow).T > 0
        late = breadth_first_order(spare, _SINK, return_predecessors=False)
        return {self._ops[number - 2] for number in late.tolist() if 2 <= number < 2 + len(self._ops)}
