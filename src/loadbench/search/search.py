"""Choose trials: ceilings and supplies apart, then the knees, then the finalists end to end.

Every decision is taken from the records so far, and no trial of a round is run twice. So a
resumed search simply starts again, and passes over what is done.
"""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from statistics import fmean

from loadbench.analysis import choice
from loadbench.analysis.evidence import Evidence
from loadbench.analysis.verdict import knee, too_large, verdict
from loadbench.schema.record import Record
from loadbench.schema.results import Results
from loadbench.schema.trial import Kind, Setting, Trial
from loadbench.search import picks

# The share of the budget that may go on finding knees. The rest is kept for the finalists.
EXPLORING_SHARE = 0.55
# From this size of grid on, optional repeats stop at this share of an exhaustive run's time.
LARGE_GRID, OPTIONAL_SHARE = 48, 0.2
# A comparison whose interval is this narrow is as settled as it needs to be.
PRECISE = 0.04
MAX_RETRIES = 3

RunTrial = Callable[[Trial, int], Record]


class _OutOfTime(Exception):
    pass


class Search:
    def __init__(
        self,
        results: Results,
        run: RunTrial,
        elapsed_s: Callable[[], float],
        on_record: Callable[[Results], None] = lambda results: None,
    ) -> None:
        self.results, self.plan = results, results.plan
        self.evidence = Evidence(results)
        self._run, self._elapsed_s, self._on_record = run, elapsed_s, on_record
        self._deadline_s = self.plan.budget_s or math.inf

    def finish(self) -> Results:
        with suppress(_OutOfTime):
            if self.plan.exhaustive:
                self._exhaust()
            else:
                self._search()
        return self.results.model_copy(update={"finished": True})

    def _exhaust(self) -> None:
        grid = list(dict.fromkeys([*filter(None, [self.plan.baseline]), *self.plan.grid()]))
        for number in range(1, self.plan.repeats + 1):
            self._round(grid, number)
        self._stages(choice.contenders(self.evidence)[:1] + grid[:1])
        self._settle(grid)

    def _search(self) -> None:
        budget_s = self._deadline_s
        self._ceilings(first_only=True)
        self._supplies(first_only=True)
        self._ceilings()
        self._supplies()
        with suppress(_OutOfTime):
            self._deadline_s = budget_s * EXPLORING_SHARE
            while trials := picks.exploring(self.evidence):
                for trial in trials:
                    self._measure(trial.kind, trial.setting)
        self._deadline_s = budget_s
        finalists = picks.finalists(self.evidence)
        self._round(finalists, 1)
        for _ in range(MAX_RETRIES):
            finalists += (more := picks.challengers(self.evidence, finalists))
            self._round(more, 1)
        for number in range(2, self.plan.repeats + 1):
            self._round(finalists, number)
        self._stages(finalists)
        self._deadline_s = min(budget_s, self._optional_deadline_s())
        self._settle(finalists)
        self._settle_knees()

    def _ceilings(self, first_only: bool = False) -> None:
        plan = self.plan
        if plan.job.emulation or plan.job.loader_only:
            return
        computes = [plan.baseline.compute] if plan.baseline else []
        computes += sorted(plan.computes, key=lambda compute: compute.batch_size)
        for compute in computes[:1] if first_only else computes:
            if not too_large(self.evidence, compute):
                setting = plan.setting(plan.candidates[0].pipeline, 0, compute)
                self._measure("ceiling", setting, needed=first_only)

    def _supplies(self, first_only: bool = False) -> None:
        """Each pipeline at a worker for each core; with fewer, where memory does not allow that."""
        # Every backend gets a trial before any gets its second, in case time runs out.
        backends = [each.pipeline.backend for each in self.plan.candidates]
        turns = sorted(
            enumerate(self.plan.candidates), key=lambda e: backends[: e[0]].count(backends[e[0]])
        )
        for _, candidate in turns[:1] if first_only else turns:
            tries = 0
            while tries <= MAX_RETRIES and (
                setting := picks.opening(self.evidence, candidate.pipeline)
            ):
                record = self._measure("supply", setting, needed=first_only)
                if record.status in ("ok", "error"):  # An error is the data's or the backend's.
                    break
                # A hang costs a whole time limit, so it gets one more try.
                tries += {"skipped": 0, "timeout": MAX_RETRIES}.get(record.status, 1)

    def _round(self, settings: Sequence[Setting], number: int) -> None:
        """Run each setting once, in seeded order. One that has failed is not run again."""
        order = random.Random(f"{self.plan.job.seed}/{number}").sample(settings, len(settings))
        # If time runs out in the first round, it should be the least important that are missing.
        for setting in settings if number == 1 and not self.plan.exhaustive else order:
            trial = Trial(self.evidence.final_kind, setting)
            if not any(r.trial == trial and r.failure for r in self.results.records):
                self._measure(trial.kind, setting, number, needed=not self.results.records)

    def _stages(self, settings: Iterable[Setting]) -> None:
        for pipeline, setting in {each.pipeline: each for each in settings}.items():
            staged = any(
                r.trial.kind == "stages" and r.trial.setting.pipeline == pipeline
                for r in self.results.records
            )
            if (
                not staged
                and self.evidence.records(setting)
                and self.plan.candidate(pipeline).reads_data
            ):
                self._measure("stages", setting)

    def _settle(self, finalists: Sequence[Setting]) -> None:
        """More rounds, for as long as noise leaves a verdict or the winner open."""
        for number in range(self.plan.repeats + 1, self.plan.max_repeats + 1):
            leaders = choice.contenders(self.evidence)[:1]
            ran = [setting for setting in finalists if self.evidence.records(setting)]
            if open_ones := [s for s in ran if leaders and self._is_open(s, leaders[0])]:
                self._round(list(dict.fromkeys(leaders + open_ones)), number)

    def _is_open(self, setting: Setting, leader: Setting) -> bool:
        if verdict(self.evidence, setting) == "borderline":
            return True
        gain = self.evidence.gain(leader, setting)
        if not gain or gain.log_error <= PRECISE:
            return False
        # Stopping at the first significant look would name false winners; a wide margin is safe.
        return math.log(gain.value) < 2 * gain.log_error

    def _settle_knees(self) -> None:
        """Repeat the measurements on which an unsure knee rests."""
        for number in range(1, self.plan.max_repeats):
            for pipeline in picks.leading_pipelines(self.evidence):
                knees = (knee(self.evidence, pipeline, compute) for compute in self.plan.computes)
                measured = self.evidence.supply_model(pipeline).measured
                unsure = {w for each in knees if each for w in each.unsure if w in measured}
                for workers in sorted(unsure):
                    self._measure("supply", self.plan.setting(pipeline, workers), -number)

    def _optional_deadline_s(self) -> float:
        points = sum(1 for _ in self.plan.grid())
        whole = [r.wall_s for r in self.results.records if r.trial.kind == self.evidence.final_kind]
        if points < LARGE_GRID or not whole:
            return math.inf
        return OPTIONAL_SHARE * points * self.plan.repeats * fmean(whole)

    def _measure(
        self, kind: Kind, setting: Setting, number: int = 0, needed: bool = False
    ) -> Record:
        """Run a trial unless it has run. Only a `needed` one may go past the deadline."""
        trial, records = Trial(kind, setting), self.results.records
        for record in records:
            if (record.trial, record.round) == (trial, number):
                return record
        same = [r.wall_s for r in records if r.trial == trial]
        similar = same or [r.wall_s for r in records if r.trial.kind == kind and r.status == "ok"]
        expected_s = fmean(similar) if similar else 2 * self.plan.job.seconds
        if not needed and self._elapsed_s() + expected_s > self._deadline_s:
            raise _OutOfTime
        record = self._run(trial, number)
        self._add(record)
        return record

    def _add(self, record: Record) -> None:
        self.results = self.results.adding(record)
        self.evidence = Evidence(self.results)
        self._on_record(self.results)
