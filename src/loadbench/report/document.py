"""The advice as one value. Its JSON form is what `report --format json` prints."""

from collections import Counter
from statistics import median
from typing import Any, Literal

from loadbench.analysis import choice
from loadbench.analysis import verdict as verdicts
from loadbench.analysis.demand import WhatIf, need
from loadbench.analysis.evidence import Evidence
from loadbench.analysis.point import Point, assess
from loadbench.analysis.remote import Remote, remote
from loadbench.analysis.scaling import Scaling, scaling
from loadbench.analysis.stats import Basis, Estimate
from loadbench.report import validity
from loadbench.report.recommend import Recommendation, recommend
from loadbench.report.snippets import Snippets, snippets
from loadbench.schema.axes import Compute
from loadbench.schema.base import Frozen
from loadbench.schema.data import DataInfo
from loadbench.schema.machine import Finding, Machine, Storage
from loadbench.schema.plan import Candidate, Job
from loadbench.schema.record import Record, Status
from loadbench.schema.results import Results
from loadbench.schema.trial import Setting
from loadbench.util.formatting import count


class Ceiling(Frozen):
    compute: Compute
    images_per_s: Estimate | None
    source: str | None
    """Where an emulated rate comes from."""


class KneeRow(Frozen):
    compute: Compute
    workers: int | None
    low: int | None
    high: int | None
    basis: Basis
    verdict: Literal["compute-bound", "input-bound", "borderline"]
    """Whether some worker count surely reaches the ceiling, none can, or neither is sure."""
    fed_at: int | None
    """The fewest workers whose supply alone suffices."""
    cores_needed: float | None
    """Predicted."""


class SupplyPoint(Frozen):
    workers: int
    images_per_s: Estimate


class Loader(Frozen):
    label: str
    backend: str
    caveat: str | None
    supply: tuple[SupplyPoint, ...]
    cpu_s_per_image: float | None
    stage_cpu_s: dict[str, float]
    knees: tuple[KneeRow, ...]
    details: dict[str, str]

    @property
    def top(self) -> SupplyPoint | None:
        return max(self.supply, key=lambda each: each.images_per_s.value, default=None)


class Problem(Frozen):
    what: str
    status: Status
    trials: int
    cause: str
    remedy: str
    traceback: str = ""
    """Where the user's own code took part."""


class Advice(Frozen):
    report_version: Literal[1] = 1
    verdict: verdicts.Verdict | None
    """Of the baseline, or of the best setting where there is none. None without a model."""
    emulated: bool
    complete: bool
    """False if an interruption or the budget left part of the grid untried."""
    best: Point | None
    baseline: Point | None
    """The user's current settings, or stock."""
    leader: Point | None
    """A setting that ran faster than `best`, but not surely so."""
    gain_over_stock: Estimate | None
    gain_over_imagefolder: Estimate | None
    stock: Point | None
    """What `gain_over_stock` is relative to."""
    tuned_imagefolder: Point | None
    recommendations: tuple[Recommendation, ...]
    snippets: Snippets | None
    """The best setting, ready to paste."""
    ceilings: tuple[Ceiling, ...]
    loaders: tuple[Loader, ...]
    measured: tuple[Point, ...]
    """Every setting that ran end to end, the fastest first."""
    what_if: tuple[WhatIf, ...] = ()
    scaling: Scaling | None
    remote: Remote | None
    """Where the data is at a URL."""
    world_size: int
    """The number of ranks. Rates are for each of them."""
    problems: tuple[Problem, ...]
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    job: Job
    data: DataInfo
    storage: Storage | None
    machine: Machine
    command: str
    config: dict[str, Any]


