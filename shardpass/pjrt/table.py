"""A copy of a plugin's function table, in which Python functions can take the place of the plugin's."""

from __future__ import annotations

import atexit
import ctypes
import os
from collections.abc import Callable, Collection
from ctypes import c_void_p
from typing import TypeVar

from shardpass.errors import ShardpassError
from shardpass.pjrt import abi
from shardpass.pjrt.abi import SizedPointer, Slot
from shardpass.pjrt.step import describe, error_code

Args = TypeVar("Args", bound=abi.Struct)
Error = int | None  # the address of a PJRT_Error

_CAPSULE_NAME = b"pjrt_c_api"
_UNDESCRIBED = abi.UNKNOWN, b"the plugin failed, and has no function that says why"


class Table:
    """The host keeps pointers into this object, so it must never be freed."""

    def __init__(self, plugin: object) -> None:
        """Of the path of a library, or the capsule of a table."""
        native = _load(os.fspath(plugin)) if isinstance(plugin, str | os.PathLike) else _in_capsule(plugin)
        self._memory = abi.copy_of(native)
        self._api = abi.Api.from_buffer(self._memory)
        if self._api.major_version != 0:
            raise ShardpassError(f"{plugin} has PJRT major version {self._api.major_version}; only 0 is known")
        start = ctypes.sizeof(abi.Api)
        self._slots = (c_void_p * ((len(self._memory) - start) // ctypes.sizeof(c_void_p))).from_buffer(
            self._memory, start
        )
        self._native = list(self._slots)
        self._kept: list[object] = []
        self._errors = _Errors(self)
        atexit.register(self._restore)

    def capsule(self) -> object:
        """The table as JAX takes it."""
        create = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
            ("PyCapsule_New", ctypes.pythonapi)
        )
        return create(ctypes.addressof(self._memory), _CAPSULE_NAME, None)

    def has(self, slot: Slot) -> bool:
        """Whether the plugin has the function. It may leave any slot empty, and an older table is shorter."""
        return slot < len(self._native) and bool(self._native[slot])

    def call(self, slot: Slot, args: abi.Struct) -> Error:
        """The plugin's own function."""
        if not self.has(slot):
            return self._errors.create(abi.UNIMPLEMENTED, f"shardpass: the plugin has no {slot.name.lower()}")
        error: Error = abi.Function(self._native[slot])(ctypes.addressof(args))
        return error

    def override(self, slot: Slot, kind: type[Args], function: Callable[[Args], Error]) -> None:
        """Put `function` in `slot`, if the plugin fills it: a host takes an empty slot for a missing feature."""
        if self.has(slot):
            self.provide(slot, kind, function)

    def provide(self, slot: Slot, kind: type[Args], function: Callable[[Args], Error]) -> None:
        """Put `function` in `slot`, even an empty one. What it raises becomes a PJRT error."""

        def guarded(address: int) -> Error:
            try:
                return function(kind.from_address(address))
            except BaseException as failure:  # ctypes would hand the host an undefined pointer
                return self._errors.create(error_code(failure), describe(failure))

        if slot < len(self._slots):
            self._kept.append(callback := abi.Function(guarded))
            self._slots[slot] = abi.address_of(callback)

    def attempt(self, slot: Slot, args: abi.Struct) -> bool:
        """Whether the plugin has the function, and it succeeds."""
        if not self.has(slot):
            return False
        error = self.call(slot, args)
        if error and self.has(Slot.ERROR_DESTROY):
            self.call(Slot.ERROR_DESTROY, abi.ErrorArgs(ctypes.sizeof(abi.ErrorArgs), None, error))
        return not error

    def stablehlo_version(self) -> str:
        """The newest that the plugin reads; empty if it does not say."""
        args = abi.AttributesArgs(ctypes.sizeof(abi.AttributesArgs))
        if not self.attempt(Slot.PLUGIN_ATTRIBUTES, args):
            return ""
        for each in args.attributes[: args.count]:
            if (each.name.read(), each.type, each.value.size) == (b"stablehlo_current_version", abi.INT64_LIST, 3):
                return ".".join(map(str, (ctypes.c_int64 * 3).from_address(each.value.data)))
        return ""

    def hide_extensions(self, kinds: Collection[int]) -> None:
        self._api.extension_start = self._without(kinds, self._api.extension_start)

    def _without(self, kinds: Collection[int], address: int | None) -> int | None:
        """The list is the plugin's, so the nodes before one that is unlinked are copied."""
        if not address:
            return None
        node = abi.Extension.from_address(address)
        rest = self._without(kinds, node.next)
        if node.type in kinds:
            return rest
        if rest == node.next:
            return address
        self._kept.append(copy := abi.copy_of(address))
        abi.Extension.from_buffer(copy).next = rest
        return ctypes.addressof(copy)

    def _restore(self) -> None:
        """The host may call on while the interpreter shuts down, and afterwards."""
        self._slots[:] = self._native
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


