"""What a sweep of the user's own pipeline gives them to paste."""

from loadbench.report import edits
from loadbench.report.document import advise
from loadbench.schema.data import DataInfo
from loadbench.schema.plan import Candidate
from loadbench.schema.trial import Pipeline, Setting
from simulation import FAST, World

AS_WRITTEN, SPED_UP = (
    Pipeline(backend="factory", format="factory", options=(("speed_up", is_on),))
    for is_on in (False, True)
)


class FactoryWorld(World):
    def _candidate(self, pipeline):
        return Candidate(pipeline=pipeline, label=str(pipeline.options), min_workers=0)


def test_the_advice_includes_speed_up_in_the_code_that_profile_gives():
    world = FactoryWorld(cpu_ms={AS_WRITTEN: 8.0, SPED_UP: 3.0}, ceilings={FAST: 1400.0}, cores=4)
    current = Setting(pipeline=AS_WRITTEN, workers=1, pin_memory=False, compute=FAST)
    start = world.results(workers=[1, 2, 4], current=current)
    data = DataInfo.opaque("train.py:make_loader", 50_000)
    steps = advise(world.sweep(start.model_copy(update={"data": data}))).recommendations
    assert [step.changes for step in steps] == [{"workers": 4}, {"speed_up": True}]
    assert [step.code for step in steps] == [edits.code(step.changes) for step in steps]
    assert steps[0].code.endswith("num_workers=4,")
    assert steps[1].code.endswith("loader = loadbench.speed_up(loader)")


def test_going_to_no_workers_undoes_the_arguments_that_need_them():
    pasted = edits.code({"workers": 0}).splitlines()[-1]
    assert pasted == "num_workers=0, persistent_workers=False, prefetch_factor=None,"
