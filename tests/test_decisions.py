"""The objective, the chooser, and the promise that a program is chosen by the figure of the code that is emitted."""

from contextlib import contextmanager
from pathlib import Path

import pytest
from workloads import cache
from workloads.bare import without_annotations
from workloads.full_size import FULL_SIZE

import shardpass
from shardpass.mlir.source import read
from shardpass.options import Options
from shardpass.passes import partition
from shardpass.pipeline import PIPELINE, available, create, default_passes
from shardpass.program import Program
from shardpass.transforms.proposal import Proposal
from shardpass.tune.choosing import choose
from shardpass.tune.evaluation import Decided
from shardpass.tune.objective import Figures, Objective

ROOT = Path(__file__).parents[1]
GB = 10**9
H100 = Options(target="h100").make_target()
OLD = Figures(100.0, 10.0, 10 * GB)


@pytest.mark.parametrize(
    ("new", "budget", "is_better"),
    [
        (Figures(98, 10, 10 * GB), None, True),
        (Figures(99.5, 10, 10 * GB), None, False),  # within the least gain
        (Figures(99.5, 10, 8 * GB), None, True),  # but much leaner
        (Figures(100.5, 10, 1 * GB), None, False),
        (Figures(101, 0, 10 * GB), None, True),  # the back end would wait longer than the simulation
        (Figures(85, 10, 15 * GB), None, False),  # half as much memory again costs a fifth of the step
        (Figures(75, 10, 15 * GB), None, True),
        (Figures(95, 10, 15 * GB), 20 * GB, True),  # below a budget, memory is free
        (Figures(1, 0, 21 * GB), 20 * GB, False),
        (Figures(900, 0, 9 * GB), 9 * GB, True),  # fitting comes first
        (Figures(900, 0, 9 * GB), 1 * GB, True),
        (Figures(900, 0, 9.9 * GB), 1 * GB, False),  # neither fits, and the saving is within the error
    ],
)
def test_the_objective_weighs_time_against_memory(new, budget, is_better):
    assert Objective.of(H100, budget, is_planning=False).prefers(new, OLD, least_gain=0.01) == is_better


def test_a_proposer_is_told_the_best_so_far():
    told = []

    def proposals():
        for seconds in (90, 95, 70):
            best = yield Proposal(OLD._replace(seconds=seconds), f"to {seconds}")
            told.append(best.seconds)

    winner, savings = choose(OLD, proposals(), Objective.of(H100, None, is_planning=False))
    assert (winner.seconds, told) == (70, [90, 90, 70])
    assert [(each.what, each.seconds) for each in savings] == [("to 90", 10), ("to 70", 20)]


def run(source, stepwise, **options):
    """The result, and the seconds by which each deciding pass chose."""
    program, figures = Program(read(source), Options(**options)), {}

    @contextmanager
    def noting(each):
        yield
        if isinstance(program.stage, Decided):
            figures[each.name] = program.stage.winner.seconds

    program.run(default_passes(program.options), noting, stepwise)
    return shardpass.Partitioned(program), figures


# Without their annotations, the train steps of the language model differ mainly in whether they scan, and in size.
DISTINCT = [name for name in FULL_SIZE if not name.startswith(("train_8b", "train_70b"))]
DISTINCT += ["train_8b_fsdp", "train_8b_scan_64_devices", "train_8b_accumulated"]


@pytest.mark.parametrize(
    ("decision", "name"), [*(("restructure", name) for name in FULL_SIZE), *(("auto-shard", name) for name in DISTINCT)]
)
def test_a_plan_is_chosen_by_the_estimate_of_what_is_emitted(name, decision, monkeypatch):
    """Stepwise, the passes after the decision make the emitted code afresh."""
    monkeypatch.setattr(Program, "verifies_each", False)
    (path,) = cache.modules([f"{name}.sdy"])
    auto = decision == "auto-shard"
    result, figures = run(without_annotations(path) if auto else path, stepwise=True, target="h100", auto=auto)
    assert figures[decision] == pytest.approx(result.estimate.seconds, rel=0.02)


@pytest.mark.parametrize("options", [{"target": "h100"}, {"target": "h100", "auto": True}, {"memory_budget": 10**5}])
def test_the_code_of_the_winner_is_kept(options, monkeypatch):
    lowered, lower = [], partition.lower
    monkeypatch.setattr(partition, "lower", lambda *arguments: lowered.append(1) or lower(*arguments))
    kept, _ = run(ROOT / "testdata" / "train_fsdp.mlir", stepwise=False, **options)
    once = len(lowered)
    again, _ = run(ROOT / "testdata" / "train_fsdp.mlir", stepwise=True, **options)
    assert len(lowered) - once > once
    assert (str(kept), kept.estimate, kept.warnings) == (str(again), again.estimate, again.warnings)


def test_both_figures_of_memory_are_one():
    result = shardpass.partition(ROOT / "testdata" / "train_fsdp.mlir", target="h100")
    assert result.costs.peak_memory == result.estimate.peak_bytes


def test_the_budget_of_one_pass_holds_for_all():
    names = "propagate", "choose-layouts", "partition", "check-memory"
    passes = [create(name, **{"memory_budget": 1} if name == "choose-layouts" else {}) for name in names]
    program = Program(read(ROOT / "testdata" / "sine.mlir"), Options())
    program.run(passes)
    assert "above the memory budget of 1" in program.diagnostics("warning")[0].message


def test_the_table_names_every_pass_but_the_converters():
    built_in = {kind.name for kind in available() if kind.__module__.startswith("shardpass.passes.")}
    assert built_in - {row.name for row in PIPELINE} == {"convert-to-mhlo", "convert-to-sdy"}
