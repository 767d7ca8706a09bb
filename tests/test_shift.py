"""The shift planner, against brute force and against the least that any plan could send."""

import math
import random
from collections import Counter

import pytest
from annotated import module, tensor

import shardpass
from shardpass.spmd.shift_planner import Segment, plan_rounds, total_length


def mapping(run):
    return {run.start + k * run.step: run.source + k * run.stride for k in range(run.length)}


def draw_segment(rng):
    stride = rng.choice([1, 1, 2, 3, 4, 6]) * rng.choice([1, 1, -1])
    return Segment(rng.randint(-5, 20), rng.randint(0, 12), rng.randint(-5, 30), rng.choice([1, 1, 2, 3, 4]), stride)


def test_a_composed_segment_maps_as_its_parts_do():
    rng = random.Random(0)
    for _ in range(5000):
        outer, inner = draw_segment(rng), draw_segment(rng)
        below = mapping(inner)
        assert mapping(outer.after(inner)) == {at: below[via] for at, via in mapping(outer).items() if via in below}


def test_a_clipped_run_keeps_what_lands_inside():
    rng = random.Random(1)
    for _ in range(2000):
        run, low, high = draw_segment(rng), rng.randint(-5, 30), rng.randint(-5, 40)
        kept = {at: source for at, source in mapping(run).items() if low <= at < high}
        assert mapping(run.clipped(low, high)) == kept
        assert run.clipped(low, high).sources() == ((min(kept.values()), max(kept.values()) + 1) if kept else None)


