"""Decide which trials other programs have spoilt, and which trials the estimates rest on.

A run's trials fall into two series, which are never mixed. The *quiet* series has those that had
the CPU they asked for. The *busy* series is begun when other programs will not leave, and has the
trials that were knowingly run beside them. `Results.series` says which series counts.
"""

from statistics import median
from typing import Literal

from loadbench.schema.base import Frozen
from loadbench.schema.record import Competition, Record
from loadbench.schema.results import Results

# A trial that loses more than this share of its CPU time is spoilt. From a trial that wants every
# core, an idle machine's housekeeping usually takes 1%, and seldom more than 5%.
SPOILT_SHARE = 0.08

Course = Literal["left", "cut-short", "stayed"]
"""What came of other programs' load.

- "left": it went away, and every spoilt trial was replaced. The figures are a quiet machine's.
- "cut-short": it came and did not go, so the run ended early. The figures are a quiet machine's,
  from fewer trials than were planned.
- "stayed": it did not go, and the figures were measured beside it. They are too low for a quiet
  machine, and the best setting there may be another.
"""


class OtherPrograms(Frozen):
    """How other programs disturbed a run."""

    course: Course
    spoilt_trials: int
    """How many trials they took CPU time from."""
    trials: int
    """How many trials ran in all."""
    cores: float
    """How many of a node's usable cores they kept busy in the typical spoilt trial."""
    taken_share: float
    """The share of its CPU time that the typical spoilt trial lost."""


def competition_of(record: Record) -> Competition | None:
    """Return what other programs took from a trial, if that was measured."""
    if not record.measurement:
        return None
    return record.measurement.competition


def is_spoilt(record: Record) -> bool:
    """Tell whether other programs took enough CPU time from a trial to change its figures."""
    competition = competition_of(record)
    return competition is not None and competition.taken_share > SPOILT_SHARE


def counts(record: Record, results: Results) -> bool:
    """Tell whether a trial belongs to the series on which a run's estimates rest."""
    if record.failure or record.trial.kind == "stages":
        return True  # Neither has a rate that other programs could lower.
    if record.series != results.series:
        return False
    return results.series == "busy" or not is_spoilt(record)


def counted(results: Results) -> Results:
    """Return the results with only the trials on which their estimates rest."""
    records = tuple(record for record in results.records if counts(record, results))
    if len(records) == len(results.records):
        return results
    return results.model_copy(update={"records": records})


def other_programs(results: Results) -> OtherPrograms | None:
    """Sum up how other programs disturbed a run. Return None if they spoilt no trial."""
    spoilt = [competition_of(record) for record in results.records if is_spoilt(record)]
    competitions = [competition for competition in spoilt if competition]
    if not competitions:
        return None
    return OtherPrograms(
        course=_course(results),
        spoilt_trials=len(competitions),
        trials=len(results.records),
        cores=median(competition.rival_cores for competition in competitions),
        taken_share=median(competition.taken_share for competition in competitions),
    )


def awaits_quiet(results: Results) -> bool:
    """Tell whether a run has trials left that only a quiet machine can give."""
    return bool(results.records) and _course(results) != "left"


def _course(results: Results) -> Course:
    if results.series == "busy":
        return "stayed"
    if is_spoilt(results.records[-1]):
        return "cut-short"
    return "left"
