"""Random programs against their one-device form. tools/fuzz.py is the long run, and shrinks what fails here."""

import contextlib

import pytest
from fuzzing.examination import UNJUDGED, Examiner, Failure
from fuzzing.families import FAMILIES
from fuzzing.generation import generate
from fuzzing.shrinking import shrink

from shardpass.source import read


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


def test_programs_are_valid_varied_and_the_same_for_a_seed():
    cases = [generate(seed) for seed in range(250)]
    for case in cases:
        read(case.source)
    assert {step.family for case in cases for step in case.steps} == set(FAMILIES)
    assert {case.topology.device_count for case in cases} == {2, 3, 4, 6, 8, 12}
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
