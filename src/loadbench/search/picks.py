"""Which settings are worth measuring next, given the evidence so far."""

from collections.abc import Iterator, Sequence

from loadbench.analysis import choice
from loadbench.analysis.evidence import STEADY_SHARE, Evidence
from loadbench.analysis.remote import NOTABLE_GAIN
from loadbench.analysis.stats import TIE
from loadbench.analysis.verdict import knee, usable_computes, usable_workers
from loadbench.schema.axes import Compute
from loadbench.schema.trial import Pipeline, Setting, Trial

# Worker counts closer than this give rates that one trial cannot tell apart.
RESOLUTION = 1.12
# Supply beyond the ceiling that lets a finalist ride out slow batches.
HEADROOM = 1.1
# A predicted gain smaller than this is not worth a trial.
WORTHWHILE = 1.1


def opening(evidence: Evidence, pipeline: Pipeline) -> Setting | None:
    """A worker for each core, or half of the count that last failed."""
    plan, counts = evidence.plan, usable_workers(evidence, pipeline)
    for start in (plan.current, plan.stock):
        if start and start.pipeline == pipeline and plan.candidate(pipeline).reference:
            failed = any(
                r.failure and r.trial.setting.pipeline == pipeline for r in evidence.results.records
            )
            return None if failed else plan.setting(pipeline, start.workers)
    most = max(evidence.results.machine.cores, 1)
    for record in evidence.results.records:
        if (
            record.failure
            and record.trial.kind == "supply"
            and record.trial.setting.pipeline == pipeline
        ):
            most = min(most, record.trial.setting.workers / 2)
    fitting = [workers for workers in counts if workers <= most]
    return plan.setting(pipeline, max(fitting, default=counts[0])) if counts else None


def leading_pipelines(evidence: Evidence) -> list[Pipeline]:
    """Each backend's highest supply, the highest first. The others' knees stay predicted."""
    tops = {
        each.pipeline: max(estimate.value for estimate in measured.values())
        # Of many reader counts one leads by luck, so the default stays unless clearly beaten.
        / (NOTABLE_GAIN if each.readers_knob in each.flags.get("set", {}) else 1)
        for each in evidence.plan.candidates
        if not each.reference and (measured := evidence.supply_model(each.pipeline).measured)
    }
    leaders: dict[tuple[str, bool], Pipeline] = {}
    for pipeline in sorted(tops, key=lambda each: -tops[each]):
        # Lighter work must not hide the same backend's figure at equal work.
        leaders.setdefault(
            (pipeline.backend, bool(evidence.plan.candidate(pipeline).caveat)), pipeline
        )
    return list(leaders.values())


def exploring(evidence: Evidence) -> list[Trial]:
    """For each leading pipeline, the trial that would narrow its knees the most."""
    tried = {record.trial for record in evidence.results.records}
    offers = (
        next((trial for trial in _open_questions(evidence, pipeline) if trial not in tried), None)
        for pipeline in leading_pipelines(evidence)
    )
    return [trial for trial in offers if trial]


