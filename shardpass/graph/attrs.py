"""An op's attributes. Those that came from the input stay MLIR objects, so a constant is never copied."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardpass.placement.interning import Interned
from shardpass.placement.notation import sdy

_INTEGER = re.compile(r"-?\d+")
_FIELD = re.compile(r"(\w+) = (\[[^\]]*\]|\d+)")


class Attrs(Interned):
    """Attributes by name: each an `ir.Attribute`, or the text of one."""

    __slots__ = ("by_name", "facts", "items")
    items: tuple[tuple[str, Any], ...]
    by_name: dict[str, Any]
    facts: dict[object, Any]  # what readers have worked out from these attributes

    def __new__(cls, items: Mapping[str, Any] | None = None, /, **more: str) -> Attrs:
        return cls._intern(tuple(({**items, **more} if items and more else items or more).items()))

    def _fill(self, *fields: Any) -> None:
        self.items, self.by_name, self.facts = fields, dict(fields), {}

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def replace(self, **changes: str) -> Attrs:
        return Attrs(self.by_name, **changes)

    def without(self, *names: str) -> Attrs:
        return Attrs({name: value for name, value in self.items if name not in names})

    def text(self, name: str) -> str:
        """The attribute as MLIR prints it; empty if it is absent."""
        if name not in self.facts:
            self.facts[name] = str(self.by_name.get(name, ""))
        printed: str = self.facts[name]
        return printed

    def string(self, name: str) -> str:
        """The content of a string attribute or the name in a symbol reference."""
        value = self.by_name.get(name, "")
        return sdy.unquote(value) if isinstance(value, str) else str(getattr(value, "value", ""))

    def flag(self, name: str) -> bool:
        return name in self.by_name and self.text(name) in ("true", "unit")

    def integer(self, name: str, default: int = 0) -> int:
        found = name in self.by_name and _INTEGER.search(self.text(name))
        return int(found[0]) if found else default

    def keyword(self, name: str) -> str:
        """The case of an enum attribute, such as `LT`."""
        return self.text(name).rstrip(">").rpartition(" ")[2]

    def ints(self, name: str, default: Sequence[int] = ()) -> tuple[int, ...]:
        """The integers or booleans of an array or a small dense attribute, flattened."""
        text = self.text(name).replace("true", "1").replace("false", "0")
        if not text:
            return tuple(default)
        if text.startswith("array"):
            return _integers(text.partition(":")[2])
        body, _, spelled_type = text.partition(" : tensor<")
        numbers, total = _integers(body), 1
        for size in spelled_type.split("x")[:-1]:
            total *= int(size)
        return numbers * total if len(numbers) == 1 else numbers

    def pairs(self, name: str, rank: int) -> tuple[tuple[int, int], ...]:
        """A padding attribute: (low, high) for each dimension."""
        flat = self.ints(name, (0,) * 2 * rank)
        return tuple(zip(flat[::2], flat[1::2]))

    def field(self, name: str, field: str) -> tuple[int, ...]:
        """One list (or lone number) of a dimension-numbers attribute."""
        if (name, Attrs.field) not in self.facts:
            self.facts[name, Attrs.field] = {key: _integers(value) for key, value in _FIELD.findall(self.text(name))}
        numbers: tuple[int, ...] = self.facts[name, Attrs.field].get(field, ())
        return numbers

    def nested(self, name: str) -> Attrs:
        """The entries of a dictionary attribute from the input."""
        value = self.by_name.get(name)
        return Attrs({entry.name: entry.attr for entry in value} if self.text(name).startswith("{") and value else {})


def _integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, _INTEGER.findall(text)))


def i64(number: int) -> str:
    return f"{number} : i64"


def i64_array(numbers: Iterable[int]) -> str:
    listed = ", ".join(map(str, numbers))
    return f"array<i64: {listed}>" if listed else "array<i64>"


def i64_matrix(rows: Sequence[Sequence[int]], width: int = 2) -> str:
    body = str([list(row) for row in rows]) if rows else ""
    return f"dense<{body}> : tensor<{len(rows)}x{len(rows[0]) if rows else width}xi64>"


def struct(kind: str, **fields: Sequence[int] | int) -> str:
    """A dimension-numbers attribute, such as `#stablehlo.dot<...>`."""
    spelled = (f"{name} = {value if isinstance(value, int) else list(value)}" for name, value in fields.items())
    return f"#stablehlo.{kind}<{', '.join(entry for entry in spelled if not entry.endswith('[]'))}>"


quoted = sdy.quote  # a string attribute
NO_ATTRS = Attrs()