def advise(results: Results) -> Advice:
    evidence, plan = Evidence(results), results.plan
    apart = tuple(record for record in results.records if record.trial.kind != "train")
    before = Evidence(results.model_copy(update={"records": apart}))

    def point(setting: Setting | None) -> Point | None:
        return assess(evidence, setting, before)

    best, leaders = choice.best(evidence), choice.contenders(evidence)
    stock, tuned = plan.stock, None
    if stock and best:
        backend = stock.pipeline.backend
        tuned = choice.best(evidence, lambda setting: setting.pipeline.backend == backend)
        tuned = best if best.pipeline.backend == backend else tuned
        stock, tuned = (_beside(evidence, each, best) for each in (stock, tuned))
    ahead = best and choice.rate(evidence, leaders[0]) > 1.05 * choice.rate(evidence, best)
    headline = point(plan.baseline) or point(best)
    measured = sorted(evidence.measured_settings(), key=lambda s: -choice.rate(evidence, s))
    emulation = plan.job.emulation
    return Advice(
        verdict=headline.verdict if headline else None,
        emulated=bool(emulation),
        complete=results.finished and not validity.untried(evidence),
        best=(chosen := point(best)),
        snippets=snippets(chosen, results) if chosen and results.data.sources else None,
        findings=results.findings,
        baseline=point(plan.baseline),
        leader=point(leaders[0]) if ahead else None,
        gain_over_stock=evidence.gain(best, stock) if best and stock else None,
        gain_over_imagefolder=evidence.gain(best, tuned) if best and tuned else None,
        stock=point(stock),
        tuned_imagefolder=point(tuned),
        recommendations=tuple(recommend(evidence, best)),
        ceilings=tuple(
            Ceiling(
                compute=compute,
                images_per_s=evidence.ceiling(compute),
                source=rate.source if emulation and (rate := emulation.rate(compute)) else None,
            )
            for compute in plan.computes
        ),
        loaders=tuple(_loader(evidence, candidate) for candidate in plan.candidates),
        measured=tuple(filter(None, map(point, measured))),
        scaling=scaling(results),
        remote=remote(evidence, chosen),
        world_size=max(len(results.members), 1),
        problems=_problems(results),
        warnings=tuple(validity.warnings(evidence)),
        notes=tuple(validity.notes(evidence)),
        job=plan.job,
        data=results.data,
        storage=results.storage,
        machine=results.machine,
        command=results.command,
        config=results.config,
    )


def _beside(evidence: Evidence, setting: Setting | None, best: Setting) -> Setting | None:
    """Where two ceilings have different sources, the loaders are compared at the best's."""
    if setting and not evidence.comparable(setting.compute, best.compute):
        return setting.but(compute=best.compute)
    return setting


def _loader(evidence: Evidence, candidate: Candidate) -> Loader:
    pipeline, knees = candidate.pipeline, []
    for compute in evidence.plan.computes:
        if knee := verdicts.knee(evidence, pipeline, compute):
            ceiling = evidence.ceiling(compute)
            needed = need(evidence, pipeline, ceiling.value) if ceiling else None
            knees.append(
                KneeRow(
                    compute=compute,
                    workers=knee.workers,
                    low=knee.low,
                    high=knee.high,
                    basis=knee.basis,
                    fed_at=knee.fed_at,
                    verdict="input-bound"
                    if knee.low is None
                    else "borderline"
                    if knee.high is None
                    else "compute-bound",
                    cores_needed=needed.cores_per_gpu if needed else None,
                )
            )
    own = [r for r in evidence.results.records if r.trial.setting.pipeline == pipeline]
    measurements = [record.measurement for record in own if record.measurement]
    stages = [m.stage_cpu_s for m in measurements if m.stage_cpu_s]
    model = evidence.supply_model(pipeline)
    return Loader(
        label=candidate.label,
        backend=pipeline.backend,
        caveat=candidate.caveat,
        supply=tuple(
            SupplyPoint(workers=w, images_per_s=e) for w, e in sorted(model.measured.items())
        ),
        cpu_s_per_image=model.costs.cpu_s_per_image if model.costs else None,
        stage_cpu_s={
            name: median(s.get(name, 0) for s in stages) for name in (stages[0] if stages else ())
        },
        knees=tuple(knees),
        details=next((m.details for m in measurements if m.details), {}),
    )


def _problems(results: Results) -> tuple[Problem, ...]:
    def what(record: Record) -> str:
        setting = record.trial.setting
        model = f"the model at {setting.compute.label(batch=True)}"
        loader = (
            f"{results.plan.candidate(setting.pipeline).label} with "
            f"{count(setting.workers, 'worker')}"
        )
        if record.trial.kind == "train" and not results.plan.job.emulation:
            return f"{loader} and {model}"
        if record.trial.kind == "all-reduce":
            return "the all-reduce"
        return model if record.trial.kind == "ceiling" else loader

    theirs = "factory" in results.config or ":" in results.plan.job.model
    logs = {
        r.failure.cause: r.failure.log
        for r in results.records
        if theirs and r.failure and r.status == "error"
    }
    seen = Counter(
        (what(r), r.status, r.failure.cause, r.failure.remedy) for r in results.records if r.failure
    )
    return tuple(
        Problem(
            what=name,
            status=status,
            trials=trials,
            cause=cause,
            remedy=remedy,
            traceback=logs.get(cause, ""),
        )
        for (name, status, cause, remedy), trials in seen.items()
    )
