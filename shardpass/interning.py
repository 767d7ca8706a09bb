"""Values that exist once, so that hashing and comparing them costs no more than a pointer."""

from __future__ import annotations

import threading
import weakref
from typing import Any, ClassVar, Self

_LOCK = threading.RLock()


class Interned:
    """A subclass's `__new__` returns `cls._intern(*fields)`; its first slots are those fields, in order.

    The table is weak, so a long-lived process keeps nothing from finished programs.
    """

    __slots__: tuple[str, ...] = ("__weakref__",)
    _table: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], Any]]

    def __init_subclass__(cls) -> None:
        cls._table = weakref.WeakValueDictionary()

    @classmethod
    def _intern(cls, *fields: Any) -> Self:
        found: Self | None = cls._table.get(fields)
        if found is not None:
            return found
        fresh = object.__new__(cls)
        for name, field in zip(cls.__slots__, fields):
            setattr(fresh, name, field)
        fresh._derive()
        with _LOCK:
            winner: Self = cls._table.setdefault(fields, fresh)
        return winner

    def _derive(self) -> None:
        """Fill the slots that follow from the fields."""
