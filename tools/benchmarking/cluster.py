"""Runs a function on several processes of this machine, each with one CPU device, joined by gloo's collectives."""

from __future__ import annotations

import multiprocessing
import os
import socket
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def on_processes(count: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """What it returns in the first. All processes call it, once JAX has joined them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = [pool.submit(_joined, address, count, rank, function, arguments) for rank in range(count)]
        first, *_ = [run.result() for run in runs]
    return first


def _joined(address: str, count: int, rank: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    os.environ["PJRT_NPROC"] = "2"  # threads; with the one that its core suggests, a collective waits for itself
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(address, count, rank, cluster_detection_method="deactivate")
    try:
        return function(*arguments)
    finally:
        jax.distributed.shutdown()
