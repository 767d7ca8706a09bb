"""MLIR's reader trusts the counts in bytecode and aborts or hangs on some damage, so a child reads it first."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys

from shardpass import source
from shardpass.errors import ShardpassError


def check(data: bytes) -> None:
    """Refuse bytecode that kills the process which reads it."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=data,
        capture_output=True,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
    )
    if child.returncode < 0:
        raise ShardpassError("the bytecode is damaged: MLIR's reader crashed on it")


def _read_within_limits(data: bytes) -> None:
    import resource

    bounds = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_DATA: (1 << 30) + 200 * len(data),
        resource.RLIMIT_CPU: 5 + len(data) // 200_000,
    }
    for kind, bound in bounds.items():
        with contextlib.suppress(ValueError, OSError):  # a tighter limit is already in force
            resource.setrlimit(kind, (bound, bound))
    try:
        source.read(data).operation.get_asm(large_elements_limit=0, enable_debug_info=True)
    except ShardpassError as error:
        if isinstance(error.__context__, MemoryError):  # without our bound, the parent might get the memory
            os.abort()


if __name__ == "__main__":
    _read_within_limits(sys.stdin.buffer.read())
