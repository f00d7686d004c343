"""What a setting costs to adopt, and which of several is the best."""

from dataclasses import replace

import pytest

from loadbench.analysis import choice
from loadbench.analysis.evidence import Evidence
from loadbench.schema.axes import AXES
from simulation import FP32, STOCK, TFDS, UINT8, World


@pytest.mark.parametrize("name", AXES)
def test_changing_an_axis_costs_the_effort_that_it_declares(name):
    evidence = Evidence(World().results())
    stock = evidence.plan.stock
    changed = stock.but(compute=replace(stock.compute, **{name: "another value"}))
    assert choice.changes(stock, changed) == {name: "another value"}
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
