"""Random programs against their one-device form. tools/fuzz.py is the long run, and shrinks what fails here."""

import contextlib
from dataclasses import replace

import pytest
from fuzzing.examination import UNJUDGED, Examiner, Failure
from fuzzing.families import FAMILIES
from fuzzing.generation import MACHINES, aimed, fitted, generate
from fuzzing.shrinking import shrink

import shardpass
from shardpass.mlir.source import read
from shardpass.spmd.builder import DeviceBuilder


@pytest.fixture(scope="module")
def examine():
    with contextlib.closing(Examiner()) as examiner:
        yield examiner


def faults(examine, cases):
    outcomes = {case.seed: examine(case) for case in cases}
    judged = {seed: failure for seed, failure in outcomes.items() if not failure or failure.kind != UNJUDGED}
    assert 2 * len(judged) > len(outcomes)
    return {seed: failure for seed, failure in judged.items() if failure}


@pytest.mark.parametrize("family", FAMILIES)
def test_one_family(examine, family):
    first = 1000 * list(FAMILIES).index(family)
    assert faults(examine, (generate(seed, [family]) for seed in range(first, first + 2))) == {}


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_mixed_families(examine, first):
    assert faults(examine, map(generate, range(first, first + 10))) == {}


def test_with_all_that_saves_memory(examine):
    assert faults(examine, (replace(generate(seed), is_squeezed=True) for seed in range(12))) == {}


@pytest.mark.parametrize("machine", MACHINES)
def test_one_machine(examine, machine):
    first = 100_000 + 100 * list(MACHINES).index(machine)
    cases = (aimed(generate(seed, ["dot", "while"]), machine) for seed in range(first, first + 4))
    assert faults(examine, cases) == {}


@pytest.mark.parametrize("machine", ["scheduler", "stream", "async", "torus"])
def test_overlap_pays_on_the_small_machines(machine):
    cases = (aimed(generate(seed, ["dot"]), machine) for seed in range(60))
    assert any("\nSaved " in str(shardpass.partition(case.source, **case.options).explain()) for case in cases)


@pytest.mark.parametrize(
    ("backend", "specialize", "seeds"),
    [("interpreter", False, range(6)), ("interpreter", True, range(6, 12)), ("iree", False, range(5))],
)
def test_other_back_ends(backend, specialize, seeds):
    with contextlib.closing(Examiner(timeout=300, backend=backend)) as examine:
        assert faults(examine, (fitted(generate(seed), backend, specialize) for seed in seeds)) == {}


def dropped_mask(original):
    return lambda self, value, *arguments, **named: value


def wrong_offset(original):
    return lambda self, axes, tile: original(self, axes, tile + 1)


def reversed_permute(original):
    return lambda self, value, pairs, axes: original(self, value, [pair[::-1] for pair in pairs], axes)


@pytest.mark.parametrize(
    ("method", "fault", "families"),
    [
        ("mask_padding", dropped_mask, ["reduce", "dot"]),
        ("offset", wrong_offset, ["iota"]),
        ("permute_devices", reversed_permute, ["roll"]),
    ],
)
def test_a_planted_fault_is_caught(examine, monkeypatch, method, fault, families):
    def is_caught(case):
        right = shardpass.partition(case.source)
        with monkeypatch.context() as patch:
            patch.setattr(DeviceBuilder, method, fault(getattr(DeviceBuilder, method)))
            faulty = shardpass.partition(case.source)
        if str(faulty) == str(right):
            return False
        assert examine.compare(case, right.bytecode()) is None
        failure = examine.compare(case, faulty.bytecode())
        return failure is not None and failure.kind == "wrong"

    assert any(is_caught(generate(seed, families)) for seed in range(30))


@pytest.mark.parametrize("family", ["near_overflow", "zero_divisor", "banded_dot"])
def test_rewrites_that_need_finite_values_are_caught_without_the_users_word(examine, family):
    def is_caught(case):
        careless = shardpass.partition(case.source, assume_finite=True)
        if str(careless) == str(shardpass.partition(case.source)):
            return False
        failure = examine.compare(replace(case, options={}), careless.bytecode())
        return failure is not None and failure.kind == "wrong"

    assert any(is_caught(generate(seed, [family])) for seed in range(100))


@pytest.mark.parametrize(
    "body",
    [
        """%0 = stablehlo.dot_general %one, %row, contracting_dims = [0] x [0]
              : (tensor<1xi32>, tensor<1x4xi32>) -> tensor<4xi32>
           %high = stablehlo.slice %0 [2:4] : (tensor<4xi32>) -> tensor<2xi32>
           %low = stablehlo.slice %0 [0:2] : (tensor<4xi32>) -> tensor<2xi32>
           %sum = stablehlo.add %high, %low : tensor<2xi32>
           %c = stablehlo.constant dense<1> : tensor<i32>
           %r = stablehlo.dynamic_update_slice %0, %sum, %c
              : (tensor<4xi32>, tensor<2xi32>, tensor<i32>) -> tensor<4xi32>""",
        """%0 = stablehlo.dynamic_slice %long, %i, sizes = [9] : (tensor<11xi32>, tensor<i32>) -> tensor<9xi32>
           %r = stablehlo.dynamic_slice %0, %j, sizes = [4] : (tensor<9xi32>, tensor<i32>) -> tensor<4xi32>""",
    ],
    ids=["update in place", "merged slices"],
)
def test_faults_of_xla_do_not_spoil_the_unpartitioned_program(body):
    source = f"""sdy.mesh @m = <["x"=8]>
    func.func @main(%row: tensor<1x4xi32>, %one: tensor<1xi32>, %long: tensor<11xi32>, %i: tensor<i32>, %j: tensor<i32>)
        -> (tensor<4xi32> {{sdy.sharding = #sdy.sharding<@m, [{{"x"}}]>}}) {{
      {body}
      return %r : tensor<4xi32>
    }}"""
    for seed in range(3):
        shardpass.verify(source, seed=seed, optimize=0)


def test_programs_are_valid_varied_and_the_same_for_a_seed():
    cases = [generate(seed) for seed in range(250)]
    for case in cases:
        read(case.source)
    assert {step.family for case in cases for step in case.steps} == set(FAMILIES)
    assert {case.topology.device_count for case in cases} == {2, 3, 4, 6, 8, 12}
    assert {case.options.get("target") for case in cases} == {None, *MACHINES.values()}
    assert {case.options.get("assume_finite") for case in cases} == {None, True}
    text = "".join(case.source for case in cases)
    features = ["unreduced=", "{unreduced}", "maximal", "device_ids", '":(1)', "?}", "x0x", "manual_computation"]
    assert [feature for feature in [*features, "SPMDFullToShardShape"] if feature not in text] == []
    assert generate(7) == cases[7]


def test_shrinking_keeps_only_what_the_failure_needs():
    def fails(case):
        read(case.source)
        return Failure("wrong", "") if "stablehlo.reverse" in case.source else None

    case = next(case for case in map(generate, range(999)) if len(case.steps) > 3 and case.options and fails(case))
    small, _ = shrink(case, fails(case), fails, budget=500)
    assert fails(small)
    assert (len(small.steps), len(small.results), small.options) == (1, 1, {})
    assert not any(port.sharding for port in small.arguments + small.results)
