"""XLA's CPU back end and PJRT plugins, through jaxlib's private clients. Only for the child process."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.core import ShapedArray
from jaxlib.mlir import ir

from shardpass.mlir.source import bytecode_of
from shardpass.verification.back_ends import Plugin
from shardpass.verification.samples import Array

_xla: Any = importlib.import_module("jaxlib.xla_client")
_native: Any = importlib.import_module("jaxlib._jax")

ClientError: type[Exception] = _native.JaxRuntimeError


class Executable:
    """A module compiled for `replicas * partitions` devices, replicas major. XLA partitions it only if asked to."""

    def __init__(
        self, module: ir.Module, replicas: int, partitions: int, *, partition: bool, plugin: Plugin | None = None
    ) -> None:
        count = replicas * partitions
        client = _plugin_client(plugin) if plugin else _client(max(16, count))
        self._devices = client.local_devices()[:count]
        options = _xla.CompileOptions()
        options.num_replicas, options.num_partitions = replicas, partitions
        ids = np.array([device.id for device in self._devices])
        options.device_assignment = _xla.DeviceAssignment.create(ids.reshape(replicas, -1))
        options.env_option_overrides = [] if plugin else _quick_compilation()
        build = options.executable_build_options
        build.use_spmd_partitioning = partitions > 1
        build.use_shardy_partitioner = partition
        if not partition:
            build.debug_options.xla_disable_hlo_passes = "spmd-partitioning,sharding-propagation"
        self._loaded = client.compile_and_load(bytecode_of(module), self._devices, options)

    def shardings(self) -> tuple[list[bytes], ...]:
        """Those of the arguments and those of the results, as protobufs; none on a single device."""
        reported = self._loaded.get_parameter_shardings(), self._loaded.get_output_shardings()
        return tuple([sharding.SerializeToString() for sharding in each or ()] for each in reported)

    def run(self, arguments: Sequence[list[Array]]) -> list[list[Array]]:
        """From a buffer for each argument and device to one for each result and device."""
        per_device = _native.GSPMDSharding(self._devices, _xla.HloSharding.manual())
        arrays = [
            _native.batched_device_put(
                ShapedArray(each[0].shape, each[0].dtype), per_device, each, self._devices, True, True, enable_x64=True
            )
            for each in arguments
        ]
        results = self._loaded.execute_sharded(arrays).disassemble_into_single_device_arrays()
        return [[np.array(shard) for shard in each] for each in results]


@functools.cache
def _client(devices: int) -> Any:
    return _xla.make_cpu_client(num_devices=devices)


def device_count(plugin: Plugin) -> int:
    return len(_plugin_client(plugin).local_devices())


@functools.cache
def _plugin_client(plugin: Plugin) -> Any:
    name = f"verified_{_plugin_client.cache_info().misses}"
    _xla.load_pjrt_plugin_dynamically(name, plugin.path)
    _xla.initialize_pjrt_plugin(name)
    return _xla.make_c_api_client(name, dict(plugin.options))


@functools.cache
def _quick_compilation() -> list[tuple[str, object]]:
    options: list[tuple[str, object]] = [
        ("xla_backend_optimization_level", 0),
        ("xla_llvm_disable_expensive_passes", True),
        ("xla_cpu_parallel_codegen_split_count", 1),
    ]
    # The older code generator is four times as quick, in the releases that still have it.
    older = ("xla_cpu_use_fusion_emitters", False)
    options.append(older if _is_known(older) else ("xla_cpu_opt_preset", "CPU_OPT_PRESET_FAST_COMPILE"))
    # A library takes over large reductions, and its maximum and minimum lose NaN.
    no_library = ("xla_cpu_experimental_ynn_fusion_type", "")
    return [*options, no_library] if _is_known(no_library) else options


def _is_known(option: tuple[str, object]) -> bool:
    probe = _xla.CompileOptions()
    probe.env_option_overrides = [option]
    try:
        _client(16).compile_and_load("func.func @main() { return }", _client(16).devices()[:1], probe)
    except ClientError:
        return False
    return True


@functools.cache
def load_lapack() -> None:
    """Importing jax has registered the routines, but they are loaded only once jax itself lowers one."""
    importlib.import_module("jaxlib.lapack")._lapack.initialize()
