"""Getting between JAX and its back ends."""

from __future__ import annotations

import functools
import hashlib
import inspect
import threading
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from jaxlib import xla_client
from jaxlib.mlir import ir

from shardpass.errors import ShardpassError
from shardpass.jax_compat.interface import CompileError, bound, private

Arguments = dict[str, Any]


class Rewrite(Protocol):
    """What happens to a program and its serialised compile options. It must be hashable."""

    def before_cache(self, module: ir.Module, options: bytes) -> ir.Module:
        """The module by which the persistent cache is searched."""

    def key(self) -> str:
        """All else that decides what `after_cache` gives."""

    def after_cache(self, module: ir.Module, options: bytes) -> tuple[ir.Module, bytes]:
        """What the back end gets, if the cache has nothing."""


_installing = threading.Lock()
_current_rewrite: Any = None
_before_plugin: Callable[[ir.Module, bytes], ir.Module] | None = None
_plugin_key: Callable[[], str] = str


def backends_started() -> bool:
    return bool(private("jax._src.xla_bridge:backends_are_initialized")())


def has_backend(name: str) -> bool:
    return name in private("jax._src.xla_bridge:_backend_factories")


def register_plugin(
    name: str,
    capsule: object,
    keywords: Mapping[str, Any],
    before: Callable[[ir.Module, bytes], ir.Module],
    key: Callable[[], str],
) -> None:
    """Its programs for several devices pass through `before` ahead of JAX's persistent cache.

    That cache's key gets what `key` gives at each compilation, as JAX reads a platform's version only once.
    """
    global _before_plugin, _plugin_key
    register = bound("jax._src.xla_bridge:register_plugin", name, c_api=capsule, **keywords)
    register_profiler = private("jax._src.lib:_profiler.register_plugin_profiler")
    _intercept_compilation()
    _before_plugin, _plugin_key = before, key
    register()
    register_profiler(capsule)  # JAX does this only for a plugin that it loads by its path


def rewriting_programs(rewrite: Rewrite) -> AbstractContextManager[None]:
    """A context in which this thread's programs for several devices pass through `rewrite` before they compile.

    `rewrite` itself is in the key of JAX's caches in memory.
    """
    _intercept_compilation()
    context: AbstractContextManager[None] = _current_rewrite(rewrite)
    return context


def record_sharding_inspections(callbacks: MutableMapping[bytes, Callable[[Any], object]]) -> None:
    """From now on, enter each callback of `inspect_array_sharding` under the backend_config of its custom call."""
    original = inspect.unwrap(private("jaxlib.xla_client:encode_inspect_sharding_callback"))

    @functools.wraps(original)
    def encode(callback: Callable[[Any], object]) -> bytes:
        key: bytes = original(callback)
        callbacks[key] = callback
        return key

    xla_client.encode_inspect_sharding_callback = encode


def _intercept_compilation() -> None:
    global _current_rewrite
    with _installing:
        if _current_rewrite is not None:
            return
        cached = private("jax._src.compiler:compile_or_get_cached", "backend", "computation", "compile_options")
        afresh = private("jax._src.compiler:backend_compile_and_load", "module", "options")
        key = private("jax._src.cache_key:get", "backend", "compile_options")
        _current_rewrite = private("jax:make_user_context")(None)
        private("jax._src:compiler").compile_or_get_cached = _around(cached, _before_cache)
        private("jax._src:compiler").backend_compile_and_load = _around(afresh, _after_cache)
        private("jax._src:cache_key").get = _around(key, _cache_key)


def _around(original: Callable[..., Any], ours: Callable[[Arguments, Callable[[], Any]], Any]) -> Callable[..., Any]:
    """`ours` gets the arguments by name, as their order differs between releases. It may change them first."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        return ours(given.arguments, lambda: original(*given.args, **given.kwargs))

    return replacement


def _rewrite_for(options: Any) -> Rewrite | None:
    rewrite: Rewrite | None = _current_rewrite.value if options.num_partitions > 1 else None
    return rewrite


def _is_ours(backend: Any) -> bool:
    return _before_plugin is not None and "\nshardpass " in backend.platform_version


def _before_cache(arguments: Arguments, call: Callable[[], Any]) -> Any:
    module, options = arguments["computation"], arguments["compile_options"]
    if rewrite := _rewrite_for(options):
        arguments["computation"] = rewrite.before_cache(module, options.SerializeAsString())
    elif options.num_partitions > 1 and _before_plugin and _is_ours(arguments["backend"]):
        try:
            arguments["computation"] = _before_plugin(module, options.SerializeAsString())
        except ShardpassError as error:
            raise CompileError(error.message, error.position) from None
    return call()


def _after_cache(arguments: Arguments, call: Callable[[], Any]) -> Any:
    if rewrite := _rewrite_for(options := arguments["options"]):
        arguments["module"], serialized = rewrite.after_cache(arguments["module"], options.SerializeAsString())
        arguments["options"] = xla_client.CompileOptions.ParseFromString(serialized)
    return call()


def _cache_key(arguments: Arguments, call: Callable[[], str]) -> str:
    own, rewrite = call(), _rewrite_for(arguments["compile_options"])
    ours = (rewrite.key() if rewrite else "") + (_plugin_key() if _is_ours(arguments["backend"]) else "")
    name = own.rpartition("-")[0]  # the key is a file's name, so it must not grow
    return f"{name}-{hashlib.sha256((own + ours).encode()).hexdigest()}" if ours else own
