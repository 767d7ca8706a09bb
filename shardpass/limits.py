"""Bounds on the input, far above real use, and the room that a run needs below them."""

from __future__ import annotations

import gc
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from shardpass.errors import ShardpassError, refusing_binary_text

MAX_FILE_BYTES = 4 << 30
MAX_STREAM_BYTES = 1 << 30  # a pipe must be read to be measured, so its bound is also a bound on memory
MAX_NESTING = 1000  # brackets; MLIR's parser recurses on them, and a stack overflow cannot be caught
MAX_ALIAS_EXPANSION = 10_000_000  # the aliases that one alias stands for, counting repeats
MAX_DEVICES = 1 << 20
MAX_INLINED_OPS = 2_000_000

_RECURSION_LIMIT = 30 * MAX_NESTING
_ALLOCATIONS_BETWEEN_COLLECTIONS = 5_000_000
_WORTH_AGEING, _AGED_BETWEEN_COLLECTIONS = 20_000, 500_000
# Bytes of input. A graph is cyclic, so its MLIR context goes only in a collection, and the collector cannot see how
# much a context holds. Reading this much takes several times as long as a collection.
_READ_BETWEEN_COLLECTIONS = 1 << 25

_CHUNK = 1 << 22
_STRUCTURE = b'()[]{}<>"/\n'
_NOT_STRUCTURE = bytes(set(range(256)) - set(_STRUCTURE))
_ARROW = re.compile(rb"->")  # removes them in half the time of `bytes.replace`
_STRING_OR_COMMENT = re.compile(rb'"[^"\n]*"|//[^\n]*')
_ALIAS_DEFINITION = re.compile(rb"\n([#!][\w$]+) *=([^\n]*)")
_ALIAS = re.compile(rb"[#!][\w$]+")


def check_nesting(text: bytes) -> None:
    """Refuse MLIR text whose brackets or aliases nest deeper than `MAX_NESTING`, at a few nanoseconds a byte."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    skeleton = _STRING_OR_COMMENT.sub(b"", _ARROW.sub(b"", text).translate(None, _NOT_STRUCTURE))
    # Angles are counted apart, so that the `>` of a comparison cannot close a real bracket.
    if _depth(skeleton, b"([{", b")]}") + _depth(skeleton, b"<", b">") > MAX_NESTING:
        raise ShardpassError(f"brackets nest more than {MAX_NESTING} deep, which is the limit")
    _check_aliases(text)


def _check_aliases(text: bytes) -> None:
    """Aliases nest without brackets, and by naming another twice each can double in size."""
    expansions: dict[bytes, tuple[int, int]] = {}
    for name, value in _ALIAS_DEFINITION.findall(text):
        depth = size = 1
        for used in _ALIAS.findall(value):
            used_depth, used_size = expansions.get(used, (0, 0))
            depth, size = max(depth, used_depth + 1), size + used_size
        if depth > MAX_NESTING or size > MAX_ALIAS_EXPANSION:
            raise ShardpassError(
                f"the alias {name.decode()} expands past the limit of {MAX_NESTING} levels "
                f"or {MAX_ALIAS_EXPANSION:,} parts"
            )
        expansions[name] = depth, size


def _depth(skeleton: bytes, openers: bytes, closers: bytes) -> int:
    """The deepest nesting, or some depth past the limit. A closer with nothing to close is ignored."""
    import numpy as np

    table = bytes.maketrans(openers + closers, b"\x01" * len(openers) + b"\xff" * len(closers))
    steps = np.frombuffer(skeleton.translate(table, _STRUCTURE.translate(None, openers + closers)), np.int8)
    current = deepest = 0
    for start in range(0, len(steps), _CHUNK):
        depths = current + steps[start : start + _CHUNK].cumsum(dtype=np.int32)
        if depths.min() < 0:
            depths -= np.minimum.accumulate(np.minimum(depths, 0))
        current, deepest = int(depths[-1]), max(deepest, int(depths.max()))
        if deepest > MAX_NESTING:
            break
    return deepest


class _Headroom:
    """The interpreter's settings are shared by all threads: the first run in changes them, the last out restores."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs = self._aged = self.bytes_read = 0
        self._saved = sys.getrecursionlimit(), gc.get_threshold()

    def enter(self) -> None:
        with self._lock:
            if not self._runs:
                if self.bytes_read > _READ_BETWEEN_COLLECTIONS and gc.isenabled():
                    self.bytes_read = self._aged = 0
                    gc.collect()
                recursion, thresholds = self._saved = sys.getrecursionlimit(), gc.get_threshold()
                sys.setrecursionlimit(max(recursion, _RECURSION_LIMIT))
                # Rare rather than off, so that runs which always overlap still collect.
                if thresholds[0]:
                    gc.set_threshold(max(thresholds[0], _ALLOCATIONS_BETWEEN_COLLECTIONS))
            self._runs += 1

    def leave(self) -> None:
        with self._lock:
            self._runs -= 1
            if not self._runs:
                recursion, thresholds = self._saved
                self._age_objects()
                gc.set_threshold(*thresholds)
                sys.setrecursionlimit(recursion)

    def _age_objects(self) -> None:
        """Most of what a run has made is still alive, so move it to the oldest generation without scanning it.

        The collector does not count those, so once they are many they get a full collection here.
        """
        young = gc.get_count()[0]
        if young < _WORTH_AGEING or not gc.isenabled() or gc.get_freeze_count():
            return
        if self._aged > _AGED_BETWEEN_COLLECTIONS:
            self._aged = 0
            gc.collect()
        else:
            gc.freeze()
            gc.unfreeze()
        self._aged += young


_HEADROOM = _Headroom()


def count_input(size: int) -> None:
    """These bytes now lie in an MLIR context."""
    _HEADROOM.bytes_read += size


@contextmanager
def headroom() -> Iterator[None]:
    """Allow recursion as deep as regions may nest, and keep the garbage collector from rescanning a growing graph."""
    _HEADROOM.enter()
    try:
        with refusing_binary_text():
            yield
    except RecursionError:
        raise ShardpassError(f"regions and calls nest more than {MAX_NESTING} deep, which is the limit") from None
    finally:
        _HEADROOM.leave()
