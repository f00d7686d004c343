"""A scripted machine on which other programs run busy loops for part of the time."""

import math
from dataclasses import dataclass

from loadbench.schema.record import Competition
from loadbench.search.reruns import Reruns
from loadbench.search.search import Search
from simulation import World


@dataclass
class CrowdedWorld(World):
    """A `World` whose cores are shared evenly between a trial's workers and some busy loops."""

    loops: int = 1
    spells_s: tuple = ((0, math.inf),)
    """When the loops start and stop."""

    def supply(self, setting):
        return super().supply(setting) * self._share_left(setting)

    def sweep(self, start=None, make_search=Search, strict_budget=False, **plan):
        results = start or self.results(**plan)
        reruns = Reruns(results, self.run, lambda: self.elapsed_s, strict_budget=strict_budget)
        return reruns.finish(make_search)

    def run(self, trial, *args, **options):
        record = super().run(trial, *args, **options)
        if not record.images_per_s:
            return record
        wanted_cores = self._wanted_cores(trial.setting)
        cores = wanted_cores * self._share_left(trial.setting)
        competition = Competition(
            seconds=1,
            cpu_s=cores,
            taken_s=wanted_cores - cores,
            rival_cores=min(self._loops_running(), self.cores - cores),
        )
        measurement = record.measurement.model_copy(update={"competition": competition})
        return record.model_copy(update={"measurement": measurement})

    def _loops_running(self):
        if any(start_s <= self.elapsed_s < end_s for start_s, end_s in self.spells_s):
            return self.loops
        return 0

    def _wanted_cores(self, setting):
        return min(max(setting.workers, 1), self.cores)

    def _share_left(self, setting):
        return min(self.cores / (self._wanted_cores(setting) + self._loops_running()), 1)
