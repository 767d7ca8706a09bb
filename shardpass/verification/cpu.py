"""XLA's CPU back end, through jaxlib's private client and without jax, whose import takes longer than most runs.

Only for the child process: this module stands in for `jax.core`, and registers LAPACK's routines.
"""

from __future__ import annotations

import functools
import importlib
import io
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from shardpass.verification.samples import Array, DType

_xla: Any = importlib.import_module("jaxlib.xla_client")
_native: Any = importlib.import_module("jaxlib._jax")

CpuError: type[Exception] = _native.JaxRuntimeError


class _ShapedArray:
    """All that jaxlib asks of the abstract value of a buffer."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, weak_type: bool = False) -> None:
        self.shape, self.dtype, self.weak_type = shape, dtype, weak_type


if "jax" not in sys.modules:
    _core: Any = types.ModuleType("jax.core")
    _core.ShapedArray = _ShapedArray
    sys.modules.update({"jax": types.ModuleType("jax"), "jax.core": _core})


class Executable:
    """A module compiled for `replicas * partitions` devices, replicas major. XLA partitions it only if asked to."""

    def __init__(self, module: ir.Module, replicas: int, partitions: int, *, partition: bool) -> None:
        options = _xla.CompileOptions()
        options.num_replicas, options.num_partitions = replicas, partitions
        options.device_assignment = _xla.DeviceAssignment.create(np.arange(replicas * partitions).reshape(replicas, -1))
        options.env_option_overrides = _quick_compilation()
        build = options.executable_build_options
        build.use_spmd_partitioning = partitions > 1
        build.use_shardy_partitioner = partition
        if not partition:
            build.debug_options.xla_disable_hlo_passes = "spmd-partitioning,sharding-propagation"
        code = io.BytesIO()
        module.operation.write_bytecode(code)
        client = _client(max(16, replicas * partitions))
        self._devices = client.devices()[: replicas * partitions]
        self._loaded = client.compile_and_load(code.getvalue(), self._devices, options)

    def shardings(self) -> tuple[list[bytes], ...]:
        """Those of the arguments and those of the results, as protobufs; none on a single device."""
        reported = self._loaded.get_parameter_shardings(), self._loaded.get_output_shardings()
        return tuple([sharding.SerializeToString() for sharding in each or ()] for each in reported)

    def run(self, arguments: Sequence[list[Array]]) -> list[list[Array]]:
        """From a buffer for each argument and device to one for each result and device."""
        per_device = _native.GSPMDSharding(self._devices, _xla.HloSharding.manual())
        arrays = [
            _native.batched_device_put(
                _ShapedArray(each[0].shape, each[0].dtype), per_device, each, self._devices, True, True, enable_x64=True
            )
            for each in arguments
        ]
        results = self._loaded.execute_sharded(arrays).disassemble_into_single_device_arrays()
        return [[np.array(shard._single_device_array_to_np_array_did_copy()[0]) for shard in each] for each in results]


@functools.cache
def _client(devices: int) -> Any:
    return _xla.make_cpu_client(num_devices=devices)


@functools.cache
def _quick_compilation() -> list[tuple[str, object]]:
    options: list[tuple[str, object]] = [
        ("xla_backend_optimization_level", 0),
        ("xla_llvm_disable_expensive_passes", True),
        ("xla_cpu_parallel_codegen_split_count", 1),
    ]
    # The older code generator is four times as quick, in the releases that still have it.
    older = ("xla_cpu_use_fusion_emitters", False)
    probe = _xla.CompileOptions()
    probe.env_option_overrides = [older]
    try:
        _client(16).compile_and_load("func.func @main() { return }", _client(16).devices()[:1], probe)
    except CpuError:
        return [*options, ("xla_cpu_opt_preset", "CPU_OPT_PRESET_FAST_COMPILE")]
    return [*options, older]


@functools.cache
def load_lapack() -> None:
    lapack: Any = importlib.import_module("jaxlib.lapack")
    lapack._lapack.initialize()
    for name, target, api_version in lapack.registrations()["cpu"]:
        _native.register_custom_call_target(name, target, platform="Host", api_version=api_version)