class _Errors:
    """PJRT errors of our own, which the plugin's functions must not be given."""

    def __init__(self, table: Table) -> None:
        self._live: dict[int, tuple[c_void_p, int, bytes]] = {}
        self._functions = abi.ErrorFunctions(
            ctypes.sizeof(abi.ErrorFunctions),
            ctypes.sizeof(c_void_p),
            destroy=abi.Deleter(self._live.pop),
            message=abi.GetMessage(self._message),
            get_code=abi.GetCode(lambda error: self._said(error)[0]),
            for_each_payload=abi.ForEachPayload(lambda *_: None),
        )

        def route(slot: Slot, kind: type[Args], answer: Callable[[Args], object]) -> None:
            def function(args: Args) -> Error:
                if args.error not in self._live and table.has(slot):
                    return table.call(slot, args)
                answer(args)
                return None

            table.provide(slot, kind, function)

        route(Slot.ERROR_DESTROY, abi.ErrorArgs, lambda args: self._live.pop(args.error, None))
        route(Slot.ERROR_MESSAGE, abi.ErrorMessageArgs, lambda args: setattr(args, "message", self._text(args.error)))
        route(Slot.ERROR_GET_CODE, abi.ErrorCodeArgs, lambda args: setattr(args, "code", self._said(args.error)[0]))
        route(Slot.ERROR_FOR_EACH_PAYLOAD, abi.ErrorArgs, lambda args: None)

    def create(self, code: int, message: str) -> int:
        error = c_void_p(ctypes.addressof(self._functions))
        self._live[ctypes.addressof(error)] = error, code, message.encode(errors="replace")
        return ctypes.addressof(error)

    def _said(self, error: int) -> tuple[int, bytes]:
        return self._live[error][1:] if error in self._live else _UNDESCRIBED

    def _text(self, error: int) -> SizedPointer:
        return SizedPointer.of(self._said(error)[1])

    def _message(self, error: int, data: ctypes._Pointer[c_void_p], size: ctypes._Pointer[ctypes.c_size_t]) -> None:
        text = self._text(error)
        data[0], size[0] = text.data, text.size


def _in_capsule(capsule: object) -> int:
    pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    try:
        address: int = pointer(capsule, _CAPSULE_NAME)
    except ValueError:
        raise ShardpassError(f"c_api is a capsule named {_CAPSULE_NAME.decode()}, unlike {capsule!r}") from None
    return address


def _load(library_path: str) -> int:
    try:
        get_api = ctypes.CDLL(library_path, os.RTLD_LAZY).GetPjrtApi
    except OSError as failure:
        raise ShardpassError(f"cannot load the PJRT plugin: {failure}") from None
    except AttributeError:
        raise ShardpassError(f"{library_path} is not a PJRT plugin: it has no GetPjrtApi") from None
    get_api.restype = c_void_p
    address: int | None = get_api()
    if not address:
        raise ShardpassError(f"GetPjrtApi of {library_path} returned no table")
    return address
