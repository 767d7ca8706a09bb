"""Small edits of MLIR modules."""

from __future__ import annotations

from typing import Any, TypeAlias

from jaxlib.mlir import ir

Value: TypeAlias = "ir.Value[Any]"


def operations(root: ir.Operation) -> list[ir.Operation]:
    """All ops below `root`, each after those nested in it."""
    found: list[ir.Operation] = []

    def note(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.walk(note)
    return found[:-1]


def kind_of(op: ir.Operation) -> str:
    """The op's name, or a custom call's target after an @."""
    if op.name == "stablehlo.custom_call":
        return "@" + ir.StringAttr(op.attributes["call_target_name"]).value
    return op.name


def constant_text(value: Value) -> str:
    """The op that makes `value`, if it is a constant. As text, because the bindings cannot hold complex elements."""
    maker = value.owner
    if isinstance(maker, ir.Block) or not maker.operation.name.endswith(".constant"):
        return ""
    return str(maker.operation.get_asm(use_local_scope=True))


def create(
    name: str, operands: list[Value], type_: ir.Type, before: ir.Operation | None = None, **attributes: ir.Attribute
) -> Value:
    point = ir.InsertionPoint(before) if before is not None else None
    name = name if "." in name else f"stablehlo.{name}"
    result: Value = ir.Operation.create(name, [type_], operands, attributes, ip=point).results[0]
    return result


def attribute(op: ir.Operation, name: str) -> ir.Attribute | None:
    return op.attributes[name] if name in op.attributes else None  # noqa: SIM401 (the map has no `get`)


def drop(op: ir.Operation, *prefixes: str) -> None:
    attributes = op.attributes
    for name in [attributes[i].name for i in range(len(attributes))]:
        if name.startswith(prefixes):
            del attributes[name]


def replace(op: ir.Operation, *values: Value) -> None:
    for result, value in zip(op.results, values):
        result.replace_all_uses_with(value)
    op.erase()


def inline(op: ir.Operation) -> None:
    block = op.regions[0].blocks[0]
    for argument, operand in zip(block.arguments, op.operands):
        argument.replace_all_uses_with(operand)
    *body, terminator = block.operations
    for inner in body:
        inner.move_before(op)
    replace(op, *terminator.operands)
