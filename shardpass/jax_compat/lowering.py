"""Lowering a function without its devices, and the devices of one that was lowered with them."""

from __future__ import annotations

import functools
import os
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from shardpass.jax_compat.interface import private

_without_devices = ContextVar("without_devices", default=False)


def device_ids(lowered: Any) -> tuple[int, ...]:
    """Of each partition; none on an abstract mesh."""
    return tuple(device.id for device in lowered._lowering._device_list or ())


def lower(traced: Any, platform: str, *, with_callbacks: bool) -> Any:
    """The callbacks of `custom_partitioning` need real devices. Without, a call is the function that it decorates."""
    _hide_own_frames()
    if with_callbacks:
        try:
            return traced.lower(lowering_platforms=(platform,))
        except ValueError:
            if not private("jax._src.dispatch:jaxpr_has_prim_requiring_devices")(traced.jaxpr.jaxpr):
                raise
    rules = ((private("jax._src.custom_partitioning:custom_partitioning_p"), _decorated_function),)
    overrides = private("jax._src.interpreters.mlir:LoweringParameters")(override_lowering_rules=rules)
    _intercept_need_for_devices()
    token = _without_devices.set(True)
    try:
        return traced.lower(lowering_platforms=(platform,), _private_parameters=overrides)
    finally:
        _without_devices.reset(token)


@functools.cache
def _hide_own_frames() -> None:
    """JAX places a function's results at whoever lowers it."""
    private("jax._src.source_info_util:register_exclusion")(str(Path(__file__).parents[1]) + os.sep)


def _decorated_function(context: Any, *operands: Any, call: Any, **_: Any) -> Any:
    function = private("jax._src.core:jaxpr_as_fun")(call)
    return private("jax._src.interpreters.mlir:lower_fun")(function, multiple_results=True)(context, *operands)


@functools.cache
def _intercept_need_for_devices() -> None:
    original = private("jax._src.dispatch:jaxpr_has_prim_requiring_devices")

    @functools.wraps(original)
    def needs_devices(jaxpr: Any) -> bool:
        return not _without_devices.get() and bool(original(jaxpr))

    private("jax._src:dispatch").jaxpr_has_prim_requiring_devices = needs_devices


def kept_arguments(lowered: Any) -> list[int]:
    """The leaves that are ports of the module. JAX drops those that nothing reads."""
    return sorted(lowered._lowering.compile_args["kept_var_idx"])


def static_arguments(function: Any) -> tuple[int, ...]:
    """The positions that a jitted function takes as static; none for any other."""
    return tuple(getattr(getattr(function, "_jit_info", None), "static_argnums", ()))
