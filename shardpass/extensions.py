"""Loading outside code, which registers its passes and rules as it is imported."""

from __future__ import annotations

import functools
import importlib
import os
import sys

from shardpass.errors import Position, ShardpassError

ENTRY_POINT_GROUP = "shardpass.extensions"


def is_file(target: str) -> bool:
    return target.endswith(".py") or os.sep in target


def load(target: str) -> None:
    """Import a module by its name, or a Python file by its path."""
    try:
        if is_file(target):
            _import_file(target)
        else:
            importlib.import_module(target)
    except Exception as failure:
        raise _failed(target, failure) from failure


@functools.cache
def load_installed() -> None:
    """Import the module of every entry point in our group, once."""
    if not _any_declared():
        return
    from importlib.metadata import entry_points

    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            entry.load()
        except Exception as failure:
            raise _failed(entry.value, failure) from failure


def _any_declared() -> bool:
    """Importing importlib.metadata would add a tenth to a short run, so look first whether it has anything to find."""
    for folder in sys.path:
        if not os.path.isdir(folder or "."):
            continue
        try:
            distributions = [name for name in os.listdir(folder or ".") if name.endswith((".dist-info", ".egg-info"))]
        except OSError:
            continue
        for name in distributions:
            try:
                with open(os.path.join(folder, name, "entry_points.txt"), "rb") as declared:
                    if ENTRY_POINT_GROUP.encode() in declared.read():
                        return True
            except OSError:
                continue
    return False


def _import_file(path: str) -> None:
    from importlib.machinery import SourceFileLoader
    from importlib.util import module_from_spec, spec_from_loader

    name = f"shardpass_extension:{os.path.realpath(path)}"
    if name in sys.modules:
        return
    loader = SourceFileLoader(name, path)
    spec = spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module = module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _failed(target: str, failure: Exception) -> ShardpassError:
    return ShardpassError(f"cannot load the extension: {type(failure).__name__}: {failure}", Position(target))
