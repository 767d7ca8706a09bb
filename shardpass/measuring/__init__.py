"""Times JAX's devices, and describes them in a target file. docs/measuring.md has the method."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import jax

from shardpass.errors import ShardpassError
from shardpass.measuring.bench import Bench
from shardpass.measuring.survey import Survey

_ROUND_SHARE = 0.4  # of `longest`; by default that is ten of the time slices in which Linux shares a core


def measure(devices: Sequence[jax.Device] | None = None, *, longest: float = 0.1, progress: bool = True) -> str:
    """The text of a target file for `devices`, by default all of JAX's. With several processes, each calls this.

    Each series of samples grows until one takes `longest` seconds. With `progress`, the first process names each series
    on standard error.
    """
    if not longest > 0:
        raise ShardpassError(f"longest must be a positive number of seconds, not {longest!r}")
    bench = Bench(jax.devices() if devices is None else devices, longest * _ROUND_SHARE)

    def announce(series: str) -> None:
        if progress and jax.process_index() == 0:
            print(f"shardpass: timing {series}", file=sys.stderr, flush=True)

    return Survey(bench, longest, announce).findings().target_file()
