"""Whole searches, on scripted machines whose true rates are known."""

import math
from collections import Counter

import pytest

from loadbench.analysis.evidence import Evidence
from loadbench.analysis.knee import knee
from loadbench.report.document import advise
from loadbench.schema.axes import Compute
from simulation import AMP, DALI, FAST, FP32, STOCK, TFDS, TRIAL_S, UINT8, World


def kinds(results):
    return Counter(record.trial.kind for record in results.records)


@pytest.mark.parametrize("emulated", [True, False])
def test_knees_are_right_wherever_the_truth_is_clear_of_the_threshold(emulated):
    world = World(cpu_ms={STOCK: 4.0, TFDS: 2.6}, emulated=emulated, noise=0.003)
    results = world.sweep()
    for pipeline in (STOCK, TFDS):
        counts = [w for w in results.plan.workers_of(pipeline) if w or emulated]
        for compute in world.ceilings:
            found = knee(Evidence(results), pipeline, compute)
            truth = world.knee(pipeline, compute, counts)
            assert (found.workers, found.low, found.high) == (truth, truth, truth)


def test_a_loader_that_never_keeps_up_is_input_bound_at_every_setting():
    advice = advise(World(cores=2, ceilings={FP32: 5000.0}, noise=0.02).sweep())
    assert {row.verdict for loader in advice.loaders for row in loader.knees} == {"input-bound"}
    assert (advice.verdict, advice.best.backend, advice.best.limit) == (
        "input-bound",
        "tfds",
        "cpu",
    )


@pytest.mark.parametrize("seed", range(10))
def test_the_pick_is_near_the_best_in_a_quarter_of_the_exhaustive_time(seed):
    settings = {"cpu_ms": {STOCK: 7.0 + seed, TFDS: 3.0 + seed / 2}, "noise": 0.02, "seed": seed}
    searched = World(**settings)
    whole = World(**settings)
    results = searched.sweep(workers=range(1, 9))
    whole.sweep(workers=range(1, 9), exhaustive=True, max_repeats=3)
    grid = list(results.plan.grid())
    assert len(grid) == 48
    assert searched.elapsed_s <= whole.elapsed_s / 4
    true_best = max(searched.throughput(setting) for setting in grid)
    assert searched.throughput(advise(results).best.setting) >= 0.95 * true_best


@pytest.mark.parametrize("shape", [{}, {"idle_ms": 6.0}, {"serial": 4000.0}])
def test_trials_grow_with_the_logarithm_of_the_worker_range(shape):
    trials = {}
    for cores in (16, 64, 128):
        ceilings = {FP32: 50.0 * cores, AMP: 110.0 * cores}
        world = World(cores=cores, ceilings=ceilings, noise=0.02, **shape)
        results = world.sweep(max_repeats=3)
        trials[cores] = len(results.records)
        best = max(map(world.throughput, results.plan.grid()))
        assert world.throughput(advise(results).best.setting) >= 0.95 * best
    per_doubling = trials[16] / math.log2(16)
    assert all(trials[cores] <= 1.1 * per_doubling * math.log2(cores) for cores in trials)


def test_workers_beyond_the_cores_are_tried_when_storage_keeps_them_waiting():
    advice = advise(World(cores=4, idle_ms=20.0).sweep())
    assert (advice.best.workers, advice.best.limit) == (8, "storage")


def test_a_serial_limit_is_blamed_on_the_main_process():
    assert advise(World(cores=32, serial=700.0).sweep()).best.limit == "main-process"


def test_idle_cores_beside_busy_workers_are_named():
    assert advise(World(cores=32, ceilings={FP32: 3000.0}).sweep()).baseline.limit == "workers"


@pytest.mark.parametrize("budget_s", [1, 10, 25, 60])
def test_a_budget_is_kept_and_still_gives_an_answer(budget_s):
    world = World(noise=0.1)
    advice = advise(world.sweep(budget_s=budget_s))
    assert world.elapsed_s <= max(budget_s, TRIAL_S)
    assert advice.best.images_per_s > 0


def test_a_noisy_machine_gets_a_warning_and_more_repeats():
    quiet = World(cores=2, noise=0.005).sweep()
    noisy = World(cores=2, noise=0.12).sweep()
    assert kinds(noisy)["train"] > kinds(quiet)["train"]
    assert not any("noisy" in warning for warning in advise(quiet).warnings)
    assert any("noisy" in warning for warning in advise(noisy).warnings)


