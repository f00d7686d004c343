"""Tabulate each loader's supply and knees, and the ceilings that they are set against."""

from collections.abc import Sequence
from statistics import median
from typing import Literal

from loadbench.analysis import verdict as verdicts
from loadbench.analysis.demand import need
from loadbench.analysis.evidence import Evidence
from loadbench.analysis.knee import Knee, knee
from loadbench.analysis.point import without_training
from loadbench.analysis.requirement import Requirement, requirement
from loadbench.analysis.stats import Basis, Estimate
from loadbench.schema.axes import Compute
from loadbench.schema.base import Frozen
from loadbench.schema.plan import Candidate
from loadbench.schema.record import Measurement
from loadbench.schema.trial import Pipeline

KneeVerdict = Literal["compute-bound", "input-bound", "borderline"]


class Ceiling(Frozen):
    """How fast the training step goes when it never waits for data."""

    compute: Compute
    images_per_s: Estimate | None
    source: str | None
    """Where an emulated rate comes from."""


class KneeRow(Frozen):
    """The fewest workers with which a loader keeps up with one ceiling."""

    compute: Compute
    workers: int | None
    low: int | None
    high: int | None
    basis: Basis
    verdict: KneeVerdict
    """Whether some worker count surely reaches the ceiling, none can, or neither is sure."""
    fed_at: int | None
    """The fewest workers whose supply alone suffices."""
    cores_needed: float | None
    """Predicted, for the loader alone. `requirement` counts the training loop's core too."""
    requirement: Requirement | None = None
    """The one thing to provide: the knee's workers, or else what this machine lacks."""


class SupplyPoint(Frozen):
    workers: int
    images_per_s: Estimate
    limit: verdicts.Limit | None = None
    """What keeps the supply from being higher."""


class Loader(Frozen):
    """What one pipeline supplies, and what an image costs it."""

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
        """The highest supply that was measured."""
        return max(self.supply, key=lambda point: point.images_per_s.value, default=None)

    def limit_at(self, workers: int) -> verdicts.Limit | None:
        """Say what limits the supply of this many workers, if that was measured."""
        return next((point.limit for point in self.supply if point.workers == workers), None)


def ceilings(evidence: Evidence) -> tuple[Ceiling, ...]:
    """List the ceiling of each of the plan's step settings."""
    emulation = evidence.job.emulation
    sources = {}
    if emulation:
        sources = {rate.compute: rate.source for rate in emulation.rates}
    return tuple(
        Ceiling(
            compute=compute, images_per_s=evidence.ceiling(compute), source=sources.get(compute)
        )
        for compute in evidence.plan.computes
    )


def loaders(evidence: Evidence) -> tuple[Loader, ...]:
    """List the figures of each of the plan's pipelines."""
    alone = without_training(evidence.results)
    return tuple(_loader(evidence, alone, candidate) for candidate in evidence.plan.candidates)


def _loader(evidence: Evidence, alone: Evidence, candidate: Candidate) -> Loader:
    pipeline = candidate.pipeline
    measurements = [
        record.measurement
        for record in evidence.results.records
        if record.measurement and record.trial.setting.pipeline == pipeline
    ]
    model = evidence.supply_model(pipeline)
    supply = [
        SupplyPoint(
            workers=workers,
            images_per_s=rate,
            limit=_supply_limit(evidence, alone, pipeline, workers),
        )
        for workers, rate in sorted(model.measured.items())
    ]
    top = max(supply, key=lambda point: point.images_per_s.value, default=None)
    top_limit = top.limit if top else None
    rows = [_knee_row(evidence, pipeline, compute, top_limit) for compute in evidence.plan.computes]
    return Loader(
        label=candidate.label,
        backend=pipeline.backend,
        caveat=candidate.caveat,
        supply=tuple(supply),
        cpu_s_per_image=model.costs.cpu_s_per_image if model.costs else None,
        stage_cpu_s=_median_stage_cpu_s(measurements) or _diagnosed_cpu_s(evidence, pipeline),
        knees=tuple(row for row in rows if row),
        details=next((each.details for each in measurements if each.details), {}),
    )


def _supply_limit(
    evidence: Evidence, alone: Evidence, pipeline: Pipeline, workers: int
) -> verdicts.Limit | None:
    """Find a loader's limit from trials in which it ran flat out: alone, or starving a model."""
    if limit := verdicts.limit(alone, evidence.plan.setting(pipeline, workers)):
        return limit
    for setting in evidence.measured_settings():
        is_this_loader = setting.pipeline == pipeline and setting.workers == workers
        if is_this_loader and verdicts.verdict(evidence, setting) == "input-bound":
            return verdicts.limit(evidence, setting)
    return None


def _median_stage_cpu_s(measurements: Sequence[Measurement]) -> dict[str, float]:
    profiles = [each.stage_cpu_s for each in measurements if each.stage_cpu_s]
    if not profiles:
        return {}
    return {stage: median(profile.get(stage, 0) for profile in profiles) for stage in profiles[0]}


def _diagnosed_cpu_s(evidence: Evidence, pipeline: Pipeline) -> dict[str, float]:
    """Return the CPU time of each stage of a profiled script's loader, as it is written."""
    diagnosis = evidence.results.loop and evidence.results.loop.diagnosis
    baseline = evidence.plan.baseline
    stage_cpu_s: dict[str, float] = {}
    if diagnosis and baseline and pipeline == baseline.pipeline:
        for stage in diagnosis.stages:
            stage_cpu_s[stage.name] = stage_cpu_s.get(stage.name, 0.0) + stage.cpu_s
    return stage_cpu_s


def _knee_row(
    evidence: Evidence, pipeline: Pipeline, compute: Compute, limit: verdicts.Limit | None
) -> KneeRow | None:
    counts = knee(evidence, pipeline, compute)
    if not counts:
        return None
    cores_needed = None
    ceiling = evidence.ceiling(compute)
    if ceiling:
        needed = need(evidence, pipeline, ceiling.value)
        if needed:
            cores_needed = needed.cores_per_gpu
    return KneeRow(
        compute=compute,
        workers=counts.workers,
        low=counts.low,
        high=counts.high,
        basis=counts.basis,
        verdict=_knee_verdict(counts),
        fed_at=counts.fed_at,
        cores_needed=cores_needed,
        requirement=requirement(evidence, pipeline, compute, counts, limit),
    )


def _knee_verdict(counts: Knee) -> KneeVerdict:
    if counts.low is None:
        return "input-bound"
    if counts.high is None:
        return "borderline"
    return "compute-bound"
