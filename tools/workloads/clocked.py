"""Programs for four CPU processes: large enough to time, and small enough to run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from workloads import solvers
from workloads.experts import Experts
from workloads.grid import Grid, Workload, shardings
from workloads.llama import Llama

PROCESSES = 4

_llama = partial(Llama, width=256, hidden=768, head_size=32, vocabulary=2048, length=128)


def _experts_gradient() -> Workload:
    grid = Grid(expert=4)
    experts = Experts(grid, 4, "expert")
    params = experts.params(grid.array, 256, 768)
    gradient = jax.grad(lambda params, x: jnp.sum(jnp.square(grid.constrain(experts.mix(params, x), "expert"))))
    return Workload(gradient, (params, grid.array((4, 384, 256), "expert")), shardings(params))


CLOCKED: dict[str, Callable[[], Workload]] = {
    "train_dp": lambda: _llama(Grid(data=4), data="data").training(),
    "train_fsdp": lambda: _llama(Grid(data=4), data="data", fsdp="data").training(),
    "train_tp": lambda: _llama(Grid(model=4), tensor="model").training(),
    "train_scan_fsdp_tp": lambda: _llama(
        Grid(data=2, model=2), data="data", fsdp="data", tensor="model", layers=3, scanned=True
    ).training(),
    "prefill": lambda: _llama(Grid(model=4), tensor="model", layers=4, batch=4, length=256).prefill(),
    "experts_gradient": _experts_gradient,
    "heat_3d": lambda: solvers.heat(Grid(x=2, y=2), 96, steps=32),
    "shallow_water": lambda: solvers.shallow_water(Grid(x=2, y=2), 768, steps=32),
    "conjugate_gradients_3d": lambda: solvers.conjugate_gradients(Grid(x=2, y=2), 96, steps=12),
    "wave_3d": lambda: solvers.wave(Grid(x=2, y=2), 96, steps=12),
}
