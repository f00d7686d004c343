"""Which trials a search repeats, and what that does to its time and its pick."""

import math
import random
from collections import Counter
from statistics import fmean

import pytest

from loadbench.analysis import choice
from loadbench.analysis.evidence import Evidence
from loadbench.analysis.knee import knee
from loadbench.schema.trial import Pipeline
from loadbench.search.search import REFINING_SHARE
from simulation import AMP, DALI, FAST, FP32, STOCK, TFDS, TRIAL_S, UINT8, World

TURBO = Pipeline(backend="turbo")
# The CPU time for a photograph, and a V100's rates.
CPU_MS = {STOCK: 5.6, UINT8: 3.5, DALI: 3.6, TFDS: 3.8, TURBO: 1.5}
CEILINGS = {FP32: 369.0, AMP: 833.0, FAST: 1200.0}
BUDGET_S = 300


def two_cores(**changes):
    return World(**{"cpu_ms": CPU_MS, "ceilings": CEILINGS, "cores": 2} | changes)


def sweep(world, config=None, **plan):
    """Sweep as if the user had given the settings in `config`."""
    return world.sweep(world.results(**plan).model_copy(update={"config": config or {}}))


def training_trials(results):
    trials = [record.trial for record in results.records if record.trial.kind == "train"]
    return Counter(trial.setting for trial in trials)


def test_two_trials_give_the_stock_supply_and_the_likeliest_winner():
    results = two_cores().sweep()
    early = results.model_copy(update={"records": results.records[:2]})
    assert [record.trial.setting.pipeline for record in early.records] == [STOCK, TURBO]
    assert choice.best(Evidence(early)) == choice.best(Evidence(results))


def test_a_loader_that_cannot_win_trains_once():
    results = two_cores(noise=0.02).sweep()
    trials = training_trials(results)
    assert [count for each, count in trials.items() if each.pipeline in (DALI, TFDS)] == [1, 1]
    assert trials[choice.best(Evidence(results))] == 3
    assert trials[results.plan.stock] >= 3


def test_every_finalist_gets_the_repeats_that_the_user_asked_for():
    results = sweep(two_cores(noise=0.1), {"repeats": 4}, repeats=4, max_repeats=4)
    assert set(training_trials(results).values()) == {4}


def test_noise_uses_part_of_the_default_budget_and_more_of_a_given_one():
    by_default = two_cores(noise=0.13)
    sweep(by_default, budget_s=BUDGET_S)
    given = two_cores(noise=0.13)
    sweep(given, {"budget": BUDGET_S}, budget_s=BUDGET_S)
    one_round_s = 5 * TRIAL_S
    assert by_default.elapsed_s <= REFINING_SHARE * BUDGET_S + one_round_s < given.elapsed_s


def test_a_supply_too_uncertain_to_use_is_measured_again():
    for seed in range(3):
        evidence = Evidence(sweep(two_cores(noise=0.12, seed=seed), {"budget": BUDGET_S}))
        for pipeline in (STOCK, DALI, TFDS, TURBO):
            supplies = evidence.supply_model(pipeline).measured.values()
            assert max(supplies, key=lambda supply: supply.value).is_usable


def test_on_a_noisy_machine_the_pick_is_near_the_best():
    shortfalls = []
    for seed in range(30):
        rng = random.Random(seed)
        cpu_ms = {each: CPU_MS[each] * math.exp(rng.gauss(0, 0.2)) for each in (STOCK, UINT8, TFDS)}
        world = two_cores(cpu_ms=cpu_ms, noise=0.1, seed=seed)
        results = world.sweep(budget_s=120)
        top_rate = max(map(world.throughput, results.plan.grid()))
        shortfalls.append(1 - world.throughput(choice.best(Evidence(results))) / top_rate)
    assert fmean(shortfalls) < 0.04


def test_a_search_seldom_names_a_winner_among_identical_loaders():
    named = 0
    for seed in range(60):
        cpu_ms = dict.fromkeys((STOCK, UINT8, TFDS), 4.0)
        world = two_cores(cpu_ms=cpu_ms, ceilings={FP32: 9000.0}, noise=0.1, seed=seed)
        evidence = Evidence(world.sweep(budget_s=120))
        named += choice.beats(evidence, choice.best(evidence), evidence.plan.stock)
    assert named <= 3


@pytest.mark.parametrize("exhaustive", [False, True])
def test_under_emulation_no_workers_is_never_the_pick_or_a_knee(exhaustive):
    world = World(cpu_ms={STOCK: 1.0}, ceilings={FP32: 300.0}, cores=2)
    planned = world.results()
    current = planned.plan.stock.but(workers=0)
    evidence = Evidence(world.sweep(current=current, exhaustive=exhaustive))
    assert evidence.throughput(current).value == pytest.approx(300)
    found = knee(evidence, STOCK, FP32)
    assert (choice.best(evidence).workers, found.low, found.workers, found.high) == (1, 1, 1, 1)


def test_no_workers_is_the_pick_if_the_user_asked_for_nothing_else():
    evidence = Evidence(World(cpu_ms={STOCK: 1.0}).sweep(workers=[0]))
    assert choice.best(evidence).workers == 0
