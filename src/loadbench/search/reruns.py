"""Take a search to its end on a machine that other programs may be using.

A spoilt trial is run again at once, and the search sees only the try that was not spoilt. If the
load will not leave, there are two ways on:

- A search that has been through its first round ends there, with what it has.
- Any other starts afresh beside the load, so that it compares like with like. If the load leaves
  after all, the first search takes over again from where it stopped.

`analysis/spoilt.py` keeps the trials of the two searches apart.
"""

from collections.abc import Callable, Iterable

from loadbench.analysis.spoilt import SPOILT_SHARE, competition_of, counted, counts, is_spoilt
from loadbench.schema.record import Competition, Record
from loadbench.schema.results import Results
from loadbench.schema.trial import Trial
from loadbench.search.search import RunTrial, Search

# A trial is tried at least this often before the load is taken to be staying.
MIN_TRIES = 2
# The more has been measured in quiet, the more is worth waiting for: the tries of one trial may
# take the first share of that time, and all spoilt trials together the second.
TRIAL_PATIENCE = 1 / 3
TOTAL_PATIENCE = 1 / 2
# A load that keeps coming back would otherwise never let either search end.
MAX_RETURNS_TO_QUIET = 2
# A steady load seems to vary by this many cores from one trial to the next.
MIN_RETREAT_CORES = 0.1
# Past this share of a strict budget, too little is left for another search to do better.
LAST_SWITCH_SHARE = 0.5

MakeSearch = Callable[[Results, RunTrial, Callable[[], float]], Search]


class _LoadStays(Exception):
    """A trial has been spoilt too often to try it again."""


class _LoadLeft(Exception):
    """The machine has room again for the trial that was given up."""


class Reruns:
    """Runs a search, and keeps it from the trials that other programs spoil.

    Args:
        results: The plan, with the records of an interrupted run if there was one.
        run: Runs one trial.
        elapsed_s: Returns the time for which the run has been going.
        on_record: Is given the results after each trial, spoilt or not.
        strict_budget: Whether time that is lost to other programs counts against the budget.

    Example:
        results = Reruns(planned, run_trial, elapsed_s).finish(Search)
    """

    def __init__(
        self,
        results: Results,
        run: RunTrial,
        elapsed_s: Callable[[], float],
        on_record: Callable[[Results], None] = lambda results: None,
        *,
        strict_budget: bool = False,
    ) -> None:
        # A resumed run may find the machine quiet, however the earlier one left it.
        self.results = results.model_copy(update={"series": "quiet"})
        self._run = run
        self._elapsed_s = elapsed_s
        self._on_record = on_record
        self._strict_budget_s = results.plan.budget_s if strict_budget else None
        self._earlier_records = len(results.records)
        self._returns_left = MAX_RETURNS_TO_QUIET
        self._given_up: Competition | None = None

    def finish(self, make_search: MakeSearch) -> Results:
        """Run the search that `make_search` makes, and return the records of every try."""
        while True:
            try:
                make_search(self._series_so_far(), self._run_trial, self.budget_spent_s).finish()
                break
            except _LoadStays:
                if self._should_end_early():
                    break
                self._set(series="busy")
            except _LoadLeft:
                self._returns_left -= 1
                self._set(series="quiet")
        self._set(finished=True)
        return self.results

    def budget_spent_s(self) -> float:
        """Return the time that counts against the plan's budget."""
        if self._strict_budget_s:
            return self._elapsed_s()
        lost = [record for record in self._new_records() if not counts(record, self.results)]
        return self._elapsed_s() - _wall_s(lost)

    def _series_so_far(self) -> Results:
        results = counted(self.results)
        if results.series == "quiet" or not results.plan.exhaustive:
            return results
        # Extra rounds would chase the load's own noise, and this run has no budget to stop them.
        plan = results.plan.model_copy(update={"max_repeats": results.plan.repeats})
        return results.model_copy(update={"plan": plan})

    def _run_trial(self, trial: Trial, round_number: int) -> Record:
        if self.results.series == "busy":
            return self._run_beside_load(trial, round_number)
        return self._run_until_clean(trial, round_number)

    def _run_until_clean(self, trial: Trial, round_number: int) -> Record:
        tries = []
        while True:
            record = self._run(trial, round_number)
            self._add(record)
            if not is_spoilt(record):
                return record
            tries.append(record)
            if not self._may_try_again(tries):
                self._given_up = competition_of(record)
                raise _LoadStays

    def _run_beside_load(self, trial: Trial, round_number: int) -> Record:
        record = self._run(trial, round_number).model_copy(update={"series": "busy"})
        if self._returns_left and self._has_time_to_switch() and self._shows_room(record):
            # It had no load beside it, so it belongs with neither search's trials.
            self._add(record.model_copy(update={"series": "neither"}))
            raise _LoadLeft
        self._add(record)
        return record

    def _may_try_again(self, tries: list[Record]) -> bool:
        if self._strict_budget_s and self._elapsed_s() + tries[-1].wall_s > self._strict_budget_s:
            return False
        if len(tries) < MIN_TRIES:
            return True
        quiet_s = _wall_s(counted(self.results).records)
        spoilt = [
            each for each in self._new_records() if each.series == "quiet" and is_spoilt(each)
        ]
        if _wall_s(spoilt) >= TOTAL_PATIENCE * quiet_s:
            return False
        return _wall_s(tries) < TRIAL_PATIENCE * quiet_s

    def _should_end_early(self) -> bool:
        """Tell whether the quiet trials give a better answer than a new search would."""
        rounds = [each.round for each in self.results.records if each.series == "quiet"]
        # A loader is repeated alone, under a negative number, only after the second round.
        if any(number > 2 or number < 0 for number in rounds):
            return True
        final_kind = self.results.plan.job.final_kind
        has_answer = any(
            record.trial.kind == final_kind and not record.failure
            for record in counted(self.results).records
        )
        return has_answer and not self._has_time_to_switch()

    def _shows_room(self, record: Record) -> bool:
        """Tell whether other programs have given back what they took from the trial given up."""
        now = competition_of(record)
        then = self._given_up
        if not now or not then or is_spoilt(record):
            return False
        excess_s = then.taken_s - SPOILT_SHARE * then.wanted_s
        excess_cores = self.results.local_ranks * excess_s / then.seconds
        return now.rival_cores < then.rival_cores - max(excess_cores, MIN_RETREAT_CORES)

    def _has_time_to_switch(self) -> bool:
        if not self._strict_budget_s:
            return True
        return self._elapsed_s() < LAST_SWITCH_SHARE * self._strict_budget_s

    def _new_records(self) -> tuple[Record, ...]:
        return self.results.records[self._earlier_records :]

    def _add(self, record: Record) -> None:
        self.results = self.results.adding(record)
        self._on_record(self.results)

    def _set(self, **fields: object) -> None:
        self.results = self.results.model_copy(update=fields)


def _wall_s(records: Iterable[Record]) -> float:
    return sum(record.wall_s for record in records)
