"""Names what runs a per-device program: a back end of ours, or a PJRT plugin."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from shardpass.errors import ShardpassError

BuiltIn: TypeAlias = Literal["xla", "interpreter", "iree"]
PluginOptions: TypeAlias = Mapping[str, str | int | float | bool]


@dataclass(frozen=True, slots=True)
class Plugin:
    """Its shared library, and the options with which its client is created."""

    path: str
    options: tuple[tuple[str, str | int | float | bool], ...] = ()


BackEnd: TypeAlias = BuiltIn | Plugin


def back_end_of(given: str | os.PathLike[str], options: PluginOptions | None = None) -> BackEnd:
    if (built_in := next((name for name in get_args(BuiltIn) if name == given), None)) is None:
        if not isinstance(given, str | os.PathLike) or not os.path.isfile(given):
            known = ", ".join(get_args(BuiltIn))
            raise ShardpassError(f"backend is one of {known}, or the path of a PJRT plugin, not {str(given)!r}")
        return Plugin(os.path.abspath(given), tuple((options or {}).items()))
    if options:
        raise ShardpassError(f"only a plugin takes options, and {given} is none")
    if given == "iree" and importlib.util.find_spec("iree") is None:
        raise ShardpassError("IREE is not installed: pip install iree-base-compiler iree-base-runtime")
    name: BuiltIn = built_in
    return name


def needs_control(backend: BackEnd | None) -> bool:
    """Whether it must first get the unpartitioned program right, since it is not the judge of that."""
    return backend == "iree" or isinstance(backend, Plugin)


def title_of(backend: BackEnd | None) -> str:
    return "the plugin" if isinstance(backend, Plugin) else "IREE" if backend == "iree" else f"the back end {backend}"
