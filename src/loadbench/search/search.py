"""Run a sweep's trials in an order that finds the best setting early.

The whole grid would take too long, so the search goes in stages:

1. Time the training step alone at each of its settings, and each loader alone at one worker count.
   From these, any combination can be predicted.
2. Try further worker counts, until it is clear how many each loader needs (`exploration.py`).
3. Measure the few best-looking settings from end to end, in several rounds (`finalists.py`).
4. Add rounds for as long as noise leaves the winner, a verdict or a worker count in doubt.

A round runs each of its settings once, so that a slow minute of the machine hits them all alike.

Every decision is taken from the records so far, and no trial of a round is run twice. So a
resumed search simply starts again, and passes over what is done.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from statistics import fmean
from typing import TypeVar

from loadbench.analysis import choice
from loadbench.analysis.evidence import Evidence
from loadbench.analysis.feasible import too_large
from loadbench.analysis.knee import knee
from loadbench.schema.axes import Compute
from loadbench.schema.record import Record
from loadbench.schema.results import Results
from loadbench.schema.trial import Pipeline, Setting, Trial
from loadbench.search.exploration import leading_pipelines, next_trials, starting_setting
from loadbench.search.finalists import choose_challengers, choose_finalists, needs_more_rounds

# The share of the budget that may go on the first two stages. The rest is kept for the finalists.
EXPLORING_SHARE = 0.55
# On a grid of this many settings or more, the last stage stops at this share of the time that the
# whole grid would take. Otherwise a noisy machine would undo what searching saves.
LARGE_GRID = 48
EXTRA_ROUNDS_SHARE = 0.2
# How often a loader's first trial is tried again with fewer workers. Each try halves them.
MAX_RETRIES = 3
# How often challengers may join the finalists. One challenger's result can call for another.
CHALLENGER_PASSES = 3
# Until a trial of its kind has run, one is expected to take this many times its timed window.
WINDOWS_PER_TRIAL = 2

RunTrial = Callable[[Trial, int], Record]
"""Runs a trial as part of the round with the given number."""

T = TypeVar("T")


class _OutOfTime(Exception):
    """The next trial would end after the deadline."""


class Search:
    """Chooses and runs the trials of a sweep.

    Args:
        results: The plan, with the records of an interrupted run if there was one.
        run: Runs one trial.
        elapsed_s: Returns how much of the plan's time budget is spent.
        on_record: Is given the results after each trial, to save them or to show progress.

    Example:
        results = Search(planned, run_trial, lambda: time.monotonic() - started_at).finish()
    """

    def __init__(
        self,
        results: Results,
        run: RunTrial,
        elapsed_s: Callable[[], float],
        on_record: Callable[[Results], None] = lambda results: None,
    ) -> None:
        self.results = results
        self.plan = results.plan
        self.evidence = Evidence(results)
        self._run = run
        self._elapsed_s = elapsed_s
        self._on_record = on_record
        self._budget_s = self.plan.budget_s or math.inf
        self._deadline_s = self._budget_s

    def finish(self) -> Results:
        """Run trials until the search is done or its time is spent, and return all results."""
        with suppress(_OutOfTime):
            self._run_trials()
        return self.results.model_copy(update={"finished": True})

    def _run_trials(self) -> None:
        if self.plan.exhaustive:
            self._run_whole_grid()
            return
        self._measure_parts_alone()
        self._explore_worker_counts()
        finalists = self._race_finalists()
        self._profile_stages(finalists)
        self._deadline_s = min(self._budget_s, self._extra_rounds_deadline_s())
        self._repeat_close_calls(finalists)
        self._repeat_unsure_knees()

    def _run_whole_grid(self) -> None:
        settings = list(self.plan.grid())
        if self.plan.baseline:
            settings.insert(0, self.plan.baseline)
        settings = list(dict.fromkeys(settings))
        for round_number in range(1, self.plan.repeats + 1):
            self._run_round(settings, round_number)
        self._profile_stages(choice.contenders(self.evidence)[:1] + settings[:1])
        self._repeat_close_calls(settings)

    def _measure_parts_alone(self) -> None:
        computes = self._computes_to_time()
        pipelines = self._pipelines_in_turn()
        # One of each is the least that gives an answer, so these two run whatever the budget.
        if computes:
            self._measure_ceiling(computes[0], required=True)
        self._measure_first_supply(pipelines[0], required=True)
        for compute in computes:
            self._measure_ceiling(compute)
        for pipeline in pipelines:
            self._measure_first_supply(pipeline)

    def _computes_to_time(self) -> list[Compute]:
        plan = self.plan
        if plan.job.emulation or plan.job.loader_only:
            return []
        # Small batches go first, so that one that runs out of memory rules out the larger ones.
        computes = sorted(plan.computes, key=lambda compute: compute.batch_size)
        if plan.baseline:
            computes.insert(0, plan.baseline.compute)
        return computes

    def _pipelines_in_turn(self) -> list[Pipeline]:
        """Give every backend a trial before any gets its second, in case time runs out."""
        seen: Counter[str] = Counter()
        turns = []
        for candidate in self.plan.candidates:
            turns.append((seen[candidate.pipeline.backend], candidate.pipeline))
            seen[candidate.pipeline.backend] += 1
        turns.sort(key=lambda turn: turn[0])
        return [pipeline for _, pipeline in turns]

    def _measure_ceiling(self, compute: Compute, *, required: bool = False) -> None:
        if too_large(self.evidence, compute):
            return
        # No loader runs in this trial, so any pipeline can stand in its setting.
        setting = self.plan.setting(self.plan.candidates[0].pipeline, 0, compute)
        self._measure(Trial("ceiling", setting), required=required)

    def _measure_first_supply(self, pipeline: Pipeline, *, required: bool = False) -> None:
        """Run a loader alone, and again with fewer workers for as long as that fails."""
        retries_left = MAX_RETRIES
        while retries_left >= 0:
            setting = starting_setting(self.evidence, pipeline)
            if not setting:
                return
            status = self._measure(Trial("supply", setting), required=required).status
            if status in ("ok", "error"):
                return  # An error is the data's or the backend's, and fewer workers would not help.
            if status == "timeout":
                retries_left -= MAX_RETRIES  # A hang costs a whole time limit: one more try.
            elif status != "skipped":
                retries_left -= 1

    def _explore_worker_counts(self) -> None:
        self._deadline_s = self._budget_s * EXPLORING_SHARE
        with suppress(_OutOfTime):
            while trials := next_trials(self.evidence):
                for trial in trials:
                    self._measure(trial)
        self._deadline_s = self._budget_s

    def _race_finalists(self) -> list[Setting]:
        """Run the planned rounds, and return the settings that took part."""
        finalists = choose_finalists(self.evidence)
        self._run_round(finalists, 1)
        for _ in range(CHALLENGER_PASSES):
            challengers = choose_challengers(self.evidence, finalists)
            self._run_round(challengers, 1)
            finalists += challengers
        for round_number in range(2, self.plan.repeats + 1):
            self._run_round(finalists, round_number)
        return finalists

    def _profile_stages(self, settings: Iterable[Setting]) -> None:
        """Measure where each pipeline's CPU time goes: reading, decoding, augmenting and so on."""
        one_per_pipeline = {setting.pipeline: setting for setting in settings}
        for pipeline, setting in one_per_pipeline.items():
            if any(record.trial.kind == "stages" for record in self.evidence.attempts(pipeline)):
                continue
            if self.evidence.records(setting) and self.plan.candidate(pipeline).reads_data:
                self._measure(Trial("stages", setting))

    def _repeat_close_calls(self, finalists: Sequence[Setting]) -> None:
        """Add rounds for as long as noise leaves a verdict or the winner in doubt."""
        for round_number in range(self.plan.repeats + 1, self.plan.max_repeats + 1):
            contenders = choice.contenders(self.evidence)
            if not contenders:
                return
            leader = contenders[0]
            ran = [setting for setting in finalists if self.evidence.records(setting)]
            in_doubt = [each for each in ran if needs_more_rounds(self.evidence, each, leader)]
            if not in_doubt:
                return
            self._run_round(list(dict.fromkeys([leader, *in_doubt])), round_number)

    def _repeat_unsure_knees(self) -> None:
        """Repeat the measurements of supply on which an unsure knee rests."""
        for repeat in range(1, self.plan.max_repeats):
            for pipeline in leading_pipelines(self.evidence):
                for workers in self._measured_counts_in_doubt(pipeline):
                    # A negative number tells the repeats apart, and puts them in no round.
                    self._measure(Trial("supply", self.plan.setting(pipeline, workers)), -repeat)

    def _measured_counts_in_doubt(self, pipeline: Pipeline) -> list[int]:
        in_doubt: set[int] = set()
        for compute in self.plan.computes:
            if estimate := knee(self.evidence, pipeline, compute):
                in_doubt.update(estimate.unsure)
        return sorted(in_doubt.intersection(self.evidence.supply_model(pipeline).measured))

    def _extra_rounds_deadline_s(self) -> float:
        grid_size = len(list(self.plan.grid()))
        kind = self.plan.job.final_kind
        trials_s = [record.wall_s for record in self.results.records if record.trial.kind == kind]
        if grid_size < LARGE_GRID or not trials_s:
            return math.inf
        return EXTRA_ROUNDS_SHARE * grid_size * self.plan.repeats * fmean(trials_s)

    def _run_round(self, settings: Sequence[Setting], round_number: int) -> None:
        """Run each setting once from end to end. One that has failed is not run again."""
        # If time runs out in the first round, it should be the least important that are missing.
        if round_number > 1 or self.plan.exhaustive:
            settings = self._shuffled(settings, round_number)
        for setting in settings:
            trial = Trial(self.plan.job.final_kind, setting)
            if not self._has_failed(trial):
                self._measure(trial, round_number, required=not self.results.records)

    def _shuffled(self, items: Sequence[T], round_number: int) -> list[T]:
        """Put a round's items in an order that depends only on the seed and the round."""
        return random.Random(f"{self.plan.job.seed}/{round_number}").sample(items, len(items))

    def _has_failed(self, trial: Trial) -> bool:
        return any(record.failure and record.trial == trial for record in self.results.records)

    def _measure(self, trial: Trial, round_number: int = 0, *, required: bool = False) -> Record:
        """Run a trial, unless this round has it. Only a `required` one may pass the deadline."""
        for record in self.results.records:
            if record.round == round_number and record.trial == trial:
                return record
        if not required and self._elapsed_s() + self._expected_s(trial) > self._deadline_s:
            raise _OutOfTime
        return self._run_and_record(trial, round_number)

    def _expected_s(self, trial: Trial) -> float:
        """Guess a trial's duration from its own repeats, or else from others of its kind."""
        same_kind = [record for record in self.results.records if record.trial.kind == trial.kind]
        repeats_s = [record.wall_s for record in same_kind if record.trial == trial]
        if repeats_s:
            return fmean(repeats_s)
        successes_s = [record.wall_s for record in same_kind if record.status == "ok"]
        if successes_s:
            return fmean(successes_s)
        return WINDOWS_PER_TRIAL * self.plan.job.seconds

    def _run_and_record(self, trial: Trial, round_number: int) -> Record:
        record = self._run(trial, round_number)
        self.results = self.results.adding(record)
        self.evidence = Evidence(self.results)
        self._on_record(self.results)
        return record
