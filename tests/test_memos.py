"""What is kept from one program for the next: it saves work, changes no output, and stays within its bounds."""

import dataclasses
import gc
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from annotated import module, tensor

import shardpass
from shardpass.graph.ops import Op
from shardpass.placement.layout import Annotation
from shardpass.rules.rule import Arithmetic, Flow, Parallel, Reduced, Rule
from shardpass.solve import memos
from shardpass.solve.strategies import Strategies
from shardpass.spmd.moves import MoveSearch

TESTDATA = Path(__file__).parents[1] / "testdata"
TRAIN_STEP = TESTDATA / "train_fsdp.mlir"
OPTIONS = (
    {},
    {"target": "h100"},
    {"target": "minimal"},
    {"per_axis_collectives": True},
    {"links": {"a": shardpass.Link(1e9, 1e-5)}},
    {"links": {"b": shardpass.Link(1e9, 1e-5)}},
    {"reassociate": False},
)


@pytest.fixture(autouse=True)
def nothing_kept(monkeypatch):
    monkeypatch.setattr(memos, "_kept", {})


def product(mesh, size, function="tanh"):
    type = tensor((size, size))
    body = f"""%0 = stablehlo.dot %x0, %x1 : ({type}, {type}) -> {type}
        %1 = stablehlo.{function} %0 : {type}
        %y0 = stablehlo.reverse %1, dims = [0] : {type}"""
    return module(mesh, [(type, "a,b"), (type, "a,b")], [(type, "ba,")], body)


def jobs():
    meshes = ((2, 4), (4, 2), (2, 2, 2))
    texts = [product(mesh, size, name) for mesh in meshes for size in (10, 512) for name in ("tanh", "negate")]
    return [(text, options) for text in texts for options in OPTIONS]


def output(job):
    return str(shardpass.partition(job[0], **job[1]))


def alone(job):
    memos._kept.clear()
    return output(job)


def test_no_output_depends_on_earlier_programs_or_on_other_threads():
    every = jobs() + [(path, {}) for path in sorted(TESTDATA.glob("*.mlir"))]
    random.Random(0).shuffle(every)
    expected = list(map(alone, every))
    assert list(map(output, every)) == expected
    memos._kept.clear()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            twice = list(pool.map(output, [job for job in every for _ in range(2)]))
    finally:
        sys.setswitchinterval(interval)
    assert twice[::2] == twice[1::2] == expected


@pytest.mark.parametrize("options", [{}, {"target": "h100"}])
def test_like_ops_are_not_worked_out_again(monkeypatch, options):
    work = []

    def noting(method):
        return lambda self, *arguments: work.append(self) or method(self, *arguments)

    monkeypatch.setattr(MoveSearch, "run", noting(MoveSearch.run))
    monkeypatch.setattr(Strategies, "_evaluated", noting(Strategies._evaluated))
    shardpass.partition(product((2, 4), 64, "tanh"), **options)
    assert {type(each) for each in work} == {MoveSearch, Strategies}
    work.clear()
    shardpass.partition(product((2, 4), 64, "sine"), **options)
    assert work, "the price of a reverse comes from its own code"
    assert all(isinstance(each, Strategies) and each.rule.moves for each in work)


def test_nothing_of_a_program_is_kept():
    def ops():
        gc.collect()
        return {id(each) for each in gc.get_objects() if isinstance(each, Op)}

    before = ops()
    shardpass.partition(TRAIN_STEP)
    assert sum(each.entries for each in memos._kept.values()) > 100
    assert ops() <= before


def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(memos, "MAX_ENTRIES", 500)
    held = []
    for size in range(8, 200, 8):
        shardpass.partition(product((2, 4), size))
        held.append(sum(each.entries for each in memos._kept.values()))
    assert 250 < max(held) <= 500
    monkeypatch.setattr(memos, "MAX_ENTRIES", 10**9)
    for size in range(2, 20):
        shardpass.partition(product((size, 2), 8))
    assert len(memos._kept) == 8


def test_an_automatic_plan_does_not_rename_the_mesh_of_another_program():
    type = tensor((4096, 4096))
    text = f"""module attributes {{mhlo.num_partitions = 8 : i32}} {{
      func.func @main(%a: {type}, %b: {type}) -> {type} {{
        %0 = stablehlo.dot %a, %b : ({type}, {type}) -> {type}
        return %0 : {type} }} }}"""
    before = shardpass.partition(text, target="h100").argument_shardings
    assert shardpass.partition(text, target="h100", auto=True).argument_shardings != before
    assert shardpass.partition(text, target="h100").argument_shardings == before


def test_every_field_of_a_rule_counts_in_its_likeness():
    i, j = Parallel(4), Parallel(4)
    plain = Rule([(i, j)], [(i, j)])
    others = {
        "operands": [(j, i)],
        "results": [(i, Reduced(4))],
        "lower": lambda site: (),
        "flow": Flow.NEVER,
        "linear": [{0}],
        "arithmetic": Arithmetic.NONE,
        "combiner": "maximum",
        "accumulates": {0},
        "divisor": 0,
        "flops": 1.0,
        "is_product": False,
        "sends": True,
        "pace": 0.5,
        "hides_work": True,
        "stays_spread": True,
        "cheap": True,
        "alternatives": [plain],
        "advice": "is slow",
        "annotation": Annotation.unconstrained(2),
        "unreduced": ((), (object(),)),
        "once": True,
    }
    assert others.keys() == {each.name for each in dataclasses.fields(Rule) if each.init}
    assert dataclasses.replace(plain).likeness == plain.likeness
    for name, value in others.items():
        assert dataclasses.replace(plain, **{name: value}).likeness != plain.likeness, name


def test_the_contexts_of_dropped_results_do_not_pile_up():
    source = f"// {'x' * (12 << 20)}\n{(TESTDATA / 'sine.mlir').read_text()}"
    contexts, thresholds = [], gc.get_threshold()
    gc.set_threshold(1 << 30)  # as in a large process, where a full collection is rare
    try:
        for _ in range(9):
            contexts.append(weakref.ref(shardpass.partition(source).module.context))
        assert sum(context() is not None for context in contexts) <= 3
    finally:
        gc.set_threshold(*thresholds)
