"""Which pipelines get further trials."""

import pytest

from loadbench.analysis.evidence import Evidence
from loadbench.schema.trial import Pipeline, Trial
from loadbench.search.exploration import leading_pipelines
from simulation import World

DEFAULT = Pipeline(backend="streaming", options=(("connections", 8),))
TUNED = Pipeline(backend="streaming", options=(("connections", 32),))


@pytest.mark.parametrize(
    ("readers_knob", "gain", "leader"),
    [("connections", 1.05, DEFAULT), ("connections", 1.2, TUNED), (None, 1.05, TUNED)],
)
def test_the_default_number_of_reads_in_flight_leads_unless_clearly_beaten(
    readers_knob, gain, leader
):
    world = World(cpu_ms={DEFAULT: 2.0, TUNED: 2.0 / gain})
    results = world.results()
    default, tuned = results.plan.candidates
    tuned = tuned.model_copy(
        update={"readers_knob": readers_knob, "flags": {"set": {"connections": [32]}}}
    )
    plan = results.plan.model_copy(update={"candidates": (default, tuned)})
    results = results.model_copy(update={"plan": plan})
    for pipeline in (DEFAULT, TUNED):
        results = results.adding(world.run(Trial("supply", plan.setting(pipeline, 4)), 0))
    assert leading_pipelines(Evidence(results)) == [leader]
