import math
import random

import pytest

from loadbench.analysis.evidence import Evidence
from loadbench.analysis.stats import Noise, outliers, student_t
from simulation import FP32, STOCK, UINT8, World


def draw(rng, rounds, spread, drift=None):
    """Draw one sample a round of a true value of 500. `drift` shifts each round's logarithm."""
    shifts = drift or [0] * rounds
    return [
        (number, 500 * math.exp(rng.gauss(0, spread) + shift))
        for number, shift in enumerate(shifts, 1)
    ]


@pytest.mark.parametrize(("df", "table"), [(3, 3.182), (5, 2.571), (10, 2.228), (60, 2.000)])
def test_student_t_matches_the_tables(df, table):
    assert student_t(df) == pytest.approx(table, rel=0.002)


@pytest.mark.parametrize(("settings", "rounds"), [(1, 3), (4, 2), (4, 5)])
def test_intervals_hold_the_truth_95_times_in_100(settings, rounds):
    rng = random.Random(0)
    held = 0
    for _ in range(2000):
        groups = [draw(rng, rounds, 0.1) for _ in range(settings)]
        estimate = Noise(groups, 0.08).estimate(groups[0], "measured")
        held += estimate.low <= 500 <= estimate.high
    assert 0.935 < held / 2000 < 0.975


@pytest.mark.parametrize("noise", [0.03, 0.1])
def test_identical_settings_are_named_different_in_at_most_one_of_twenty_sweeps(noise):
    named = 0
    for seed in range(200):
        world = World(
            cpu_ms={STOCK: 4.0, UINT8: 4.0}, ceilings={FP32: 9000.0}, noise=noise, seed=seed
        )
        results = world.sweep(workers=[4], exhaustive=True)
        one, other = results.plan.grid()
        evidence = Evidence(results)
        named += evidence.gain(one, other).is_gain or evidence.gain(other, one).is_gain
    assert named <= 10


def test_pairing_finds_a_gain_that_drift_would_hide():
    rng = random.Random(1)
    drift = [0.2, -0.2, 0.1, -0.1]
    slow = draw(rng, 4, 0.01, drift)
    fast = [(n, 1.1 * value) for n, value in draw(rng, 4, 0.01, drift)]
    noise = Noise([slow, fast], 0.08)
    assert noise.paired(fast, noise, slow, "measured").is_gain
    assert not noise.estimate(fast, "measured").over(noise.estimate(slow, "measured")).is_gain


def test_one_trial_gets_the_assumed_spread():
    estimate = Noise([[(0, 100.0)]], 0.08).estimate([(0, 100.0)], "measured")
    assert estimate.log_error == pytest.approx(1.96 * 0.08, rel=0.001)


def test_outliers_need_three_values():
    assert outliers([100, 102, 60]) == [60]
    assert outliers([100, 60]) == []
