"""A JAX function whose code is a module of ours, in place of the one that JAX lowered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir

from shardpass.errors import ShardpassError
from shardpass.jax_compat.interface import private
from shardpass.mlir import editing

_PORT_ATTRIBUTES = ("tf.aliasing_output", "jax.buffer_donor", "jax.result_info", "mhlo.memory_kind", "mhlo.layout_mode")


def standing_in(lowered: Any, module_for: Callable[[Sequence[str]], str]) -> Callable[..., Sequence[Any]]:
    """From the ports of `lowered` to its results, under `jax.jit` only. `module_for` gives the text for some platforms.

    The module has the original's effects, and its callbacks by their places in a list, so they must be the only ones.
    """
    original = lowered._lowering.compile_args
    ordered = original["ordered_effects"]
    primitive = Primitive("planned")
    primitive.multiple_results = True
    results = [jax.core.ShapedArray(each.shape, each.dtype, each.weak_type) for each in original["global_out_avals"]]
    primitive.def_effectful_abstract_eval(lambda *_: (results, {*ordered, *original["unordered_effects"]}))  # type: ignore[no-untyped-call]

    def lower(context: Any, *operands: ir.Value[Any]) -> Sequence[Any]:
        outer = context.module_context
        if original["host_callbacks"] and outer.host_callbacks:
            raise ShardpassError("a planned function with callbacks must come before any other callback in a program")
        outer.host_callbacks.extend(original["host_callbacks"])
        outer.keepalives.extend(original["keepalive"])
        module = ir.Module.parse(module_for(outer.platforms))
        with editing.ports(main := editing.functions(module)["main"]) as ports:
            for _, attributes in ports:
                for key in _PORT_ATTRIBUTES:
                    attributes.pop(key, None)
        types = editing.signature_of(main).results
        merge = private("jax._src.interpreters.mlir:merge_mlir_modules")
        callee = ir.FlatSymbolRefAttr.get(merge(outer.module, "planned", module, outer.symbol_table))
        tokens = [context.tokens_in.get(effect) for effect in ordered]
        made = list(editing.create("func.call", [*tokens, *operands], types, callee=callee).results)
        if ordered:
            context.set_tokens_out(private("jax._src.interpreters.mlir:TokenSet")(dict(zip(ordered, made))))
        return made[len(ordered) :]

    private("jax._src.interpreters.mlir:register_lowering")(primitive, lower, **_uncached())
    return lambda *leaves: primitive.bind(*leaves)  # type: ignore[no-untyped-call]


def _uncached() -> dict[str, bool]:
    """JAX would lower it once for all of its calls, in a function of its own that knows no callbacks."""
    return {"cacheable": False} if "cacheable" in mlir.register_lowering.__code__.co_varnames else {}
