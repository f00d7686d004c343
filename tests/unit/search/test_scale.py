"""Which trials `loadbench scale` runs."""

import pytest

from loadbench.schema.cluster import Member
from loadbench.schema.trial import Exchange, Trial
from loadbench.search.scale import ScaleSearch
from simulation import FP32, World

STEP_S = FP32.batch_size / 400


def scale_trials(exchange_s, **options):
    """Run the search on two nodes of two ranks each, and return the trials that it asked for."""
    world = World(ceilings={FP32: 400.0})
    members = tuple(
        Member(rank=rank, node=rank // 2, hostname="host", boot_id="boot", visible_gpus=2)
        for rank in range(4)
    )

    def run(trial, round_number):
        record = world.run(Trial("train", trial.setting.but(compute=FP32)), round_number)
        measurement = record.measurement.model_copy(update={"exchange_s": exchange_s})
        return record.model_copy(update={"trial": trial, "measurement": measurement})

    planned = world.results(workers=[4]).model_copy(update={"members": members})
    results = ScaleSearch(planned, run, lambda: world.elapsed_s, **options).finish()
    return {record.trial for record in results.records}


@pytest.mark.parametrize(("exchange_s", "try_remedies"), [(STEP_S / 100, True), (STEP_S, False)])
def test_without_remedies_it_runs_one_rank_one_node_and_all_nodes(exchange_s, try_remedies):
    trials = scale_trials(exchange_s, try_remedies=try_remedies)
    assert len(trials) == 5
    assert {trial.ranks for trial in trials if trial.kind == "train"} == {1, 2, None}
    assert {trial.ranks for trial in trials if trial.kind == "all-reduce"} == {2, None}


def test_a_slow_exchange_gets_its_remedies_tried():
    trials = scale_trials(exchange_s=STEP_S)
    assert {trial.exchange for trial in trials} == {
        Exchange(),
        Exchange(bucket_mb=5),
        Exchange(bucket_mb=100),
        Exchange(compression="fp16"),
        Exchange(accumulate=4),
    }
    assert {trial.setting.compute.batch_size for trial in trials} == {64, 128}
