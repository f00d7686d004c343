"""Which parts of the grid can still run, given the trials that failed."""

import math
from itertools import takewhile

from loadbench.analysis.evidence import Evidence
from loadbench.analysis.probes import ends_a_climb
from loadbench.schema.axes import Compute
from loadbench.schema.plan import Plan
from loadbench.schema.record import Record
from loadbench.schema.results import Results
from loadbench.schema.trial import Pipeline, same_but_for_batch_size

# One failure at the end may be chance, and leaves little unmeasured.
MIN_BREAKDOWN_TRIALS = 2


def advisable_workers(plan: Plan, pipeline: Pipeline) -> list[int]:
    """List the grid's worker counts that could be the advice.

    With no workers the loader takes the core that a real training loop needs, which an emulated
    step leaves free. So under emulation 0 counts only if the user asked for nothing else.
    """
    counts = plan.workers_of(pipeline)
    if plan.job.emulation and counts != [0]:
        return [workers for workers in counts if workers]
    return counts


def usable_workers(evidence: Evidence, pipeline: Pipeline) -> list[int]:
    """List the advisable worker counts, less those that failed or would need still more memory."""
    records = [
        record for record in evidence.attempts(pipeline) if _judges_workers(record, evidence.plan)
    ]
    working = {record.trial.setting.workers for record in records if record.status == "ok"}
    counts = advisable_workers(evidence.plan, pipeline)
    for record in records:
        workers = record.trial.setting.workers
        if workers in working:
            continue
        if record.ran_short:
            counts = [count for count in counts if count < workers]
        else:
            counts = [count for count in counts if count != workers]
    return counts


def _judges_workers(record: Record, plan: Plan) -> bool:
    """Tell whether a trial's outcome says anything of its worker count."""
    if _outgrew_memory(record, plan):
        return False
    if record.trial.kind == "train":
        # Any other failure of an end-to-end trial may be the model's.
        return record.ran_short or not record.failure
    return record.trial.kind == "supply"


def _outgrew_memory(record: Record, plan: Plan) -> bool:
    """Tell whether a loader ran short at a batch that the search raised, which takes the blame."""
    return record.ran_short and record.trial.setting.compute.batch_size in plan.larger_batches


def usable_computes(evidence: Evidence, pipeline: Pipeline) -> list[Compute]:
    """List the grid's step settings, less those that have only ever failed with this pipeline."""
    working = set()
    failed = set()
    batch_limit = math.inf
    for record in evidence.attempts(pipeline):
        if record.trial.kind != "train":
            continue
        if not record.failure:
            working.add(record.trial.setting.compute)
        elif _outgrew_memory(record, evidence.plan):
            batch_limit = min(batch_limit, record.trial.setting.compute.batch_size)
        elif not record.ran_short:
            failed.add(record.trial.setting.compute)
    failed |= {compute for compute in evidence.plan.computes if compute.batch_size >= batch_limit}
    unusable = failed - working
    return [compute for compute in evidence.plan.computes if compute not in unusable]


def too_large(evidence: Evidence, compute: Compute) -> bool:
    """Tell whether the same step has already run out of memory, at a batch no larger."""
    for record in evidence.results.records:
        if record.trial.kind != "ceiling" or record.status not in ("gpu-memory", "host-memory"):
            continue
        failed = record.trial.setting.compute
        if failed.batch_size <= compute.batch_size and same_but_for_batch_size(failed, compute):
            return True
    return False


def breakdown(results: Results) -> list[Record]:
    """List the failures that end a run, if loaders that had worked are among them.

    Then the cause is not one setting: the data has gone, say, or the model cannot train on it.
    """
    if results.command == "scale":  # It ends with remedies, which may well fail.
        return []
    failed = list(takewhile(lambda record: record.failure, reversed(results.records)))[::-1]
    worked = {record.trial.setting.pipeline for record in results.records if not record.failure}
    kinds = [
        record.trial.kind
        for record in failed
        if record.trial.setting.pipeline in worked
        and not (record.ran_short or ends_a_climb(record, results.plan))
    ]
    # The advice does not rest on the profile of a loader's stages.
    if len(kinds) < MIN_BREAKDOWN_TRIALS or set(kinds) == {"stages"}:
        return []
    return failed