def test_a_rate_at_the_threshold_is_borderline():
    world = World(cpu_ms={STOCK: 4.0}, cores=2, ceilings={FP32: 500 / 0.95}, noise=0.05, seed=2)
    advice = advise(world.sweep(workers=[2], max_repeats=3))
    assert advice.verdict == advice.loaders[0].knees[0].verdict == "borderline"


@pytest.mark.parametrize("cut", [1, 4, 9, 15])
def test_a_resumed_search_repeats_no_trial(cut):
    whole = World().sweep()
    world = World()
    resumed = world.sweep(whole.model_copy(update={"records": whole.records[:cut]}))
    keys = [(record.trial, record.round) for record in resumed.records]
    assert len(set(keys)) == len(keys) == cut + world.elapsed_s / TRIAL_S
    assert advise(resumed).best.setting == advise(whole).best.setting


def test_failed_trials_are_reported_and_the_sweep_goes_on():
    def fails(trial):
        if trial.setting.pipeline == TFDS:
            return "crashed"
        return "shared-memory" if trial.setting.workers > 5 else None

    advice = advise(World(fails=fails).sweep())
    assert {problem.status for problem in advice.problems} == {"crashed", "shared-memory"}
    assert (advice.best.setting.pipeline, advice.best.workers) == (UINT8, 5)


def test_a_batch_larger_than_one_that_ran_out_of_memory_is_not_tried():
    ceilings = {Compute(batch_size=n): 300.0 + n for n in (64, 128, 256, 512)}

    def fails(trial):
        return "gpu-memory" if trial.setting.compute.batch_size >= 256 else None

    results = World(emulated=False, ceilings=ceilings, fails=fails).sweep()
    assert [r.trial.setting.compute.batch_size for r in results.records if r.failure] == [256]
    assert advise(results).best.batch_size == 128


def test_a_loader_on_the_gpu_is_judged_end_to_end_with_its_contention_apart():
    world = World(cpu_ms={STOCK: 4.0, DALI: 0.2}, emulated=False, contention={DALI: 0.15})
    advice = advise(world.sweep())
    dali = [point for point in advice.measured if point.backend == "dali"]
    assert {point.setting.compute for point in dali} == {FP32, AMP, FAST}
    assert dali[0].losses == pytest.approx(
        {"wait": 0, "transfer": 0, "communication": 0, "contention": 0.15}
    )
    assert (dali[0].limit, advice.best.backend) == ("contention", "imagefolder")


def test_unpinned_copies_are_found_transfer_bound():
    advice = advise(World(emulated=False, unpinned_copy=0.2).sweep())
    assert {p.verdict for p in advice.measured if not p.pin_memory} == {"transfer-bound"}
    assert advice.best.pin_memory


def test_without_a_model_the_knee_is_where_supply_stops_rising():
    results = World(loader_only=True, ceilings={FP32: 1.0}, serial=1500.0).sweep()
    advice = advise(results)
    assert kinds(results)["train"] == 0
    assert (advice.verdict, advice.best.images_per_s) == (None, pytest.approx(1500))
    assert knee(Evidence(results), TFDS, FP32).workers == 3


def test_running_out_of_gpu_memory_end_to_end_falls_back_to_the_next_ceiling():
    def fails(trial):
        return "gpu-memory" if (trial.kind, trial.setting.compute) == ("train", FAST) else None

    advice = advise(World(emulated=False, fails=fails).sweep())
    assert (advice.best.setting.compute, advice.best.basis) == (AMP, "measured")
    assert "channels_last" in advice.problems[0].what


def test_nothing_is_best_when_every_end_to_end_trial_failed():
    def fails(trial):
        return "crashed" if trial.kind == "train" else None

    assert advise(World(fails=fails).sweep()).best is None


def test_what_the_budget_left_untried_is_named_and_each_backend_goes_first():
    advice = advise(World().sweep(budget_s=2.5 * TRIAL_S))
    assert not advice.complete
    assert "tried: imagefolder uint8; any setting end to end." in advice.warnings[0]


def test_one_hang_does_not_remove_a_backend():
    def fails(trial):
        return "timeout" if (trial.setting.pipeline, trial.setting.workers) == (TFDS, 8) else None

    world = World(cpu_ms={STOCK: 12.0, TFDS: 2.0}, fails=fails)
    assert advise(world.sweep()).best.backend == "tfds"


def test_without_a_model_every_batch_size_is_measured():
    world = World(loader_only=True, ceilings={FP32: 1.0, Compute(batch_size=256): 1.0})
    assert {point.batch_size for point in advise(world.sweep()).measured} == {64, 256}
