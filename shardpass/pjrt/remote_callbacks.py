"""The callbacks of `custom_partitioning` in another process, which PJRT's Custom_Partitioner extension reaches.

A request that needs them is answered with questions, and comes again with all the answers so far. So the child keeps
no state between messages, and the client holds no lock during a callback, which may itself compile.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from jaxlib import xla_client
from jaxlib.mlir import ir

from shardpass.errors import ShardpassError
from shardpass.from_jax.custom_partitioning import UnansweredError
from shardpass.jax_compat import CustomPartitioner

_ANSWER_FIELDS = 3  # before the operands' shardings


class RemotePartitioner(CustomPartitioner):
    """Takes its answers in order from `answers`, which all calls of a program share."""

    def __init__(self, call: ir.Operation, devices: int, *, propagates: bool, answers: Iterator[bytes]) -> None:
        super().__init__(call, devices, infers=propagates, propagates=propagates)
        self._answers = answers

    def _ask(self, callback: str, **arguments: Any) -> Any:
        shardings: Sequence[Any] = arguments.get("arg_shardings", ())
        count = _ANSWER_FIELDS + len(shardings) * (callback == "partition")
        answer = list(islice(self._answers, count))
        if len(answer) < count:
            result = arguments.get("result_sharding", arguments.get("user_sharding"))
            raise UnansweredError(self._question(callback, shardings, result))
        status, text, gives, *takes = answer
        if status == b"error":
            raise ShardpassError(text.decode(errors="replace"))
        if callback == "partition":
            return text, list(map(_decoded, takes)), _decoded(gives)
        return _decoded(gives) if status == b"ok" else None

    def _question(self, callback: str, operands: Sequence[Any], result: Any) -> list[bytes]:
        fields = [callback.encode(), self._key, self._result.to_serialized_proto()]
        fields += [b"" if result is None else _encoded(result), b"%d" % len(operands)]
        for shape, sharding in zip(self._operands, operands):
            fields += [shape.to_serialized_proto(), _encoded(sharding)]
        return fields


def _encoded(sharding: Any) -> bytes:
    data: bytes = sharding.to_proto().SerializeToString()
    return data


def _decoded(data: bytes) -> Any:
    message = xla_client.OpSharding()
    message.ParseFromString(data)
    return xla_client.HloSharding.from_proto(message)
