"""Keeps what a host sent and what its back end got, in a folder for each program under $SHARDPASS_DUMP."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxlib.mlir import ir

from shardpass import api
from shardpass.errors import Position, ShardpassError
from shardpass.from_jax.custom_partitioning import UnansweredError
from shardpass.mlir.printing import printed
from shardpass.mlir.source import read

VARIABLE = "SHARDPASS_DUMP"
_NAME_LENGTH = 60  # characters of a module's name in that of its folder


class Dump:
    """Each file is written as soon as it is known, so a crash leaves those before it."""

    def __init__(self) -> None:
        self._root, self._name = os.environ.get(VARIABLE), "module"

    def input(self, module: ir.Module) -> None:
        if self._root and "sym_name" in module.operation.attributes:
            self._name = re.sub(r"\W", "_", ir.StringAttr(module.operation.attributes["sym_name"]).value, flags=re.A)
        self._write("input.mlir", lambda: printed(module, enable_debug_info=True))

    def output(self, result: api.Partitioned) -> None:
        self._write("output.mlir", lambda: result.text(debug_info=True))
        self._write("explanation.txt", lambda: f"{result.explain()}\n")

    def unchanged(self, program: bytes) -> None:
        if self._root:
            self._write("output.mlir", lambda: self._as_input(program))

    def failure(self, source: bytes | ir.Module, error: Exception) -> None:
        if isinstance(source, bytes):
            self._write("input.bin", lambda: source)
        self._write("error.txt", lambda: f"{error}\n")

    def _as_input(self, program: bytes) -> str:
        self.input(module := read(program))
        return printed(module, enable_debug_info=True)

    def _write(self, name: str, content: Callable[[], str | bytes]) -> None:
        if not self._root:
            return
        data = content()
        try:
            (self._folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        except OSError as failure:
            message = f"cannot write to the folder that {VARIABLE} names: {failure.strerror}"
            raise ShardpassError(message, Position(self._root)) from None

    @functools.cached_property
    def _folder(self) -> Path:
        """A new one, numbered after those that are there, which other processes may be adding to."""
        root = Path(self._root or "")
        root.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(len(os.listdir(root))):
            with suppress(FileExistsError):
                (folder := root / f"{number:04}-{self._name[:_NAME_LENGTH]}").mkdir()
                break
        return folder


@contextmanager
def dumped(source: bytes | ir.Module) -> Iterator[Dump]:
    dump = Dump()
    try:
        yield dump
    except UnansweredError:  # the host will send the program again
        raise
    except Exception as error:
        dump.failure(source, error)
        raise
