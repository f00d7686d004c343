"""A sweep beside other programs picks what an idle one picks, or says that it could not."""

import math
from functools import cache

import pytest

from crowding import CrowdedWorld
from loadbench.analysis import choice
from loadbench.analysis.evidence import Evidence
from loadbench.analysis.spoilt import awaits_quiet, counted, is_spoilt, other_programs
from loadbench.report import trials
from loadbench.report.document import advise
from loadbench.schema import results as stored
from loadbench.search.scale import ScaleSearch
from simulation import FAST, FP32, STOCK, TFDS, UINT8

FOREVER = math.inf


def world(*spells_s, **changes):
    """Two cores that feed 1,200 images/s with two workers, and 800 beside a busy loop."""
    fields = {
        "cores": 2,
        "cpu_ms": {STOCK: 5.0, UINT8: 3.5, TFDS: 1.6},
        "ceilings": {FP32: 400.0, FAST: 1200.0},
    }
    return CrowdedWorld(spells_s=spells_s, **fields | changes)


def pick(results):
    evidence = Evidence(results)
    best = choice.best(evidence)
    return best, round(choice.rate(evidence, best))


@cache
def idle():
    """Return the pick of an idle sweep, and the time that it takes."""
    machine = world()
    results = machine.sweep()
    assert other_programs(results) is None
    assert pick(results)[1] == 1200
    return pick(results), machine.elapsed_s


@pytest.mark.parametrize(("length_s", "loops"), [(4, 1), (12, 4), (30, 1)])
@pytest.mark.parametrize("start_share", [0, 0.2, 0.4, 0.6, 0.8])
def test_a_passing_load_changes_neither_the_pick_nor_its_rate(start_share, length_s, loops):
    idle_pick, idle_s = idle()
    start_s = start_share * idle_s
    machine = world((start_s, start_s + length_s), loops=loops)
    results = machine.sweep()
    assert pick(results) == idle_pick
    assert not any(is_spoilt(record) for record in counted(results).records)
    assert machine.elapsed_s < idle_s + length_s + 10


@pytest.mark.parametrize("start_share", [0, 0.1, 0.3, 0.4, 0.5, 0.55, 0.6, 0.7, 0.8])
def test_a_load_that_stays_gives_the_idle_pick_or_figures_that_are_all_from_beside_it(start_share):
    idle_pick, idle_s = idle()
    machine = world((start_share * idle_s, FOREVER))
    results = machine.sweep()
    if other_programs(results).course == "cut-short":
        assert pick(results) == idle_pick
    else:
        assert other_programs(results).course == "stayed"
        assert counted(results).records == counted(world((0, FOREVER)).sweep()).records


def test_a_machine_that_is_always_busy_gives_a_flagged_answer_in_about_the_usual_time():
    machine = world((0, FOREVER))
    advice = advise(machine.sweep())
    assert advice.complete
    assert advice.best.rate.value < 900
    assert advice.other_programs.course == "stayed"
    assert advice.other_programs.cores == pytest.approx(2 / 3)
    assert advice.other_programs.taken_share == pytest.approx(1 / 3)
    assert machine.elapsed_s < 1.3 * idle()[1]


def test_programs_on_cores_that_no_trial_needs_spoil_nothing():
    results = world((0, FOREVER), cores=64, loops=40).sweep(workers=[2, 4, 8])
    assert other_programs(results) is None


@pytest.mark.parametrize("period_s", [6, 14, 26])
def test_a_load_that_comes_and_goes_cannot_hold_a_sweep_for_long(period_s):
    spells_s = [(start_s, start_s + period_s / 2) for start_s in range(0, 2000, period_s)]
    machine = world(*spells_s)
    results = machine.sweep(budget_s=2 * idle()[1])
    assert pick(results) == idle()[0] or other_programs(results).course == "stayed"
    assert machine.elapsed_s < 3 * idle()[1]


@pytest.mark.parametrize("start_s", [0, 20, 40])
def test_a_budget_that_the_user_gave_holds_under_load(start_s):
    machine = world((start_s, FOREVER))
    results = machine.sweep(budget_s=50, strict_budget=True)
    assert machine.elapsed_s <= 50
    assert choice.best(Evidence(results))


def test_lost_time_does_not_count_against_the_default_budget():
    idle_pick, idle_s = idle()
    results = world((0, idle_s / 2)).sweep(budget_s=1.2 * idle_s)
    quiet = world().sweep(budget_s=1.2 * idle_s)
    assert pick(results) == idle_pick
    assert counted(results).records == quiet.records


@pytest.mark.parametrize("start_share", [0, 0.8])
def test_resuming_once_the_load_has_left_gives_the_idle_answer(start_share, tmp_path):
    idle_pick, idle_s = idle()
    stored.save(world((start_share * idle_s, FOREVER)).sweep(), tmp_path)
    earlier = stored.load(tmp_path)
    assert awaits_quiet(earlier)
    results = world().sweep(earlier)
    assert results.records[: len(earlier.records)] == earlier.records
    assert pick(results) == idle_pick
    assert not awaits_quiet(results)


@pytest.mark.parametrize(("end_s", "course", "rate"), [(5, "left", 1200), (FOREVER, "stayed", 833)])
def test_a_run_of_one_setting_keeps_its_number_of_repeats(end_s, course, rate):
    machine = world((0, end_s), cpu_ms={TFDS: 1.6}, ceilings={FAST: 1200.0})
    results = machine.sweep(workers=[2], exhaustive=True, max_repeats=3)
    best, images_per_s = pick(results)
    assert (other_programs(results).course, images_per_s) == (course, rate)
    assert len(Evidence(results).records(best)) == 3


def test_scale_takes_up_its_trials_where_the_load_broke_them_off():
    plan = {"workers": [2], "exhaustive": True, "make_search": ScaleSearch}
    one_setting = {"cpu_ms": {TFDS: 1.6}, "ceilings": {FAST: 1200.0}}
    results = world((5, 16), **one_setting).sweep(**plan)
    assert any(record.series == "busy" for record in results.records)
    assert counted(results).records == world(**one_setting).sweep(**plan).records


def test_the_table_of_trials_keeps_and_marks_a_spoilt_one():
    results = world((0, 4)).sweep()
    statuses = [row[4] for row in trials.as_table(results).rows]
    assert statuses[:2] == ["spoilt by other programs, left out", "ok"]
    rows = trials.as_csv(results).splitlines()
    assert rows[0].endswith("spoilt,counted")
    assert rows[1].endswith("True,False")
    assert rows[2].endswith("False,True")
