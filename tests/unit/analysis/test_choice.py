"""What a setting costs to adopt, and which of several is the best."""

from dataclasses import replace

import pytest

from loadbench.analysis import choice
from loadbench.analysis.evidence import Evidence
from loadbench.analysis.verdict import verdict
from loadbench.schema.axes import AXES
from loadbench.schema.trial import Trial
from simulation import FP32, STOCK, TFDS, UINT8, World


@pytest.mark.parametrize("name", AXES)
def test_changing_an_axis_costs_the_effort_that_it_declares(name):
    evidence = Evidence(World().results())
    stock = evidence.plan.stock
    changed = stock.but(compute=replace(stock.compute, **{name: 7}))
    assert choice.changes(stock, changed) == {name: 7}
    assert choice.cost(evidence, changed).effort == AXES[name].effort


@pytest.mark.parametrize(
    ("tfds_cpu_ms", "caveats", "winner"),
    [(2.0, {}, UINT8), (2.0, {UINT8: "It skips antialiasing."}, TFDS), (1.0, {}, TFDS)],
)
def test_a_tie_goes_to_equal_work_and_then_to_the_smaller_change(tfds_cpu_ms, caveats, winner):
    cpu_ms = {STOCK: 4.0, UINT8: 2.0, TFDS: tfds_cpu_ms}
    world = World(cpu_ms=cpu_ms, ceilings={FP32: 9000.0}, caveats=caveats)
    evidence = Evidence(world.sweep(workers=[4], exhaustive=True))
    assert choice.best(evidence).pipeline == winner


def scripted(rates, ceiling=2470.0):
    """Make the evidence of training trials in which each loader supplied these rates, by round."""
    world = World(cpu_ms=dict.fromkeys([STOCK, *rates], 1.0), ceilings={FP32: ceiling}, cores=1)
    results = world.results(workers=[1])
    for pipeline, supplies in rates.items():
        for round_number, supply in enumerate(supplies, 1):
            world.cpu_ms[pipeline] = 1000 / supply
            trial = Trial("train", results.plan.setting(pipeline, 1))
            results = results.adding(world.run(trial, round_number))
    return Evidence(results)


@pytest.mark.parametrize(
    "rates",
    [
        pytest.param({STOCK: [1100, 350, 820], TFDS: [5000] * 3}, id="the slow one is unsure"),
        pytest.param({STOCK: [680, 690], TFDS: [5000]}, id="the time ran out within a round"),
        pytest.param(
            {STOCK: [1000] * 8, TFDS: [1200] * 8, UINT8: [960, 1520]}, id="the fastest is unsure"
        ),
    ],
)
def test_a_wide_interval_does_not_keep_a_slow_baseline(rates):
    assert choice.best(scripted(rates)).pipeline != STOCK


def test_a_steady_rate_surely_beats_a_far_lower_one_that_scatters():
    evidence = scripted({STOCK: [1100, 350, 820], UINT8: [700, 760, 720], TFDS: [5000] * 3})
    assert choice.beats(evidence, choice.best(evidence), evidence.plan.stock)


def test_one_lucky_trial_at_the_ceiling_is_no_proof_of_keeping_up():
    world = World(cpu_ms={STOCK: 1.0}, ceilings={FP32: 1100.0}, cores=1)
    results = world.results(workers=[1])
    setting = results.plan.stock
    results = results.adding(world.run(Trial("supply", setting), 0))
    world.cpu_ms[STOCK] = 0.9
    results = results.adding(world.run(Trial("train", setting), 1))
    assert verdict(Evidence(results), setting) == "borderline"