def _open_questions(evidence: Evidence, pipeline: Pipeline) -> Iterator[Trial]:
    plan, model = evidence.plan, evidence.supply_model(pipeline)
    counts, shares_device = (
        usable_workers(evidence, pipeline),
        plan.candidate(pipeline).shares_device,
    )

    def novel(workers: int, known: Sequence[int]) -> bool:
        return all(w != workers and max(w, workers) >= RESOLUTION * min(w, workers) for w in known)

    # Would more workers than any so far supply more?
    top = max(estimate.value for estimate in model.measured.values())
    beyond = [
        w
        for w in counts
        if w > max(model.measured) and (e := model.at(w)) and e.value > WORTHWHILE * top
    ]
    ceilings = [c.value for compute in plan.computes if (c := evidence.ceiling(compute))]
    if beyond and (not ceilings or top < HEADROOM * max(ceilings)):
        yield Trial("supply", plan.setting(pipeline, beyond[-1]))
    for compute in _by_ceiling(evidence):
        if not (found := knee(evidence, pipeline, compute)):
            continue
        end_to_end = shares_device and not plan.job.loader_only
        known = list(model.measured)
        if end_to_end:
            known = [w for w in counts if evidence.records(plan.setting(pipeline, w, compute))]
        unsure = [workers for workers in found.unsure if novel(workers, known)]
        if end_to_end and not known:
            unsure = unsure or [max(model.measured)]
        if unsure:
            # The model's guess first; after that, bisection bounds the number of trials.
            guess = found.workers if found.workers in unsure and len(known) < 2 else None
            workers = unsure[len(unsure) // 2] if guess is None else guess
            setting = plan.setting(pipeline, workers, compute if end_to_end else None)
            yield Trial("train" if end_to_end else "supply", setting)


def finalists(evidence: Evidence) -> list[Setting]:
    """The baseline and each backend's most promising setting, the most important first."""
    promising = (_promising(evidence, pipeline) for pipeline in leading_pipelines(evidence))
    picks = sorted(filter(None, promising), key=lambda setting: -choice.rate(evidence, setting))
    plan = evidence.plan
    ranked = [*picks[:1], plan.baseline, *picks[1:], plan.stock]
    if picks and plan.baseline:  # Tells the loader's part of the gain from the model's.
        ranked.append(plan.baseline.but(compute=picks[0].compute))
    return list(
        dict.fromkeys(s for s in ranked if s and (evidence.throughput(s) or s == plan.baseline))
    )


def challengers(evidence: Evidence, tried: Sequence[Setting]) -> list[Setting]:
    """Stand-ins for finalists, and neighbours of the leader that need a trial."""
    plan, leaders = evidence.plan, choice.contenders(evidence)
    # A finalist failed, or ran so much slower than predicted that another pipeline now leads.
    lacking = {s.pipeline for s in tried if not evidence.records(s) and plan.holds(s)}
    lacking |= set(leading_pipelines(evidence)) - {setting.pipeline for setting in tried}
    found = [
        s for p in leading_pipelines(evidence) if p in lacking and (s := _promising(evidence, p))
    ]
    if not leaders:
        return [setting for setting in found if setting not in tried]
    leader = leaders[0]
    found += [leader, *(leader.but(pin_memory=pin) for pin in plan.pin_memory)]
    if plan.job.loader_only:
        found += [leader.but(compute=compute) for compute in plan.computes]
    share, supply = evidence.share(leader), evidence.supply(leader)
    if share and supply and share.value < STEADY_SHARE:  # It fell short: would more workers help?
        more = (
            leader.but(workers=w)
            for w in usable_workers(evidence, leader.pipeline)
            if w > leader.workers
        )
        found += [
            s for s in more if (e := evidence.supply(s)) and e.value > WORTHWHILE * supply.value
        ][:1]
    elif share:  # It reached its ceiling: would a higher one be fed too, or would fewer workers do?
        higher = _promising(evidence, leader.pipeline)
        if higher and choice.rate(evidence, higher) > TIE * choice.rate(evidence, leader):
            found.append(higher)
        fewest = knee(evidence, leader.pipeline, leader.compute)
        same = [s for s in tried if s.but(workers=leader.workers) == leader]
        if fewest and fewest.workers is not None and len(same) == 1:
            found.append(leader.but(workers=fewest.workers))
    return [setting for setting in dict.fromkeys(found) if setting not in tried]


def _by_ceiling(evidence: Evidence) -> list[Compute]:
    ceilings = {compute: evidence.ceiling(compute) for compute in evidence.plan.computes}
    if evidence.job.loader_only:
        return list(evidence.plan.computes[:1])
    return sorted(
        (c for c in ceilings if ceilings[c]), key=lambda c: -getattr(ceilings[c], "value", 0)
    )


def _promising(evidence: Evidence, pipeline: Pipeline) -> Setting | None:
    """The cheapest setting that is expected to give all that the pipeline can."""
    plan = evidence.plan
    failed = {record.trial.setting for record in evidence.results.records if record.failure}
    settings = [
        plan.setting(pipeline, w, c)
        for c in usable_computes(evidence, pipeline)
        for w in usable_workers(evidence, pipeline)
    ]
    rates = {s: rate for s in settings if s not in failed and (rate := choice.rate(evidence, s))}
    if not rates:
        return None
    top = max(rates.values())
    tied = [setting for setting, rate in rates.items() if rate * TIE >= top]

    def slack(setting: Setting) -> bool:
        supply = evidence.supply(setting)
        return bool(supply and supply.value >= HEADROOM * rates[setting])

    def is_measured(setting: Setting) -> bool:
        return setting.workers in evidence.supply_model(pipeline).measured

    # Where nothing has slack the loader is the limit, and a measured rate beats a predicted one.
    safe = [s for s in tied if slack(s)] or [s for s in tied if is_measured(s)] or tied
    return min(safe, key=lambda setting: choice.cost(evidence, setting))