def lacking(needs, tile):
    """Every (owner, shard, position) that a shard needs and does not hold."""
    wanted = ({at for low, high in intervals for at in range(low, high)} for intervals in needs)
    return sorted((at // tile, shard, at) for shard, own in enumerate(wanted) for at in own if at // tile != shard)


def least(needs, tile):
    """A shard receives one message a round, and sends one."""
    missing = lacking(needs, tile)
    return max((load for end in (0, 1) for load in Counter(each[end] for each in missing).values()), default=0)


def windows(shards, size, pitch, start, length):
    return [[(max(0, j * pitch + start), min(size, j * pitch + start + length))] for j in range(shards)]


@pytest.mark.parametrize("launch", [math.inf, 2, 0])
def test_a_plan_sends_just_what_is_lacking_and_stays_near_the_bound(launch):
    rng, lengths, bounds = random.Random(2), 0, 0
    for _ in range(500):
        shards, size = rng.randint(1, 9), rng.randint(1, 90)
        tile, needs = -(-size // shards), [[] for _ in range(shards)]
        for _ in range(rng.choice([1, 1, 2, 3])):
            pitch = rng.randint(1, 2 * tile)
            for own, more in zip(needs, windows(shards, size, pitch, rng.randint(-9, 9), pitch + rng.randint(0, 4))):
                own += more
        rounds = plan_rounds(needs, size, tile, launch)
        sent = [(m.sender, m.receiver, at) for each in rounds for m in each.messages for at in range(m.start, m.stop)]
        assert sorted(sent) == lacking(needs, tile)
        for length, _, messages in rounds:
            assert len({m.sender for m in messages}) == len({m.receiver for m in messages}) == len(messages)
            assert length == max(m.stop - m.start for m in messages)
        assert least(needs, tile) <= total_length(rounds) <= 2 * least(needs, tile)
        lengths, bounds = lengths + total_length(rounds), bounds + least(needs, tile)
    assert lengths <= bounds * (1.15 if launch == math.inf else 1.08)


@pytest.mark.parametrize("shards", [2, 3, 8])
@pytest.mark.parametrize(("before", "after"), [(1, 0), (1, 1), (2, 3), (5, 5)])
def test_a_halo_meets_the_bound(shards, before, after):
    needs = windows(shards, 5 * shards, 5, -before, 5 + before + after)
    assert total_length(plan_rounds(needs, 5 * shards, 5)) == least(needs, 5)


@pytest.mark.parametrize("shift", range(1, 40, 3))
def test_a_roll_meets_the_bound(shift):
    needs = [[(at % 40, at % 40 + 1) for at in range(5 * j + shift, 5 * j + shift + 5)] for j in range(8)]
    assert total_length(plan_rounds(needs, 40, 5)) == least(needs, 5)


WIDTH = 256  # rows so long that bytes outweigh launches


def rows(count):
    return f"tensor<{count}x{WIDTH}xi32>"


def program(size, shards, lines, result):
    split = '{sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>}'
    return f"""
    sdy.mesh @m = <["x"={shards}]>
    func.func @main(%v0: {rows(size)} {split}, %w: {rows(size)} {split}, %fill: tensor<i32>)
        -> ({rows(result)} {split}) {{
      {" ".join(lines)}
      return %v{len(lines)} : {rows(result)}
    }}"""


def draw_chain(rng, size):
    """Ops that each read the one before, and for each row of the last: the argument and row that it is, or None."""
    lines, origins = [], [("v", at) for at in range(size)]
    for i in range(rng.randint(1, 4)):
        n, kind = len(origins), rng.choice(["slice", "pad", "reverse", "concatenate"])
        if kind == "slice":
            start, step = rng.randrange(n // 2 + 1), rng.choice([1, 1, 2, 3])
            origins = origins[start::step]
            text = f"%v{i} [{start}:{n}:{step}, 0:{WIDTH}] : ({rows(n)})"
        elif kind == "pad":
            low, high, gap = rng.randint(0, 5), rng.randint(0, 5), rng.choice([0, 0, 1])
            origins = [None] * low + [each for row in origins for each in [None] * gap + [row]][gap:] + [None] * high
            text = f"%v{i}, %fill, low = [{low}, 0], high = [{high}, 0], interior = [{gap}, 0]"
            text += f" : ({rows(n)}, tensor<i32>)"
        elif kind == "reverse":
            origins, text = origins[::-1], f"%v{i}, dims = [0] : ({rows(n)})"
        else:
            origins, text = (
                origins + [("w", at) for at in range(size)],
                f"%v{i}, %w, dim = 0 : ({rows(n)}, {rows(size)})",
            )
        lines.append(f"%v{i + 1} = stablehlo.{kind} {text} -> {rows(len(origins))}")
    return lines, origins


@pytest.mark.parametrize("seed", range(20))
def test_a_chain_is_right_and_moves_little_more_than_it_must(seed):
    rng = random.Random(seed)
    size, shards = rng.randint(12, 50), rng.choice([3, 4, 6])
    lines, origins = draw_chain(rng, size)
    source = program(size, shards, lines, len(origins))
    result = shardpass.partition(source)
    shardpass.verify(source, result)

    held, made = -(-size // shards), -(-len(origins) // shards)
    moves = {
        (row[1] // held, at // made, row) for at, row in enumerate(origins) if row and row[1] // held != at // made
    }
    bound = max((load for end in (0, 1) for load in Counter(move[end] for move in moves).values()), default=0)
    assert result.costs.bytes <= 1.5 * bound * WIDTH * 4


def test_the_operands_of_a_concatenation_share_rounds():
    source = program(
        32, 8, [f"%v1 = stablehlo.concatenate %v0, %w, dim = 0 : ({rows(32)}, {rows(32)}) -> {rows(64)}"], 64
    )
    result = shardpass.partition(source)
    shardpass.verify(source, result)
    assert result.costs.bytes == 8 * WIDTH * 4


def test_a_strided_slice_sends_only_its_own_rows():
    source = program(64, 4, [f"%v1 = stablehlo.slice %v0 [17:64:3, 0:{WIDTH}] : ({rows(64)}) -> {rows(16)}"], 16)
    result = shardpass.partition(source)
    shardpass.verify(source, result)
    assert result.costs.bytes <= 6 * WIDTH * 4


@pytest.mark.parametrize(
    ("shape", "amounts"),
    [
        ((2, 4), "low = [-1, 0], high = [-1, 0], interior = [2, 0]"),
        ((4, 4), "low = [-2, -4], high = [-1, 4], interior = [1, 0]"),
    ],
)
def test_a_pad_that_crops_every_element_and_keeps_the_shape(shape, amounts):
    type = tensor(shape)
    body = f"%y0 = stablehlo.pad %x0, %x1, {amounts} : ({type}, tensor<f32>) -> {type}"
    shardpass.verify(module((2,), [(type, "a,"), ("tensor<f32>", None)], [(type, "a,")], body))
