"""What is private to jaxlib, or differs between its releases. Nothing here imports jax."""

from __future__ import annotations

import functools
import importlib
import io
import re
import sys
import weakref

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _chlo, _jax_mlir_ext, _mlirHlo, _sdy, _stablehlo
from jaxlib.mlir.passmanager import PassManager

# From jaxlib 0.12 on, _sdy imports its Python dialect, which then copies none of the names that JAX needs from it.
if (_dialect := sys.modules.get("jaxlib.mlir.dialects.sdy")) and not hasattr(_dialect, "DimMappingAttr"):
    importlib.reload(_dialect)
# The bindings import a dialect's Python classes at its first op, and every run meets these.
for _name in ("builtin", "chlo", "func", "sdy", "stablehlo"):
    importlib.import_module(f"jaxlib.mlir.dialects.{_name}")

LOWER_CHLO = "func.func(chlo-legalize-to-stablehlo,shape-legalize-to-stablehlo)"

# The pass managers that are not running, by pipeline. Each builds its patterns once, and goes with its context.
_managers: weakref.WeakKeyDictionary[ir.Context, dict[str, PassManager]] = weakref.WeakKeyDictionary()


def new_context() -> ir.Context:
    """A fresh single-threaded context that knows every dialect a StableHLO producer emits, and tolerates others."""
    # ir.Context's own initialiser starts a thread pool; that of its native base class does not.
    context = ir.Context.__new__(ir.Context)
    super(ir.Context, context).__init__()
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True
    load_dialects(context)
    return context


def load_dialects(context: ir.Context) -> None:
    """Load func, stablehlo, chlo, mhlo and sdy. The other upstream dialects load when a parser or a pass needs them."""
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    context.get_dialect_descriptor("func")
    _stablehlo.register_dialect(context)
    _chlo.register_dialect(context)
    _mlirHlo.register_mhlo_dialect(context)
    _sdy.register_dialect(context)
    # jaxlib has no call that registers quant, but this pass depends on it, and so loads it even with nothing to do.
    run_mlir_passes(ir.Module.create(ir.Location.unknown(context)), "vhlo-legalize-to-stablehlo")


def for_outsiders(module: ir.Module) -> ir.Module:
    """The module, in whose context code from outside may now build ops of any upstream dialect."""
    module.context.load_all_available_dialects()
    return module


def stablehlo_version() -> str:
    """The newest StableHLO version that this jaxlib reads."""
    return _stablehlo.get_current_version()


def oldest_stablehlo_version() -> str:
    return _stablehlo.get_minimum_version()


def portable_artifact(module: ir.Module, version: str, mixed: bool = True) -> bytes:
    """`module` for a reader of this StableHLO version; if `mixed`, with other dialects as they are. It is left as VHLO.

    Raises ValueError after a diagnostic.
    """
    return _stablehlo.serialize_portable_artifact(module, version, mixed)


def host_artifact(module: ir.Module, version: str, mixed: bool) -> bytes | None:
    """`module` as XLA sends one to a plugin, with CHLO and MHLO lowered; None if XLA cannot. It is left unchanged."""
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    try:
        written: bytes = importlib.import_module("jaxlib._jax").mlir.serialize_portable_artifact(
            bytecode.getvalue(), version, mixed
        )
    except RuntimeError:
        return None
    return written


def run_mlir_passes(module: ir.Module, pipeline: str) -> None:
    """Run MLIR's or StableHLO's own passes on `module`, in place. Raises `ir.MLIRError` if one fails."""
    run_pipeline(module.operation, f"builtin.module({pipeline})")


def run_pipeline(op: ir.Operation, pipeline: str) -> None:
    _register_stablehlo_passes()
    idle = _managers.setdefault(op.context, {})
    manager = idle.pop(pipeline, None) or PassManager.parse(pipeline, context=op.context)
    manager.run(op)
    idle[pipeline] = manager


def refine_shapes(bytecode: bytes) -> bytes:
    """Inline calls, and make static every shape that follows from @main's arguments. Raises RuntimeError."""
    refined: bytes = importlib.import_module("jaxlib._jax").mlir.refine_polymorphic_shapes(
        bytecode, enable_shape_assertions=True, validate_static_shapes=False, enable_shardy=False
    )
    return refined


def parse_hlo(text: str) -> bytes:
    """HLO text as an `HloModuleProto`. Like the two converters below, it raises RuntimeError, or aborts."""
    proto: bytes = importlib.import_module("jaxlib._hlo").hlo_module_from_text(text).as_serialized_hlo_module_proto()
    return proto


def hlo_to_stablehlo(proto: bytes) -> bytes:
    """Bytecode that is not verified, and has MHLO where StableHLO lacks an op."""
    bytecode: bytes = importlib.import_module("jaxlib._jax").mlir.hlo_to_stablehlo(proto)
    return bytecode


def stablehlo_to_hlo(bytecode: bytes, tuple_arguments: bool, tuple_result: bool) -> bytes:
    importlib.import_module("jaxlib._hlo")  # has the class of the result
    convert = importlib.import_module("jaxlib._jax").mlir.mlir_module_to_xla_computation
    proto: bytes = convert(bytecode, tuple_arguments, tuple_result).as_serialized_hlo_module_proto()
    return proto


def xla_message(failure: Exception) -> str:
    """The first line of an error of XLA's, without its status code."""
    return re.sub(r"^[A-Z_]+: ", "", str(failure)).strip().partition("\n")[0][:500]


_register_stablehlo_passes = functools.cache(_stablehlo.register_stablehlo_passes)
