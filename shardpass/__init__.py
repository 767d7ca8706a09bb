"""A stand-alone SPMD partitioner for StableHLO.

`partition` turns a module with sharding annotations into the one program that every device runs.
"""

import importlib

TYPE_CHECKING = False  # not typing's: until this file is imported, a command cannot settle what Ctrl-C does
if TYPE_CHECKING:
    from shardpass.api import Partitioned, partition, run_passes
    from shardpass.errors import Position, Remark, ShardpassError
    from shardpass.measuring import measure
    from shardpass.pipeline import Pass
    from shardpass.planning import ShardingPlan, analyze, plan
    from shardpass.rules.registration import DeviceCall, Tile, register_custom_call
    from shardpass.target.target import Link
    from shardpass.verification import VerificationError, verify

__version__ = "0.2.0"
__all__ = [
    "DeviceCall",
    "Link",
    "Partitioned",
    "Pass",
    "Position",
    "Remark",
    "ShardingPlan",
    "ShardpassError",
    "Tile",
    "VerificationError",
    "analyze",
    "measure",
    "partition",
    "plan",
    "register_custom_call",
    "run_passes",
    "verify",
]

# Each name's module is imported on first use, so that importing shardpass loads neither jaxlib nor jax.
_HOMES = {
    "DeviceCall": "rules.registration",
    "Link": "target.target",
    "Partitioned": "api",
    "Pass": "pipeline",
    "Position": "errors",
    "Remark": "errors",
    "ShardingPlan": "planning",
    "ShardpassError": "errors",
    "Tile": "rules.registration",
    "VerificationError": "verification",
    "analyze": "planning",
    "measure": "measuring",
    "partition": "api",
    "plan": "planning",
    "register_custom_call": "rules.registration",
    "run_passes": "api",
    "verify": "verification",
}

if not TYPE_CHECKING:  # hidden, or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "errors":
            return importlib.import_module("shardpass.errors")
        if name not in _HOMES:
            raise AttributeError(f"module 'shardpass' has no attribute {name!r}")
        return getattr(importlib.import_module(f"shardpass.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
