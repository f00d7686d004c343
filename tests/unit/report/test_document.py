import math

import pytest

from loadbench.report.document import advise
from loadbench.schema.trial import Setting
from simulation import FAST, FP32, STOCK, TFDS, UINT8, World


def test_gains_are_cumulative_steps_from_stock():
    advice = advise(World(cores=4).sweep())
    assert advice.best.setting.compute == FAST
    assert math.prod(step.gain.value for step in advice.recommendations) == pytest.approx(
        1400 / 400
    )
    assert advice.gain_over_stock.value == pytest.approx(1400 / 400)
    changed = [key for step in advice.recommendations for key in step.changes]
    assert len(changed) == len(set(changed))
    assert {"amp", "channels_last"} <= set(changed)


def test_a_compute_bound_job_is_told_to_change_nothing():
    advice = advise(World(ceilings={FP32: 300.0}).sweep())
    assert (advice.verdict, advice.recommendations) == ("compute-bound", ())
    assert advice.best.setting == advice.baseline.setting


def test_in_a_tie_the_simpler_setting_wins():
    advice = advise(World(cpu_ms={STOCK: 9.0, UINT8: 3.0, TFDS: 2.97}, cores=2).sweep())
    assert advice.best.setting.pipeline == UINT8


def test_rates_from_two_sources_never_make_a_gain():
    advice = advise(World(cores=4, sources={FAST: "another"}).sweep())
    (step,) = [step for step in advice.recommendations if "channels_last" in step.changes]
    assert step.gain is None
    assert advice.stock.setting.compute == advice.best.setting.compute == FAST
    assert advice.gain_over_stock.value == pytest.approx(1400 / 1000)


def test_lighter_work_and_conversion_are_named_as_costs():
    advice = advise(World(cores=2, caveats={TFDS: "no antialiasing"}).sweep())
    (step,) = [step for step in advice.recommendations if "backend" in step.changes]
    assert advice.best.caveat == "no antialiasing"
    assert "no antialiasing" in step.costs[0]
    assert "repaid in" in step.costs[1]
    assert step.command == "loadbench shard /data --format tfds"


def test_every_figure_says_how_it_was_got():
    emulated, real = (advise(World(emulated=each).sweep()) for each in (True, False))
    assert (emulated.best.basis, real.best.basis) == ("emulated", "measured")
    assert emulated.best.predicted_images_per_s == pytest.approx(emulated.best.images_per_s)
    assert "predicted" in {row.basis for loader in emulated.loaders for row in loader.knees}


def test_a_baseline_that_cannot_run_still_gets_a_way_out():
    world = World(fails=lambda trial: "skipped" if trial.setting.pipeline == STOCK else None)
    advice = advise(world.sweep())
    assert advice.baseline is None
    assert [step.gain for step in advice.recommendations] == [None]


def test_no_step_is_a_loss():
    advice = advise(World(emulated=False, unpinned_copy=0.3, cores=4).sweep(pin_memory=[False]))
    assert advice.recommendations
    assert all(step.gain.is_gain for step in advice.recommendations)


def test_recommendations_start_from_the_current_settings_and_never_repeat_them():
    current = Setting(pipeline=UINT8, workers=1, compute=FAST)
    advice = advise(World().sweep(current=current))
    assert advice.baseline.setting == current
    assert [set(step.changes) for step in advice.recommendations] == [{"workers"}]
