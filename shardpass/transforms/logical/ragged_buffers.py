"""Notes how much of its buffer a ragged product works on, for the estimate.

    %rows = ragged_all_to_all %sent, %room : 16384x4096, 65536x4096
    %y = ragged_dot %rows, %w, %sizes    // on average, a quarter of the rows are in a group

An exchange makes no rows, so the average device gets no more than the smaller buffer holds. Buffers are told by their
length, since their way to a product of the backward pass leads through a loop's stack.
"""

from __future__ import annotations

from shardpass.graph.attrs import Attrs
from shardpass.graph.exchange import is_ragged_exchange
from shardpass.graph.ops import FILLED, Block, walk
from shardpass.rules.ragged import RAGGED_DOTS, ragged_length


def note_filled_shares(body: Block) -> None:
    ops = [op for op in walk(body) if op.manual]
    shares: dict[int, float] = {}
    for op in filter(is_ragged_exchange, ops):
        used, length = sorted(value.shape[0] for value in op.operands[:2])
        shares[length] = max(shares.get(length, 0.0), used / (length or 1))
    for op in ops if shares else ():
        if op.name in RAGGED_DOTS and (share := shares.get(ragged_length(op))):
            op.attrs = Attrs({**op.attrs.by_name, FILLED: share})
